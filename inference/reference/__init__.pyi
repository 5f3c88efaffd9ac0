from .calibration import rank_table as rank_table
from .calibration import ranks_of_truth as ranks_of_truth
from .calibration import simulate_from_prior as simulate_from_prior
from .comparison import compare as compare
from .nuts import filtered_starts as filtered_starts
from .nuts import sample_nuts as sample_nuts
from .truncation import up_to as up_to
