"""The passes of a Gaussian approximation over a record, as programs that work on one table.

Each step's log likelihood L is replaced by its Taylor expansion about a *point* c of the state,

    q(x) = g'(x - c) - (x - c)'H(x - c) / 2,    g = ∇L(c),    H = -∇²L(c),

for which the Kalman filter is exact. Every filter has points of its own.
"""

import math
from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import combinations_with_replacement
from typing import NamedTuple

import numpy as np

from ..graph.program import Program
from ..graph.scalars import Scalar, support
from ..graph.tangents import tangents
from ..numerics.arrays import Indices
from ..state_space.equations import Equations
from ..state_space.structure import Unit
from .laplace import SiteBelief

PATHS = 4
"""That a filter draws, as antithetic pairs."""

MOST_SIGNALS = 12
"""Entries of the state that one step's likelihood may read."""

_FLAT = 1e-10  # a pivot of H, as a share of its diagonal entry, that is only rounding

type Place = tuple[int, int]
"""A row of the table at step 0, and how much further on it is at each later step."""


class ExpandedBelief(SiteBelief):
    """Its sites are formulas of its ``points``. A point at which they are not finite has a flat one."""

    def __init__(self, equations: Equations, unit: Unit) -> None:
        super().__init__(equations, unit)
        self.points = [self.tape.vector(len(rows)) for rows in self.signals]
        self.sites = [self._expansion(stage) for stage in range(len(self.signals))]

    def _expansion(self, stage: int) -> list[Scalar]:
        tape, step, points = self.tape, self.equations.steps[stage], self.points[stage]
        terms = self.curved_terms(stage, dict(zip(self.signals[stage], points, strict=True)))
        if len(points) > MOST_SIGNALS or support(terms) & support(
            step.present[r] for r in self.sampled[stage]
        ):
            raise NotImplementedError("its likelihood reads too much of the state")
        pairs = list(combinations_with_replacement(range(len(points)), 2))

        def derivatives(term: Scalar) -> list[Scalar]:
            slope = [tangents([term], x)[0] for x in points]
            return [*slope, *(-tangents([slope[i]], points[j])[0] for i, j in pairs)]

        totals = derivatives(terms[0])
        for term, row in zip(terms[1:], step.data.rows, strict=True):
            if term is not tape.zero:
                totals = tape.fold(row, totals, partial(_added, derivatives(term)))
        is_finite = tape.sum(tape.apply("Abs", x) for x in [*points, *totals]).below(math.inf)
        site = [tape.apply("Both", is_finite, x) for x in [*points, *totals]]
        size = 2 * len(points)
        return [*site[:size], *_upper_root(dict(zip(pairs, site[size:], strict=True)))]

    def misfit(self, stage: int, rows: dict[int, Scalar]) -> tuple[Scalar, Scalar]:
        """Return ``L(x) - L(c) - q(x)``, and whether the likelihood is not much below its expansion."""
        at_points = self.log_likelihood(
            stage, dict(zip(self.signals[stage], self.points[stage], strict=True))
        )
        expected = self.log_site(stage, rows)
        error = self.log_likelihood(stage, rows) - at_points - expected
        return error, (-1.0 - 0.5 * self.tape.apply("Abs", expected)).below(error)

    def curvature(self, stage: int, rows: dict[int, Scalar]) -> Scalar:
        """Return ``(x - c)'H(x - c) / 2``."""
        centre, slope, _ = self._site(stage)
        offsets = [rows[row] - c for row, c in zip(self.signals[stage], centre, strict=True)]
        return self.tape.dot(slope, offsets) - self.log_site(stage, rows)


def _added(terms: list[Scalar], totals: list[Scalar]) -> list[Scalar]:
    return [total + term for total, term in zip(totals, terms, strict=True)]


def _upper_root(matrix: dict[tuple[int, int], Scalar]) -> list[Scalar]:
    """Return Cholesky's ``R``, row by row. A direction with no positive curvature has a row of zeros."""
    root: dict[tuple[int, int], Scalar] = {}
    pivots: dict[int, Scalar] = {}
    for (i, j), entry in matrix.items():
        tape = entry.tape
        rest = entry - tape.sum(root[k, i] * root[k, j] for k in range(i))
        if i == j:
            pivots[i] = (_FLAT * tape.apply("Abs", entry)).below(rest)
        root[i, j] = tape.apply("Both", pivots[i], rest.sqrt() if i == j else rest / root[i, i])
    return list(root.values())


class Pass(NamedTuple):
    """A program, and the places of its inputs and then of its outputs."""

    program: Program
    places: Indices


class Passes:
    """The programs for each stage, and the table's layout.

    The table begins with rows that last for a whole pass. Then each step has ``columns`` rows. A layout is a
    range of the former or of the latter.
    """

    def __init__(self, belief: ExpandedBelief, whole_paths: bool) -> None:
        self._belief, self._tape = belief, belief.tape
        stages = range(len(belief.signals))
        rows = max(len(own) for own in belief.unit.rows)
        signals = max(len(own) for own in belief.signals)
        noise = max(belief.noise_size(stage) for stage in stages)
        slots = max(len(belief.slots(stage)) for stage in stages)

        self.totals, *self.states = _ranges([PATHS, *[rows] * PATHS])
        self.lasting = self.states[-1].stop
        columns = _ranges([signals, signals, 1, slots, noise, noise, rows * whole_paths])
        self.points, self.means, self.verdicts, self._slots, *self.noise, self.path = columns
        self.columns = self.path.stop

        self.forward = cache(self._forward)
        self.last_state = cache(self._last_state)
        self.backward = cache(self._backward)
        self.trust = cache(self._trust)
        self.height = cache(self._height)
        self.error = cache(self._error)
        self.curvature = cache(self._curvature)

    def _forward(self, stage: int) -> Pass:
        """The Kalman filter. Its log likelihood is added to the first total."""
        belief, total = self._belief, self._tape.input()
        slots, log_weight = belief.step(stage)
        reads = self._past(stage) | _lasting([total], self.totals)
        writes = [*zip(slots, self._places(self._slots), strict=False), (total + log_weight, reads[total])]
        return self._pass(stage, reads, writes)

    def _last_state(self, stage: int, kind: str) -> Pass:
        """Begin each path of a kind at the last step."""
        belief = self._belief
        slots = self._tape.vector(len(belief.slots(stage)))
        reads = self._at_step(slots, self._slots)
        writes = []
        for noise, state in zip(self._noise(stage, kind, reads), self.states, strict=False):
            writes += self._stored(stage, belief.draw(stage, slots, noise), state)
        return self._pass(stage, reads, writes)

    def _backward(self, stage: int, kind: str) -> Pass:
        """Take paths one step back.

        The "mean" has no noise: it stores its signals, and totals its misfits. The "weighed" paths total
        their log ratios. The one "whole" path is stored, with its signals.
        """
        belief, tape = self._belief, self._tape
        slots = tape.vector(len(belief.slots(stage)))
        reads = self._past(stage) | self._at_step(slots, self._slots)
        noises = self._noise(stage, kind, reads), self._noise(stage - 1, kind, reads, lag=1)
        writes = []
        for number, (noise, earlier_noise) in enumerate(zip(*noises, strict=True)):
            rows = {row: tape.input() for row in belief.unit.rows[stage]}
            total = tape.input()
            reads |= _lasting([*rows.values()], self.states[number]) | _lasting([total], self.totals[number:])
            later, earlier = belief.draw_back(stage, slots, rows, noise, earlier_noise)
            writes += self._stored(stage - 1, earlier, self.states[number]) if stage else []
            if kind != "weighed":
                signals = [rows[row] for row in belief.signals[stage]]
                writes += zip(signals, self._places(self.means), strict=False)
            if kind == "mean":
                error, is_trusted = belief.misfit(stage, rows)
                writes += [
                    (is_trusted, self._places(self.verdicts)[0]),
                    (total + tape.apply("Abs", error), reads[total]),
                ]
            elif kind == "weighed":
                writes.append((total + belief.log_ratio(stage, rows), reads[total]))
            else:
                writes += zip(
                    (later[row] for row in belief.unit.rows[stage]), self._places(self.path), strict=False
                )
        return self._pass(stage, reads, writes)

    def _trust(self, stage: int) -> Pass:
        """Say whether each step's expansion holds as far as its ``means``."""
        return self._of_means(stage, lambda rows: self._belief.misfit(stage, rows)[1])

    def _height(self, stage: int) -> Pass:
        """Give each step's log likelihood at its ``means``."""
        return self._of_means(stage, partial(self._belief.log_likelihood, stage))

    def _error(self, stage: int) -> Pass:
        """Give how far each step's log likelihood lies above its expansion, at its ``means``."""
        return self._of_means(stage, lambda rows: self._belief.misfit(stage, rows)[0])

    def _curvature(self, stage: int) -> Pass:
        """Give the quadratic part of each step's expansion, at its ``means``."""
        return self._of_means(stage, partial(self._belief.curvature, stage))

    def _of_means(self, stage: int, formula: Callable[[dict[int, Scalar]], Scalar]) -> Pass:
        rows = {row: self._tape.input() for row in self._belief.signals[stage]}
        reads = self._past(stage) | self._at_step([*rows.values()], self.means)
        return self._pass(stage, reads, [(formula(rows), self._places(self.verdicts)[0])])

    def _noise(self, stage: int, kind: str, reads: dict[Scalar, Place], lag: int = 0) -> list[list[Scalar]]:
        """Return each path's standard normals, and add them to ``reads``."""
        size = self._belief.noise_size(stage) if stage >= 0 else 0
        if kind == "mean":
            return [[self._tape.zero] * size]
        first, second = self._tape.vector(size), self._tape.vector(size)
        reads |= self._at_step(first, self.noise[0], lag) | self._at_step(second, self.noise[1], lag)
        return [first] if kind == "whole" else [first, second, [-x for x in first], [-x for x in second]]

    def _past(self, stage: int) -> dict[Scalar, Place]:
        """Return the places of the step's points, and of the slots before it."""
        before = self._at_step(self._belief.slots(stage - 1), self._slots, lag=1) if stage else {}
        return before | self._at_step(self._belief.points[stage], self.points)

    def _stored(self, stage: int, rows: dict[int, Scalar], state: range) -> list[tuple[Scalar, Place]]:
        order = self._belief.unit.rows[stage]
        return [(rows[row], (place, 0)) for row, place in zip(order, state, strict=False) if row in rows]

    def _places(self, columns: range, lag: int = 0) -> list[Place]:
        return [(self.lasting + column - lag * self.columns, self.columns) for column in columns]

    def _at_step(self, scalars: Sequence[Scalar], columns: range, lag: int = 0) -> dict[Scalar, Place]:
        return dict(zip(scalars, self._places(columns, lag), strict=False))

    def _pass(self, stage: int, reads: dict[Scalar, Place], writes: list[tuple[Scalar, Place]]) -> Pass:
        equations, outputs = self._belief.equations, [scalar for scalar, _ in writes]
        used = support(outputs)
        reads = {scalar: place for scalar, place in reads.items() if scalar.support & used}
        program = Program(equations.theta, [*reads], equations.steps[stage].data, outputs, "filters")
        return Pass(program, np.array([*reads.values(), *(place for _, place in writes)], np.int64))


def _lasting(scalars: Sequence[Scalar], rows: range) -> dict[Scalar, Place]:
    return {scalar: (row, 0) for scalar, row in zip(scalars, rows, strict=False)}


def _ranges(sizes: Sequence[int]) -> list[range]:
    ends = np.cumsum(sizes).tolist()
    return [range(end - size, end) for size, end in zip(sizes, ends, strict=True)]
