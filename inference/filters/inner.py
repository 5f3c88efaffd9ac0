"""The filter that each parameter value carries. It gives that value's likelihood, exactly or without bias."""

import copy
from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array, Indices
from ..state_space.space import StateSpace
from ..state_space.structure import Structure, Unit, as_walks, find_structure
from .approximation import ApproximatedPart, GaussianApproximation
from .beliefs import Belief
from .forward import RegimeBelief
from .gradients import MarginalDensity
from .interpreted import InterpretedPart
from .kalman import GaussianBelief
from .laplace import LaplacePart, SiteBelief, keyed_noise
from .newton import GuidedBelief
from .parts import ExactPart, SampledPart
from .record import Keys, Record

_TRAIL_VALUES = 2**24  # held at once while paths are drawn

type Part = ExactPart | InterpretedPart | ApproximatedPart

type InnerState = tuple[Array, ...]
"""For each part, an array of shape (slots, filters, particles)."""

LEAST_PARTICLES, MOST_PARTICLES = 64, 2**14
"""In an inner filter."""

FEW_PARAMETERS = 12
"""Up to this many move well without gradients, by proposals from a fitted mixture."""


class Effort(NamedTuple):
    """How the sampled parts estimate their likelihood."""

    particles: int
    guided: bool
    approximated: int = 0  # how many of the first steps take paths of a Gaussian in place of particles


class InnerFilter:
    """Independent parts, side by side. ``theta`` is of shape (rows of the prior, filters).

    Parameters
    ----------
    space : StateSpace
    given : collection of str
        Parameters that must be in ``theta``. Others are too, unless they can be integrated out.
    marginalise : bool
        If false, every part is a particle filter.
    """

    def __init__(self, space: StateSpace, given: Collection[str] = (), *, marginalise: bool = True) -> None:
        self.space, self.prior, self.obstacle = space, space.prior, ""
        self.structure: Structure | None = None
        self.parts: Sequence[Part] = [InterpretedPart(space)]
        for attempt in dict.fromkeys([marginalise, False]):
            try:
                structure = find_structure(space, given, marginalise=attempt)
                self.parts, self.structure, self.prior = (
                    _parts(structure),
                    structure,
                    structure.equations.prior,
                )
                break
            except NotImplementedError as error:
                self.obstacle = str(error)
        self.sampled = any(part.sampled for part in self.parts)
        self.laplace = self.parts[0] if isinstance(self.parts[0], LaplacePart) else None
        self._rows, self._discrete = self.prior.rows, np.flatnonzero(self.prior.discrete)

    @cached_property
    def is_random(self) -> bool:
        """Whether a filter's state may depend on its keys."""
        if self.sampled or self.laplace is not None:
            return True
        return any(part.draws for part in self.parts if isinstance(part, ExactPart))

    @property
    def has_keyed_paths(self) -> bool:
        """Whether each filter is one path, which changes smoothly with ``theta`` while its keys are kept."""
        return self.laplace is not None

    def keyed_noise(self, keys: Keys, step: int, size: int) -> Array:
        """Return the standard normals of a step of each filter's own path, if it :attr:`has_keyed_paths`."""
        return keyed_noise(keys.at(step), step, size)

    def pick(self, place: int, step: int, state: InnerState, owners: Indices, uniforms: Array) -> Array:
        """Return a part's slots at the present ``step``, for one particle from each of ``owners``."""
        part = self.parts[place]
        present = part.size(part.stage(step)) if part is self.laplace else None
        return part.pick(state[place][:present], owners, uniforms)

    @cached_property
    def marginal(self) -> MarginalDensity | None:
        """The parameters' density with a gradient, if the filters are exact and the parameters many."""
        (part, *_), prior = self.parts, self.prior
        if self.is_random or len(prior.rows) <= FEW_PARAMETERS or prior.discrete.any():
            return None
        return MarginalDensity(prior, part.lean) if isinstance(part, ExactPart) else None

    @cached_property
    def guided_parts(self) -> Sequence[Part] | None:
        """The same parts with the guided proposal, if any of them can have it."""
        parts = list(self.parts)
        for place, part in enumerate(parts):
            if isinstance(part, SampledPart) and type(plain := part.beliefs[0]) is Belief:
                guided = GuidedBelief(plain.equations, plain.unit)
                if any(guided.guided_draws(stage) for stage in range(part.stages)):
                    parts[place] = SampledPart(guided, place)
        return None if parts == list(self.parts) else parts

    @cached_property
    def typical(self) -> Array:
        """The prior's median, of shape (rows, 1)."""
        draws, _ = self.prior.draw_valid(255, np.random.default_rng(0))
        return np.median(draws, axis=1, keepdims=True)

    @cached_property
    def approximations(self) -> list[GaussianApproximation]:
        """One for each sampled part if they are all Gaussian walks, and otherwise none."""
        parts = [part for part in self.parts if isinstance(part, SampledPart)]
        try:
            walks = as_walks(self.structure) if self.structure else None
            pairs = zip(parts, walks, strict=True) if walks else ()
            return [GaussianApproximation(part, walk, self.typical) for part, walk in pairs]
        except NotImplementedError:
            return []

    @cached_property
    def lean(self) -> "InnerFilter":
        """These filters for their likelihood alone, if they are exact and it reads little of their state."""
        (part, *_) = self.parts
        if self.is_random or not isinstance(part, ExactPart) or part.lean is part:
            return self
        lean = copy.copy(self)
        lean.parts, lean.lean = [part.lean], lean
        return lean

    def _parts(self, effort: Effort) -> Sequence[Part]:
        parts = (effort.guided and self.guided_parts) or self.parts
        if not effort.approximated:
            return parts
        exact, *sampled = parts
        pairs = zip(sampled, self.approximations, strict=True)
        return [exact, *(ApproximatedPart(part, one, effort.approximated) for part, one in pairs)]  # type: ignore[arg-type]

    def cost(self, effort: Effort) -> float:
        """Return a rough count of the arithmetic in one filter's step."""
        return sum(
            (part.program(part.stages - 1, True).cost + 20 if isinstance(part, ExactPart) else 500)
            * (effort.particles if part.sampled else 3 if part is self.laplace else 1)
            for part in self._parts(effort._replace(approximated=0))
        )

    def values(self, theta: Array) -> Array:
        """Return ``theta`` with its discrete rows rounded. They move as the unit cells around them."""
        if self._discrete.size:
            theta = theta.copy()
            theta[self._discrete] = np.rint(theta[self._discrete])
        return theta

    def initial(self, filters: int, effort: Effort) -> InnerState:
        return tuple(part.initial(filters, effort.particles) for part in self.parts)

    def fits(self, steps: int, state: InnerState, filters: int) -> bool:
        """Whether a state has the slots that the parts read after that many steps."""
        return len(state) == len(self.parts) and all(
            slots.shape[1] == filters
            and (slots.shape[2] == 1 or (part.sampled and slots.shape[2] > 1))
            and len(slots) >= (part.size(part.stage(steps - 1)) if steps else 0) + part.sampled
            for part, slots in zip(self.parts, state, strict=True)
        )

    def reads_within(self, record: Record) -> bool:
        """Whether each of a record's steps is a whole segment."""
        steps = range(record.first, record.last)
        return all(self.space.stage(step).is_segment(self.segment(record, step)) for step in steps)

    def resized(self, state: InnerState, filters: int, effort: Effort) -> InnerState:
        """Return copies of a single filter's state, with any number of particles."""
        parts = []
        for part, slots in zip(self.parts, state, strict=True):
            if part.sampled:
                uniforms = (np.arange(effort.particles) + 0.5) / effort.particles
                picked = part.pick(slots, np.zeros(effort.particles, np.int64), uniforms)
                slots = np.concatenate([picked[:, None], part.initial(1, effort.particles)])
            parts.append(np.repeat(slots, filters, axis=1))
        return tuple(parts)

    def segment(self, record: Record, step: int) -> Array:
        """Return a step's data without the sites that the record may hold before them."""
        return record.segment(step)[self.laplace.site_size(step) if self.laplace else 0 :]

    def advance(
        self,
        theta: Array,
        state: InnerState,
        record: Record,
        steps: range,
        keys: Keys,
        effort: Effort,
        threads: int = 1,
    ) -> tuple[InnerState, Array]:
        """Return the state after ``steps``, and each filter's log likelihood of them: NaN stands for -inf."""
        theta, states, total = self.values(theta), [], None
        for part, slots in zip(self._parts(effort), state, strict=True):
            slots, own = part.advance(theta, slots, record, steps.start, steps.stop, keys, threads)
            states.append(slots)
            total = own if total is None else total + own
        return tuple(states), total  # type: ignore[return-value]

    def least_ess(self, state: InnerState) -> float:
        """Return the lowest effective sample size among the first filter's sampled parts."""
        sampled = [slots[-1, 0] for part, slots in zip(self.parts, state, strict=True) if part.sampled]
        return min((1 / float(np.square(weights).sum()) for weights in sampled), default=np.inf)

    def assemble(self, step: int, theta: Array, parts: Sequence[Array]) -> Array:
        """Return the model's states from ``theta`` and each part's rows, which are the last axis but one."""
        states = np.empty((*theta.shape[:-2], self.space.stage(step).width, theta.shape[-1]))
        states[..., self._rows, :] = theta
        for part, rows in zip(self.parts, parts, strict=True):
            states[..., part.rows[part.stage(step)], :] = rows
        return states

    def paths(
        self,
        theta: Array,
        start: Callable[[Indices], InnerState],
        record: Record,
        steps: range,
        keys: Keys,
        effort: Effort,
        owners: Indices,
        rng: np.random.Generator,
    ) -> list[Array]:
        """Run filters through ``steps`` again, and draw a path from each of ``owners``, in increasing order.

        ``start(filters)`` gives their state before those steps. The result has each step's (width, paths).
        """
        theta = self.values(theta)
        by_part = []
        for place, part in enumerate(self._parts(effort)):
            held = max(part.size(part.stage(steps[-1])), 1)  # numbers, for each filter
            particle_steps = max(steps.stop - max(steps.start, effort.approximated), 1)
            held *= effort.particles * particle_steps if part.sampled else len(steps)
            filters = np.unique(owners)
            batches = np.array_split(filters, min(-(-len(filters) * held // _TRAIL_VALUES), len(filters)))
            # Particles' ancestors are small, so they wait to be smoothed together. Covariances are not.
            rows = []
            for group in [batches] if part.sampled else [[some] for some in batches]:
                trails = []
                for some in group:
                    own = np.searchsorted(some, owners[np.isin(owners, some)])
                    given = theta.take(some, axis=1), start(some)[place], record, steps.start, steps.stop
                    trails.append(part.trail(*given, keys.take(some), own, rng.random(len(own))))
                mine = owners[np.isin(owners, np.concatenate(group))]
                noise = self._path_noise(keys.take(mine), rng)
                rows.append(
                    part.smooth(theta.take(mine, axis=1), _joined(trails), record, steps.start, noise)
                )
            by_part.append(_joined(rows))
        own_theta = theta[:, owners]
        return [self.assemble(step, own_theta, rows) for step, *rows in zip(steps, *by_part, strict=True)]

    def _path_noise(self, keys: Keys, rng: np.random.Generator) -> Callable[[int, int], Array]:
        if self.has_keyed_paths:  # their weights belong to the paths that their keys give
            return partial(self.keyed_noise, keys)
        return lambda _, size: rng.standard_normal((size, keys.table.shape[1]))


def _joined(batches: list[list[Array]]) -> list[Array]:
    return batches[0] if len(batches) == 1 else [np.hstack(step) for step in zip(*batches, strict=True)]


def take(state: InnerState, filters: Indices) -> InnerState:
    return tuple(slots.take(filters, axis=1) for slots in state)


def _belief(structure: Structure, unit: Unit) -> Belief:
    kind = (
        RegimeBelief
        if unit.chain
        else SiteBelief
        if unit.approximated
        else GaussianBelief
        if unit.linear
        else Belief
    )
    return kind(structure.equations, unit)


def _parts(structure: Structure) -> list[Part]:
    exact = [_belief(structure, unit) for unit in structure.units if not unit.sampled]
    units = [unit for unit in structure.units if unit.sampled]
    sampled = [SampledPart(_belief(structure, unit), number) for number, unit in enumerate(units, start=1)]
    return [(LaplacePart if structure.approximated else ExactPart)(exact), *sampled]
