from . import gp as gp
from . import kalman_particle as kalman_particle
from . import online_gp as online_gp
from . import reference as reference
from . import smc as smc
from . import tracking as tracking
