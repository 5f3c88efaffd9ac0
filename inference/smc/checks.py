"""A filter's check of itself, against a fit of all its data that shares none of its particles.

Every move starts from the particles that survived, so a mode that early data ruled out would never return.
Where the fit disagrees with the filter, either may have missed something. A third sample then starts from
both, weighs what each has found, and takes the filter's place.
"""

import math
from dataclasses import replace

import numpy as np

from ..filters.record import Keys
from ..hmc.chains import Sample, count_chains, gradients_within
from ..hmc.kernel import Points
from ..hmc.posterior import Density, log_mass, sample
from ..numerics.arrays import Array
from .fitted_mixture import FittedMixture
from .loop import Weights
from .population import Population, Target
from .sampler import FilterSettings
from .tempering import tempered

FIRST_CHECK = 16
"""The checks come at this step, and whenever the steps have doubled."""

SUSPECT = 0.6
"""The :func:`distance` from converged chains at which particles are doubted."""

_SCOUTS = 256  # particles or draws in the fit
_SHIFT, _RATIO = 0.5, 1.5  # of a mean in SDs, and of an SD: several Monte Carlo errors of either side
_ASTRAY = 1.5  # a shift that earlier steps must have shared
_KURTOSIS = 12.0  # past this, under a twelfth of the draws carry the variance
_SEEDS = 0.15  # of the particles
_CHECK_OPERATIONS, _CHECK_GRADIENTS = 1.2e10, 40_000  # after which chains give no verdict
_RUGGED_GRADIENTS = 6000


def is_check_due(steps: int, settings: FilterSettings) -> bool:
    """A filter that never resamples makes no moves either, and is left alone."""
    return steps >= FIRST_CHECK and steps.bit_count() == 1 and settings.resampler.threshold > 0


def is_final_check_due(steps: int, settings: FilterSettings) -> bool:
    """Whether a run of this length needs one more check at its end."""
    return steps > FIRST_CHECK // 2 and settings.resampler.threshold > 0 and not is_check_due(steps, settings)


def check_rng(settings: FilterSettings, steps: int) -> np.random.Generator:
    return np.random.default_rng([settings.seed % 2**64, steps])


def distance(ours: Array, theirs: Array) -> float:
    """Return how far two sets of draws differ in their worst coordinate, where 1 is just past chance."""
    sds = ours.std(axis=1) + 1e-300, theirs.std(axis=1) + 1e-300
    shift = np.abs(ours.mean(axis=1) - theirs.mean(axis=1)) / np.maximum(*sds)
    # A mean distance is steadier than an SD under heavy tails, and still shows a small far mode.
    spreads = [np.abs(x - np.median(x, axis=1, keepdims=True)).mean(axis=1) + 1e-300 for x in (ours, theirs)]
    ratio = np.abs(np.log(spreads[0] / spreads[1]))
    return float(max(shift.max() / _SHIFT, ratio.max() / math.log(_RATIO)))


def lost_mass(
    target: Target, draws: Array, rng: np.random.Generator
) -> tuple[Population, float, FittedMixture | None] | None:
    """Check ``draws`` of a few parameters. If they are wrong, return right ones and the evidence.

    The mixture that comes last covers where they went wrong. Draws whose spread rests on a small, far mode
    are renewed in any case: the scouts are too few to check its mass, which steps can leave far out.
    """
    try:
        scouts = tempered(replace(target, marks=()), None, _SCOUTS, rng, is_rough=True)[0].theta
        is_fragile = _rests_on_few(draws) or _rests_on_few(scouts)
        if distance(draws, scouts) <= 1 and not is_fragile:
            return None
        both = FittedMixture.fit(draws, rng).joined(FittedMixture.fit(scouts, rng)).with_tails()
        population, log_evidence = tempered(target, both, draws.shape[1], rng)
    except ArithmeticError:  # a fit that fails says nothing of the filter
        return None
    if distance(draws, population.theta) <= 0.5:
        return (population, log_evidence, None) if is_fragile else None
    return population, log_evidence, FittedMixture.fit(population.theta, rng).with_tails()


def _rests_on_few(draws: Array) -> bool:
    squares = (draws - draws.mean(axis=1, keepdims=True)) ** 2
    return bool(((squares**2).mean(axis=1) > _KURTOSIS * squares.mean(axis=1) ** 2).any())


def seeded(
    target: Target, population: Population, hint: FittedMixture, log_evidence: float, rng: np.random.Generator
) -> tuple[Population, Weights]:
    """Let draws of ``hint`` stand for the region that it covers better than the particles do.

    They may weigh nothing now, and a great deal some steps later. The weights' total is near 1, unless they
    already hold mass that the particles lack.
    """
    count, own = population.theta.shape[1], FittedMixture.fit(population.theta, rng)
    places = np.unique(np.linspace(0, count - 1, math.ceil(_SEEDS * count)).astype(int))
    seeds = target.run(
        theta := hint.draw(len(places), rng), Keys.fresh(len(places), rng, population.keys.firsts)
    )
    population = population.replacing(places, seeds)
    is_hinted = hint.log_density(population.theta) > own.log_density(population.theta) + 3
    log_weights = np.where(is_hinted, -np.inf, math.log(count / (count - len(places))))
    heights = target.log_prior(theta) + target.log_likelihood(seeds) - hint.log_density(theta) - log_evidence
    log_weights[places] = np.where(is_hinted[places], heights + math.log(count / len(places)), -np.inf)
    return population, Weights.equal(count).times(log_weights)


def _budget(density: Density, size: int, operations: float = math.inf) -> float:
    return min(gradients_within(min(operations, _CHECK_OPERATIONS), density.cost, size), _CHECK_GRADIENTS)


def scouting(
    density: Density,
    centre: Array,
    rng: np.random.Generator,
    operations: float = math.inf,
    weighs_modes: bool = True,
) -> Sample | None:
    """Return the draws of chains that start afresh, if they converge within about so many ``operations``."""
    budget = _budget(density, len(centre), operations)
    try:
        found = (
            sample(density, centre, 2 * _SCOUTS, rng, budget=budget, weighs_modes=weighs_modes)
            if budget > 1500
            else None
        )
    except ArithmeticError:
        return None
    is_rough = found and not found.has_modes and found.ess > 4 * count_chains(density.cost)
    return found if found and (found.has_converged or is_rough) else None


def is_rugged(density: Density, centre: Array, rng: np.random.Generator) -> bool:
    """Whether chains stick at heights far apart, as on the many modes of a path that folds."""
    try:
        found = sample(density, centre, 2 * _SCOUTS, rng, budget=_RUGGED_GRADIENTS, weighs_modes=False)
    except ArithmeticError:
        return True
    is_stuck = found.ess < 1.1 * 2 * count_chains(density.cost)  # each half of a chain counts for one draw
    return bool(is_stuck and found.points.log_density.std() > 8 * math.sqrt(len(centre) / 2))


def reconciled(
    density: Density, ours: Array, scouts: Sample | None, rng: np.random.Generator
) -> Sample | None:
    """Return as many draws as ``ours``, from chains that start in both, if those converge."""
    parts = [ours[:, :: max(ours.shape[1] // (2 * _SCOUTS), 1)], scouts.points.position] if scouts else [ours]
    both, budget = Points.at(density, np.hstack(parts)), 3 * _budget(density, len(ours))
    try:
        found = sample(
            density,
            both.take(np.flatnonzero(both.log_density > -np.inf)),
            ours.shape[1],
            rng,
            budget=budget,
        )
    except ArithmeticError:
        return None
    return found if found.has_converged else None


def better_draws(
    density: Density, ours: Array, centre: Array, rng: np.random.Generator
) -> tuple[Array, float, str] | None:
    """Check draws of a density. If they are wrong, return right ones, its log mass, and any trouble."""
    scouts = scouting(density, centre, rng)
    if scouts and distance(ours, scouts.points.position) <= SUSPECT:
        return None
    # Even with no scouts, long chains from the particles reach where the moves between steps did not.
    found = reconciled(density, ours, scouts, rng)
    if found is None or distance(ours, found.points.position) <= SUSPECT:
        return None
    points = found.points.position
    shift = distance(ours, points) * _SHIFT
    trouble = bool(shift > _ASTRAY) * (
        "a fit of all the data found mass that the particles had lost. They have taken it up, and are right "
        "now, but the steps just before were not."
    )
    return points, log_mass(density, points, rng) if found.log_mass is None else found.log_mass, trouble
