"""The likelihood of a Gaussian walk under a log-concave likelihood, from a few paths in place of particles.

For each value of θ, Newton's method finds the mode of the whole path. With the likelihood expanded there, a
Kalman filter gives the approximate likelihood G(θ), and draws paths x¹ … xᴹ backwards. Then

    G(θ) (1 / M) Σₘ Πₜ p(yₜ | xₜᵐ, θ) / exp qₜ(xₜᵐ)

is unbiased for p(y | θ), wherever the expansions were made (Shephard and Pitt, 1997; Durbin and Koopman,
1997). Each path has seen all the data, so four of them do the work of a thousand particles or more.
"""

import math
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from scipy.special import logsumexp

from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import derive_keys, keyed_normals
from ..numerics.threads import share
from ..state_space.structure import Unit
from .expansion import PATHS, ExpandedBelief, Pass, Passes
from .parts import SampledPart
from .record import Keys, Record

_TABLE_VALUES = 2**21  # so that the passes find it in the cache
_CONVERGED = 0.1  # the misfits of a whole path; they then add under 0.1 to the estimate's variance
_MOST_ITERATIONS, _MOST_FROM_THE_PRIOR = 8, 200
_MOST_SHORTENINGS = 16  # of a step of Newton's method, each to a quarter
_OPERATIONS = 400  # roughly, for one filter and step
_PROBED_FILTERS, _PROBED_BATCHES = 32, 4
_WIDENING = 1.9  # paths count by their squares, which makes the typical one 1.6 SDs from the mode


class _Table:
    """The work of a batch of filters on the record's first ``steps``."""

    def __init__(self, passes: Passes, theta: Array, record: Record, steps: int, stages: int) -> None:
        self.passes, self._theta, self._record = passes, np.ascontiguousarray(theta), record
        self._steps, self._last_stage = steps, min(steps, stages) - 1
        self.rows = np.zeros((passes.lasting + steps * passes.columns, theta.shape[1]))

    def by_step(self, columns: range) -> Array:
        """Return a view of shape (steps, columns, filters)."""
        steps = self.rows[self.passes.lasting :].reshape(self._steps, self.passes.columns, -1)
        return steps[:, columns.start : columns.stop]

    def forwards(self, programs: Callable[[int], Pass]) -> Array:
        """Run each stage's program on its steps, and return the totals."""
        self.rows[self.passes.totals] = 0.0
        for stage, steps in self._stages():
            self._run(programs(stage), steps)
        return self.rows[self.passes.totals]

    def backwards(self, kind: str) -> Array:
        """Draw paths of one kind, and return the totals. Their last states are then in ``last_states``."""
        self.rows[self.passes.totals] = 0.0
        self._run(self.passes.last_state(self._last_stage, kind), np.array([self._steps - 1]))
        self.last_states = np.array([self.rows[state] for state in self.passes.states])
        for stage, steps in reversed([*self._stages()]):
            self._run(self.passes.backward(stage, kind), steps[::-1].copy())
        return self.rows[self.passes.totals]

    def find_modes(self, most_iterations: int) -> Array:
        """Move each filter's points to its mode, and return its log G. No filter affects another."""
        passes = self.passes
        points, means, is_trusted = map(self.by_step, (passes.points, passes.means, passes.verdicts))
        for _ in range(most_iterations):
            log_gaussian = self.forwards(passes.forward)[0]
            goes_on = ~(self.backwards("mean")[0] < _CONVERGED) & np.isfinite(log_gaussian)
            if not goes_on.any():
                return log_gaussian
            for _ in range(_MOST_SHORTENINGS):
                if not (is_far := (is_trusted == 0) & goes_on).any():
                    break
                np.copyto(means, points + (means - points) / 4, where=is_far)
                self.forwards(passes.trust)
            np.copyto(points, means, where=goes_on)
        return self.forwards(passes.forward)[0]

    def set_noise(self, keys: Indices) -> list[Array]:
        """Fill in the two pairs' standard normals, and return their views."""
        views = [self.by_step(columns) for columns in self.passes.noise]
        for pair, view in enumerate(views):
            view[:] = keyed_normals(derive_keys(keys, pair), view[..., 0].size).reshape(view.shape)
        return views

    def _stages(self) -> Iterator[tuple[int, Indices]]:
        for stage in range(self._last_stage + 1):
            yield stage, np.arange(stage, self._steps if stage == self._last_stage else stage + 1)

    def _run(self, one: Pass, steps: Indices) -> None:
        record = self._record
        one.program.on_table(
            self._theta, self.rows, one.places, record.values, record.starts(0, self._steps), steps
        )


class GaussianApproximation:
    """Stands in for a sampled ``part``, whose unit is the Gaussian ``walk``, over a record's first steps.

    Newton's method starts from the mode at the ``typical`` value of θ, of shape (rows, 1).

    Raises
    ------
    NotImplementedError
        If the likelihood's derivatives have no formulas, or are too many.
    """

    def __init__(self, part: SampledPart, walk: Unit, typical: Array) -> None:
        self.part, self._typical = part, typical
        self._belief = ExpandedBelief(part.equations, walk)
        self._passes = Passes(self._belief, whole_paths=False)
        self._starts: dict[bytes, Array] = {}
        self._written: set[int] = set()  # the stages at which an estimate has ended
        self._lock = threading.Lock()

    @cached_property
    def _passes_for_paths(self) -> Passes:
        return Passes(self._belief, whole_paths=True)

    @np.errstate(all="ignore")
    def is_log_concave(self, theta: Array, record: Record, steps: int, rng: np.random.Generator) -> bool:
        """Whether the likelihood shows no sign of being otherwise. If it is, a path has just one mode.

        Along a line from each step's point, in a direction and on a scale of its own, the log likelihood must
        not lie below a chord. Where it is not finite, it has only ended.
        """
        theta = theta[:, rng.integers(theta.shape[1], size=_PROBED_FILTERS)]
        table, passes = self._table(self._passes, theta, record, steps), self._passes
        points, means, heights = map(table.by_step, (passes.points, passes.means, passes.verdicts))
        if not np.isfinite(points).all():
            return False
        # The walk's own spread, and its distance from zero, bound the scales that may matter.
        spread = points.std(axis=0) + 1e-3 * np.abs(points).mean(axis=0) + 1e-3
        line = spread * rng.standard_normal(points.shape) * 10 ** rng.uniform(-1.5, 4, heights.shape)
        found = []
        for share_of_line in (1.0, 2.0, 4.0):
            means[:] = points + share_of_line * line
            table.forwards(passes.height)
            found.append(heights.copy())
        near, middle, far = found
        gap = (2 * near + far) / 3 - middle
        rounding = 0.02 * np.abs(far - near) + 1e-9 * np.abs(middle)
        return not (np.isfinite(middle) & (gap > 0.05 + rounding)).any()

    @np.errstate(all="ignore")
    def lost_curvature(self, theta: Array, record: Record, steps: int, rng: np.random.Generator) -> float:
        """Return the largest share of a step's curvature that is gone about 3 SDs from the mode.

        Where a likelihood levels off, as over a run of zero counts, the posterior has a tail that the paths
        never reach. Past a half, the weights' variance may be infinite, which no sample of them would show
        (Koopman, Shephard and Creal, 2009). It is infinite if the likelihood ends within the paths' reach.
        """
        passes = self._passes_for_paths
        lost, assumed = np.zeros((2, steps))
        for _ in range(_PROBED_BATCHES):
            table = self._table(
                passes, theta[:, rng.integers(theta.shape[1], size=_PROBED_FILTERS)], record, steps
            )
            table.find_modes(_MOST_ITERATIONS)
            noise, _ = table.set_noise(rng.integers(2**63, size=_PROBED_FILTERS))
            for factor in (_WIDENING, -1.0):  # both sides of the mode
                noise *= factor
                table.backwards("whole")
                table.forwards(passes.error)
                errors = table.by_step(passes.verdicts)[:, 0].copy()
                if not np.isfinite(errors).all():
                    return np.inf
                table.forwards(passes.curvature)
                lost += errors.sum(axis=1, where=errors > 0)
                assumed += table.by_step(passes.verdicts)[:, 0].sum(axis=1, where=errors > 0)
        return float(np.max(lost / (assumed + 1e-4)))  # a step with no curvature has only rounding errors

    def estimate(
        self, theta: Array, record: Record, steps: int, keys: Indices, threads: int
    ) -> tuple[Array, Array]:
        """Return the paths' last slots, of shape (slots, filters, paths), and their log weights."""
        stage, filters = self.part.stage(steps - 1), theta.shape[1]
        slots = np.empty((self.part.size(stage), filters, PATHS))
        log_weights = np.empty((filters, PATHS))
        batches = self._batches(self._passes, filters, steps, threads)

        @np.errstate(all="ignore")
        def work(first: int, last: int) -> None:
            for some in batches[first:last]:
                table = self._table(self._passes, theta[:, some], record, steps)
                log_gaussian = table.find_modes(_MOST_ITERATIONS)
                table.set_noise(keys[some])
                log_weights[some] = (log_gaussian + table.backwards("weighed")).T
                slots[:, some] = table.last_states[:, self.part.order(stage)].transpose(1, 2, 0)

        done = int(stage not in self._written)
        work(0, done)  # which writes the programs, on a tape that threads cannot share
        self._written.add(stage)
        share(
            lambda a, b: work(a + done, b + done), len(batches) - done, threads, _OPERATIONS * steps * filters
        )
        return slots, np.where(np.isfinite(log_weights), log_weights, -np.inf)

    @np.errstate(all="ignore")
    def paths(self, theta: Array, record: Record, steps: int, keys: Indices, chosen: Indices) -> list[Array]:
        """Return each step's slots along the ``chosen`` one of each filter's paths."""
        passes, parts = self._passes_for_paths, []
        for some in self._batches(passes, theta.shape[1], steps):
            table = self._table(passes, theta[:, some], record, steps)
            table.find_modes(_MOST_ITERATIONS)
            first, second = table.set_noise(keys[some])
            first[:] = np.where(chosen[some] % 2, second, first) * np.where(chosen[some] < 2, 1.0, -1.0)
            table.backwards("whole")
            parts.append(table.by_step(passes.path).copy())
        rows = np.concatenate(parts, axis=2)
        return [rows[step, self.part.order(self.part.stage(step))] for step in range(steps)]

    def _batches(self, passes: Passes, filters: int, steps: int, threads: int = 1) -> list[slice]:
        """Cut the filters into a like share for each thread, in whole vectors."""
        largest = int(np.clip(_TABLE_VALUES // (steps * passes.columns), 32, 256))
        count = math.ceil(filters / largest / threads) * threads
        size = 16 * math.ceil(filters / count / 16)
        return [slice(low, low + size) for low in range(0, filters, size)]

    def _table(self, passes: Passes, theta: Array, record: Record, steps: int) -> _Table:
        table = _Table(passes, theta, record, steps, self.part.stages)
        table.by_step(passes.points)[:] = self._start(record, steps)
        return table

    def _start(self, record: Record, steps: int) -> Array:
        """Return the mode at the typical θ, which is found from the prior's mean."""
        data = record.values[: record.starts(steps, steps + 1)[0]].tobytes()
        with self._lock:
            if data not in self._starts:
                table, passes = (
                    _Table(self._passes, self._typical, record, steps, self.part.stages),
                    self._passes,
                )
                points = table.by_step(passes.points)
                points[:] = np.nan
                table.forwards(passes.forward)
                table.backwards("mean")
                points[:] = table.by_step(passes.means)
                table.find_modes(_MOST_FROM_THE_PRIOR)
                self._starts = dict([*self._starts.items()][-3:]) | {data: points.copy()}
            return self._starts[data]


@dataclass(frozen=True)
class ApproximatedPart:
    """A sampled ``part`` whose particles begin only after ``steps``, at the ends of the weighted paths."""

    part: SampledPart
    approximation: GaussianApproximation
    steps: int

    def __getattr__(self, name: str) -> Any:
        return getattr(self.part, name)

    def advance(
        self, theta: Array, state: Array, record: Record, first: int, last: int, keys: Keys, threads: int
    ) -> tuple[Array, Array]:
        if first:
            return self.part.advance(theta, state, record, first, last, keys, threads)
        steps = min(self.steps, last)
        state, log_likelihood = self._particles(theta, state.shape[2], record, steps, keys, threads)
        state, later = self.part.advance(theta, state, record, steps, last, keys, threads)
        return state, log_likelihood + later

    def trail(
        self,
        theta: Array,
        state: Array,
        record: Record,
        first: int,
        last: int,
        keys: Keys,
        owners: Indices,
        uniforms: Array,
    ) -> list[Array]:
        if first:
            return self.part.trail(theta, state, record, first, last, keys, owners, uniforms)
        steps = min(self.steps, last)
        state, _ = self._particles(theta, state.shape[2], record, steps, keys, 1)
        numbered = np.insert(state, -1, np.arange(state.shape[2]) % PATHS, axis=0)
        ends, *later = self.part.trail(theta, numbered, record, steps, last, keys, owners, uniforms)
        own_keys = self._keys(keys)[owners]
        earlier = self.approximation.paths(theta[:, owners], record, steps, own_keys, ends[-1].astype(int))
        return [ends[:0], *earlier, *later]

    def _keys(self, keys: Keys) -> Indices:
        return derive_keys(keys.at(0), -1 - self.part.number)

    @np.errstate(invalid="ignore")
    def _particles(
        self, theta: Array, count: int, record: Record, steps: int, keys: Keys, threads: int
    ) -> tuple[Array, Array]:
        """Return the state in which the particles share out the paths' ends, and the log likelihood."""
        slots, log_weights = self.approximation.estimate(theta, record, steps, self._keys(keys), threads)
        total = logsumexp(log_weights, axis=1, keepdims=True)
        paths = np.arange(count) % PATHS
        weights = np.where(total > -np.inf, np.exp(log_weights - total), 1 / PATHS) / np.bincount(paths)
        return np.concatenate([slots, weights[None]]).take(paths, axis=2), total[:, 0] - np.log(PATHS)
