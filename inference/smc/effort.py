"""Choose how the inner particle filters estimate the likelihood: as cheaply as a variance near 1 allows.

That is the variance of the estimate's logarithm at which pseudo-marginal moves do best for their cost
(Doucet, Pitt, Deligiannidis and Kohn, 2015).
"""

import math
from dataclasses import replace

import numpy as np

from ..filters.expansion import PATHS
from ..filters.inner import LEAST_PARTICLES, MOST_PARTICLES, Effort
from ..filters.record import Keys
from ..numerics.arrays import Array
from .population import Target

FEWEST_APPROXIMATED = 16
"""Steps. On fewer, particles are quick enough."""

_STATE_VALUES = 2**26  # in all the inner filters together
_VARIANCE_SOUGHT, _VARIANCE_BORNE = 0.9, 1.8
_MOST_LOST_CURVATURE = 0.45  # a half is where the weights' variance may become infinite
_PROBES = 48  # pairs of filters


def choose_effort(
    target: Target, draws: Array, may_switch: bool, rng: np.random.Generator
) -> tuple[Effort, float]:
    """Return the cheapest effort that serves at ``draws``, and its variance.

    Where a Gaussian approximation serves, it takes the steps so far, and the particles need only last until
    the next move. A move costs in proportion to the steps, so moves about every 2 √steps balance the two.
    """
    last = target.record.last
    if may_switch and approximation_serves(target, draws, rng):
        reach = min([last - (target.power < 1), *target.marks])
        tried = Effort(LEAST_PARTICLES, target.effort.guided, min(reach, last - int(2 * math.sqrt(last))))
        effort, variance = _enough_particles(replace(target, effort=tried), draws, may_switch, rng)
        return effort._replace(approximated=reach), variance
    plain = replace(target, effort=target.effort._replace(approximated=0))
    return _enough_particles(plain, draws, may_switch, rng)


def approximation_serves(target: Target, draws: Array, rng: np.random.Generator) -> bool:
    """Whether a Gaussian approximation can take the whole record, with weights that moves can bear."""
    if not can_approximate(target, draws, rng, _MOST_LOST_CURVATURE):
        return False
    whole = replace(target, effort=Effort(PATHS, False, target.record.last))
    return _variance(whole, _probes(draws, rng), rng) <= _VARIANCE_SOUGHT


def can_approximate(
    target: Target, draws: Array, rng: np.random.Generator, most_lost: float = math.inf
) -> bool:
    """Whether the record is whole and long, and the state a Gaussian walk with one mode and no walls."""
    inner, record = target.inner, target.record
    if target.origin.first or record.last < FEWEST_APPROXIMATED or not inner.approximations:
        return False
    given = inner.values(draws), record, record.last, rng
    return all(
        one.is_log_concave(*given) and one.lost_curvature(*given) < most_lost for one in inner.approximations
    )


def _probes(draws: Array, rng: np.random.Generator) -> Array:
    return np.repeat(draws[:, rng.choice(draws.shape[1], _PROBES)], 2, axis=1)


def _variance(target: Target, probes: Array, rng: np.random.Generator) -> float:
    """Return that of the log likelihood's estimate, from pairs of filters with the same parameters."""
    whole = replace(target, marks=(), power=1.0)
    first, second = whole.log_likelihood(whole.run(probes, Keys.fresh(2 * _PROBES, rng))).reshape(-1, 2).T
    with np.errstate(invalid="ignore"):
        gaps = np.nan_to_num(np.abs(first - second), nan=0.0, posinf=1e3)
    gaps = gaps[np.argsort(np.maximum(first, second))]
    if target.power < 1:  # particles that the latest step is about to rule out may have any variance
        gaps = gaps[_PROBES // 2 :]
    return float(np.minimum(gaps, 4 * np.median(gaps) + 1).mean() ** 2 * np.pi / 4)


def _enough_particles(
    target: Target, draws: Array, may_switch: bool, rng: np.random.Generator
) -> tuple[Effort, float]:
    """Return the cheapest effort with a log likelihood variance near 1 at ``draws``, and that variance."""
    inner, effort, count = target.inner, target.effort, draws.shape[1]
    theta = _probes(draws, rng)
    slots = sum(part.size(len(part.rows) - 1) + 1 for part in inner.parts if part.sampled)
    most = int(np.clip(_STATE_VALUES // (count * slots), LEAST_PARTICLES, MOST_PARTICLES))

    def variance_of(tried: Effort) -> float:
        return _variance(replace(target, effort=tried), theta, rng)

    def sufficient(tried: Effort, variance: float, ceiling: int) -> tuple[Effort, float]:
        """With few particles the variance falls faster than in proportion, so grow in steps."""
        while variance > _VARIANCE_BORNE and tried.particles < ceiling:
            growth = min(variance / _VARIANCE_SOUGHT, 4.0)
            tried = tried._replace(particles=min(int(tried.particles * growth / 32 + 1) * 32, ceiling))
            variance = variance_of(tried) if growth == 4.0 else variance / growth
        return tried, variance

    variance = variance_of(effort)
    needed = effort._replace(particles=int(min(effort.particles * variance / _VARIANCE_SOUGHT, most)))
    # A long series needs many particles whatever their proposal. Needing many more is a sign of a sharp step.
    is_sharp = (
        needed.particles > 16 * (target.record.last - max(target.origin.first, effort.approximated)) + 256
    )
    if may_switch and variance > _VARIANCE_BORNE and (effort.guided or is_sharp) and inner.guided_parts:
        other = effort._replace(particles=LEAST_PARTICLES, guided=not effort.guided)
        affordable = min(int(0.5 * inner.cost(needed) / inner.cost(other) * LEAST_PARTICLES), most)
        if affordable >= LEAST_PARTICLES:
            other, other_variance = sufficient(other, variance_of(other), affordable)
            if other_variance <= max(_VARIANCE_BORNE, 0.25 * variance * effort.particles / needed.particles):
                return other, other_variance
    return sufficient(effort, variance, most)
