"""Kernels by name: each family at unit scale, and the six of Oloyede (2018)."""

from collections.abc import Callable

from pymc.gp import cov

from .families import ARD, GammaExponential, Linear, Matern, NeuralNetwork, Periodic, RadialPeriodic

_BUILDERS: dict[str, Callable[[int], cov.BaseCovariance]] = {
    # The second term carries trends beyond the data, where a stationary kernel forgets every label. A linear
    # term would too, but being unbounded it gives the posterior a second mode, with the first term as noise.
    "default": lambda d: cov.ExpQuad(d, 1.0) + NeuralNetwork(d, 0.2),
    "constant": lambda d: cov.Constant(1.0),
    "linear": lambda d: Linear(d) + cov.Constant(1.0),
    "polynomial": lambda d: cov.Polynomial(d, c=0.0, d=2, offset=1.0),
    "squared_exponential": lambda d: cov.ExpQuad(d, 1.0),
    "matern32": lambda d: Matern(d, 1.5),
    "matern52": lambda d: Matern(d, 2.5),
    "exponential": lambda d: cov.Matern12(d, 1.0),
    "gamma_exponential": lambda d: GammaExponential(d, 1.5),
    "rational_quadratic": lambda d: cov.RatQuad(d, alpha=1.0, ls=1.0),
    "neural_network": NeuralNetwork,
    "periodic": lambda d: Periodic(d, period=4.0),
    "white_noise": lambda d: cov.WhiteNoise(0.3),
    "K1": lambda d: 66.0**2 * cov.ExpQuad(d, 67.0),
    "K2": lambda d: 2.4**2 * cov.ExpQuad(d, 90.0) * RadialPeriodic(d, period=1.0, ls=1.3),
    "K3": lambda d: 0.66**2 * cov.RatQuad(d, alpha=0.78, ls=1.2),
    "K4": lambda d: 0.18**2 * cov.ExpQuad(d, 0.134) + cov.WhiteNoise(0.19),
    "GPML": lambda d: named("K1 + K2 + K3 + K4", d),
    "learned": lambda d: (
        34.5**2 * cov.ExpQuad(d, 41.8)
        + 3.27**2 * cov.ExpQuad(d, 180.0) * RadialPeriodic(d, period=1.0, ls=1.44)
        + 0.446**2 * cov.RatQuad(d, alpha=17.7, ls=0.957)
        + 0.197**2 * cov.ExpQuad(d, 0.138)
        + cov.WhiteNoise(0.0336**0.5)
    ),
}

NAMES = tuple(_BUILDERS)
"""What :func:`named` knows."""


def named(name: str, input_dim: int) -> cov.BaseCovariance:
    """Return the kernel called ``name``, for rows of ``input_dim`` features.

    Parameters
    ----------
    name : str
        One of :data:`NAMES`, or several joined by ``+`` and ``*``.
    input_dim : int
        The number of features.

    Returns
    -------
    pm.gp.cov object
        At unit scale, except for the six of Oloyede. ``"linear"`` has an intercept: it is ``Linear`` plus
        ``Constant``.

    Examples
    --------
    >>> db.models.kernels.named("matern52 + linear", 5).input_dim
    5
    """
    terms = [[factor.strip() for factor in term.split("*")] for term in name.split("+")]
    for factor in (factor for term in terms for factor in term):
        if factor not in _BUILDERS:
            raise ValueError(f"Unknown kernel {factor!r}. Choose from {', '.join(NAMES)}; join with + or *.")

    def combine(kind: type[cov.Combination], parts: list[cov.BaseCovariance]) -> cov.BaseCovariance:
        if len(parts) == 1:
            return parts[0]
        if not any(isinstance(part, cov.Covariance) for part in parts):
            # PyMC cannot combine constants and noise alone, since none of them has an input_dim.
            parts[0] = ARD(parts[0], [1.0] * input_dim)
        return kind(parts)

    return combine(
        cov.Add, [combine(cov.Prod, [_BUILDERS[part](input_dim) for part in term]) for term in terms]
    )
