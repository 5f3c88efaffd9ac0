from .gp import plot_probability_surface as plot_probability_surface
from .gp import plot_relevance as plot_relevance
from .gp import plot_reliability as plot_reliability
from .predictive import pit as pit
from .predictive import plot_pit as plot_pit
from .predictive import plot_residuals as plot_residuals
from .streams import plot_health as plot_health
from .streams import plot_tracks as plot_tracks
