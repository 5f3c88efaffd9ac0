from .gp import plot_probability_surface as plot_probability_surface
from .gp import plot_relevance as plot_relevance
from .gp import plot_reliability as plot_reliability
from .streams import plot_health as plot_health
from .streams import plot_tracks as plot_tracks
