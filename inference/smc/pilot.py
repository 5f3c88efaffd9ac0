"""Short trials on a model's first steps: can whole paths serve it, and must they?"""

import numpy as np
from scipy.sparse.csgraph import connected_components

from ..filters.record import Record
from ..numerics.weights import normalise
from ..state_space.space import StateSpace
from .path_sampler import LEAST_PARTICLES, PathSampler
from .sampler import FilterSettings

MOST_COUPLED = 8
"""Inner filters serve up to this many entries in one unit that are not Gaussian."""

_MOST_PROBED = 1024  # entries of a step
_HEALTHY = 0.5  # the bootstrap's ESS, as a share


def general_route(space: StateSpace, settings: FilterSettings) -> PathSampler | None:
    """Return the sampler of whole paths, if the settings allow it.

    The steps must be continuous, but for several finite chains that share them.
    """
    is_allowed = settings.proposal == "auto" and settings.resampler.threshold > 0
    if not (is_allowed and settings.particles >= LEAST_PARTICLES and all(s.chart for s in space.stages)):
        return None
    if space.is_smooth:
        return PathSampler(space, settings, "")
    try:
        sampler = PathSampler(space, settings, "") if space.chart(space.steps).size else None
    except NotImplementedError:
        return None
    return sampler if sampler and sampler.density.chains > 1 else None


def has_gradient(sampler: PathSampler) -> bool:
    """Whether the first steps' density can be recorded."""
    try:
        sampler.density.posterior(_first_steps(sampler.space), 1)
    except NotImplementedError:
        return False
    return True


def sums_many_chains(sampler: PathSampler) -> bool:
    """Whether whole paths sum out more finite chains than particles could follow."""
    return sampler.density.chains > MOST_COUPLED and has_gradient(sampler)


def coupled_entries(sampler: PathSampler) -> int:
    """Return the most entries of a step that are not Gaussian and are linked, or 0 if they are few enough.

    An entry is Gaussian if the gradient is linear in it. Two are linked if one moves the other's gradient.
    """
    space, record, rng = sampler.space, _first_steps(sampler.space), np.random.default_rng(0)
    probed = max(record.last - 3, min(1, record.last - 1))
    size = space.chart(probed).size
    if not MOST_COUPLED < size <= _MOST_PROBED or not has_gradient(sampler) or bootstrap_serves(space):
        return 0
    centre = sampler.typical_point(record, rng)
    rows = (
        len(sampler.density.prior.rows)
        + sum(space.chart(step).size for step in range(probed))
        + np.arange(size)
    )
    nudges = np.zeros((len(centre), size))
    nudges[rows, np.arange(size)] = 0.1
    points = (centre + 0.01 * rng.standard_normal(len(centre)))[:, None] + np.c_[
        nudges, -nudges, nudges[:, :1] * 0
    ]
    gradient = sampler.posterior(record, 1)(points)[1][rows]
    up, down = gradient[:, :size] - gradient[:, -1:], gradient[:, size:-1] - gradient[:, -1:]
    scale = 1e-9 * (np.abs(gradient).max(axis=1) + 1e-300)
    is_curved = np.abs(np.diag(up + down)) > scale
    _, units = connected_components(np.abs(up) > scale[:, None], directed=False)
    most = int(np.bincount(units, is_curved).max())
    return most if most > MOST_COUPLED else 0


def _first_steps(space: StateSpace) -> Record:
    return Record.of(0, [space.own_segment(step) for step in range(min(space.steps, len(space.stages) + 2))])


def bootstrap_serves(space: StateSpace) -> bool:
    """Whether there is no parameter to learn, and the data are so weak that the prior is a good proposal."""
    if space.prior.parameters:
        return False
    rng, state, shares = np.random.default_rng(0), np.empty((0, 1000)), []
    for now in range(min(space.steps, 8)):
        stage, segment = space.stage(now), space.own_segment(now)
        noise = rng.standard_normal((stage.transition_noise, 1000))
        (state,) = stage.transition(state, noise, *stage.arguments(segment), seed=now)
        weights, _, ess = normalise(stage.interpreted_likelihood(state, segment))
        if not ess:
            return False
        state = state[:, rng.choice(1000, 1000, p=weights)]
        shares.append(ess / 1000)
    return bool(np.median(shares) >= _HEALTHY and min(shares) >= _HEALTHY / 5)
