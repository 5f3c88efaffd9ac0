"""The density of the parameters and the continuous path, with finite chains summed out one by one.

For chains z₁ … zₙ that are independent given the path x,

    p(θ, x | y) ∝ p(θ) p(x | θ) Πᵢ Σ p(zᵢ, yᵢ | x, θ),

and the forward algorithm gives each sum over zᵢ. Chains with the same data are recorded once. They are drawn
afterwards, by backward sampling (Chib, 1996).
"""

import zlib
from functools import cache
from typing import Any

import numpy as np

from ..graph.recording import Symbols
from ..graph.replay import Replay
from ..graph.scalars import Scalar
from ..graph.sweeps import Sweeps
from ..numerics.arrays import Array
from ..state_space.shared import SharedEquations
from ..state_space.space import StateSpace
from ..state_space.structure import as_chains
from .beliefs import Belief
from .forward import RegimeBelief
from .gradients import PathDensity
from .parts import ExactPart
from .record import Record


class _SharedBelief(Belief):
    def read_back(self, stage: int) -> list[Scalar]:
        """The next step's prior may read any of them."""
        return self.slots(stage)


class _ChainsPart(ExactPart):
    """Its ``theta`` is whole points, of which a step reads the parameters and its own coordinates."""

    def theta_at(self, theta: Array, step: int) -> Array:
        space, size = self.equations.space, len(self.equations.prior.rows)
        first, own = size + sum(space.chart(then).size for then in range(step)), space.chart(step).size
        padding = np.zeros((len(self.equations.theta) - size - own, theta.shape[1]))
        return np.vstack([theta[:size], theta[first : first + own], padding])


class SummedDensity(PathDensity):
    """A point has the continuous parameters, and then each step's continuous coordinates.

    Raises
    ------
    NotImplementedError
        If the model's discrete variables are not such chains.
    """

    def __init__(self, space: StateSpace) -> None:
        self._equations = SharedEquations(space)
        *chains, self._shared = as_chains(self._equations)
        super().__init__(space, self._equations.prior)
        self.chains = len(chains)
        beliefs = [RegimeBelief(self._equations, unit) for unit in chains]
        self._part = _ChainsPart([*beliefs, _SharedBelief(self._equations, self._shared)])
        self._replay = cache(self._stage_replay)

    def _stage_replay(self, stage: int) -> Replay:
        inputs, data, outputs = self._part.formulas(stage, whole=True)
        return Replay(inputs, data, [*outputs, self._equations.log_priors[stage]])

    def _advance(self, now: int, carried: Symbols, segment: Array) -> tuple[Symbols, Any, Symbols]:
        tape, part, size = self._tape, self._part, self._space.chart(now).size
        padding = tape.lift(np.zeros(len(self._equations.coordinates) - size))
        before = carried[: part.live[part.stage(now - 1)] if now else 0]
        inputs = np.concatenate([x.numbers for x in (self._theta, tape.input((size,)), padding, before)])
        results = self._replay(part.stage(now))(tape, Symbols(tape, inputs), segment)
        return results[:-2], results[-1], results[-2]

    def determined(self, step: int) -> list[int]:
        return [*self.prior.rows, *self._shared.rows[self._part.stage(step)]]

    def latest(self, record: Record, points: Array, drawn: Array) -> tuple[Array, Array]:
        with self._lock:
            self._recorded(record)
            sweeps = Sweeps(self._tape, [self._likelihoods[record.last - 1]])
        (present,) = self.states(record, range(record.last - 1, record.last), points)
        return present, sweeps.values(points)[0]

    def states(self, record: Record, steps: range, points: Array) -> list[Array]:
        rng = np.random.default_rng([record.last, zlib.crc32(points.tobytes())])
        trail = self._carried(record, range(steps.start - 1, record.last), points)
        path = self._part.smooth(
            points, trail, record, steps.start, lambda _, size: rng.standard_normal((size, points.shape[1]))
        )
        states = [np.empty((self._space.stage(step).width, points.shape[1])) for step in steps]
        for step, state, rows in zip(steps, states, path, strict=False):
            state[self.prior.rows] = points[: len(self.prior.rows)]
            state[self._part.rows[self._part.stage(step)]] = rows
        return states
