"""Covariance functions: table 4.1 of Rasmussen and Williams (2006), which Oloyede (2018) adopts, and more.

Every kernel is a ``pm.gp.cov`` object, so kernels add and multiply with each other, with PyMC's and with your
own. PyMC's classes are reused wherever they match the table. A vector of length scales or variances gives
each feature its own, and :class:`ARD` does the same for any kernel.

Examples
--------
>>> from driftbayes.models import kernels
>>> kernel = 4.0 * kernels.Matern(3, nu=0.8, ls=[1.0, 2.0, 5.0]) + kernels.Linear(3, variances=0.1)
>>> paper = kernels.named("GPML", 1000)
"""

from pymc.gp.cov import Constant, Polynomial, WhiteNoise
from pymc.gp.cov import ExpQuad as SquaredExponential
from pymc.gp.cov import Matern12 as Exponential  # PyMC's own Exponential is exp(-r / 2l), not exp(-r / l)
from pymc.gp.cov import RatQuad as RationalQuadratic

from .families import ARD, GammaExponential, Linear, Matern, NeuralNetwork, Periodic, RadialPeriodic
from .form import JITTER, KernelForm
from .hyperprior import Hyperprior
from .presets import NAMES, named
from .projection import Projected, Projection
from .ranks import Ranked, Ranks

__all__ = [
    "ARD",
    "JITTER",
    "NAMES",
    "Constant",
    "Exponential",
    "GammaExponential",
    "Hyperprior",
    "KernelForm",
    "Linear",
    "Matern",
    "NeuralNetwork",
    "Periodic",
    "Polynomial",
    "Projected",
    "Projection",
    "RadialPeriodic",
    "Ranked",
    "Ranks",
    "RationalQuadratic",
    "SquaredExponential",
    "WhiteNoise",
    "named",
]
