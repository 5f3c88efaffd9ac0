"""The posterior given a record of steps, as a density with a gradient. It is recorded one step at a time."""

import math
import threading
from abc import ABC, abstractmethod
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from ..graph.interpreter import BatchedFunction
from ..graph.recorder import Recorder
from ..graph.recording import Recording, Symbols
from ..graph.replay import Replay
from ..graph.sweeps import Sweeps
from ..hmc.kernel import LogDensity
from ..numerics.arrays import Array
from ..state_space.parameters import Prior
from ..state_space.space import StateSpace
from .parts import ExactPart
from .record import Record


@dataclass(frozen=True)
class RecordedDensity:
    """A posterior as the sum of two terms, of which tempering raises the second to a power."""

    sweeps: Sweeps
    threads: int

    @property
    def cost(self) -> float:
        return self.sweeps.cost

    def at(self, power: float) -> LogDensity:
        return partial(self, power=power)

    def __call__(self, points: Array, power: float = 1.0) -> tuple[Array, Array]:
        (kept, raised), gradient = self.sweeps.gradient(points, np.array([1.0, power]), self.threads)
        return kept + power * raised if power else kept, gradient


class _Step(NamedTuple):
    segment: Array
    carried: Symbols
    inputs: int  # this and the rest count all the steps so far
    log_prior: Symbols
    log_likelihood: Symbols


class GrowingDensity(ABC):
    """Keeps what it has recorded, so that a record which goes on from the last costs only its new steps.

    Its methods raise ``NotImplementedError`` for what cannot be recorded.
    """

    def __init__(self, prior: Prior) -> None:
        self.prior, self._lock = prior, threading.Lock()
        self._steps: list[_Step] = []
        self._recorder = cache(lambda function: Recorder(self._tape, function.stable_outputs))

    @cached_property
    def _tape(self) -> Recording:
        return Recording()

    def posterior(self, record: Record, threads: int, tempered_from: int = 0) -> RecordedDensity:
        """Return the posterior, whose second term is the likelihood of the steps from ``tempered_from``."""
        with self._lock:
            steps = self._recorded(record)
            last, kept = steps[-1], steps[tempered_from].log_likelihood
            terms = [last.log_prior + kept, self._tape.lift(0.0)]
            for step in self._likelihoods[tempered_from : record.last]:
                terms[1] = terms[1] + step
            return RecordedDensity(Sweeps(self._tape, terms), threads)

    def _recorded(self, record: Record) -> list[_Step]:
        """Return the start, and what follows each step."""
        if not self._steps:
            self._steps, self._likelihoods = [self._start()], list[Symbols]()
        for now in range(record.last):
            segment, before = record.segment(now), self._steps[now]
            if now + 1 < len(self._steps) and self._steps[now + 1].segment.tobytes() == segment.tobytes():
                continue
            del self._steps[now + 1 :], self._likelihoods[now:]
            self._tape.inputs = before.inputs
            carried, log_prior, log_likelihood = self._advance(now, before.carried, segment)
            totals = before.log_prior + log_prior, before.log_likelihood + log_likelihood
            self._likelihoods.append(log_likelihood)
            self._steps.append(_Step(segment.copy(), carried, self._tape.inputs, *totals))
        return self._steps[: record.last + 1]

    def _start(self) -> _Step:
        tape, prior = self._tape, self.prior
        tape.inputs, statics = 0, tape.lift(np.zeros(prior.width))
        self._theta = tape.input((len(prior.rows),))
        statics.numbers[prior.rows] = self._theta.numbers
        log_prior = tape.lift(0.0)
        for parameter in prior.parameters:
            if parameter.log_prior is None or parameter.discrete:
                raise NotImplementedError(f"the prior of {parameter.name!r} has no gradient")
            log_prior = log_prior + self._call(parameter.log_prior, statics)[0]
        return _Step(np.empty(0), statics, tape.inputs, log_prior, tape.lift(0.0))

    def _call(self, function: BatchedFunction, *arguments: Any) -> list[Symbols]:
        given = dict(zip([*function.particle_inputs, *function.data_inputs], arguments, strict=True))
        return [self._tape.lift(x) for x in self._recorder(function)(given)]

    @abstractmethod
    def _advance(self, now: int, carried: Symbols, segment: Array) -> tuple[Symbols, Any, Symbols]:
        """Return what a step carries on, the log prior of its new inputs, and its log likelihood."""


class MarginalDensity(GrowingDensity):
    """Over the static parameters, with the state summed out by exact filters."""

    def __init__(self, prior: Prior, part: ExactPart) -> None:
        super().__init__(prior)
        self._part, self._replay = part, cache(lambda stage: Replay(*part.formulas(stage)))

    def _advance(self, now: int, carried: Symbols, segment: Array) -> tuple[Symbols, Any, Symbols]:
        inputs = np.concatenate([self._theta.numbers, carried.numbers if now else []]).astype(np.int64)
        results = self._replay(self._part.stage(now))(self._tape, Symbols(self._tape, inputs), segment)
        return results[:-1], 0.0, results[-1]


class PathDensity(GrowingDensity):
    """Over the static parameters and then each step's coordinates, in the model's own form."""

    chains = 0
    """How many finite chains are summed out."""

    def __init__(self, space: StateSpace, prior: Prior | None = None) -> None:
        super().__init__(prior or space.prior)
        self._space = space

    def _advance(self, now: int, carried: Symbols, segment: Array) -> tuple[Symbols, Any, Symbols]:
        stage, chart = self._space.stage(now), self._space.chart(now)
        arguments = stage.arguments(segment)
        state, log_prior = self._call(chart.enter, carried, self._tape.input((chart.size,)), *arguments)
        terms = [self._call(term, state, *arguments)[0] for term in stage.terms.values()]
        return state, log_prior, sum(terms[1:], terms[0])

    def determined(self, step: int) -> list[int]:
        """Return the rows of a step's state that a point fixes. Any others are drawn given it."""
        return list(range(self._space.stage(step).width))

    def latest(self, record: Record, points: Array, drawn: Array) -> tuple[Array, Array]:
        """Return the last step's states and log likelihoods, where the prior drew the states ``drawn``."""
        now = record.last - 1
        return drawn, self._space.stage(now).interpreted_likelihood(drawn, record.segment(now))

    def states(self, record: Record, steps: range, points: Array) -> list[Array]:
        """Return the model's state at each of those steps, of shape (width, particles)."""
        return self._carried(record, steps, points)

    def _carried(self, record: Record, steps: range, points: Array) -> list[Array]:
        with self._lock:
            carried = [step.carried for step in self._recorded(record)[steps.start + 1 : steps.stop + 1]]
            sweeps = Sweeps(self._tape, carried)
        return np.split(
            sweeps.values(points), np.cumsum([math.prod(x.shape) for x in carried[:-1]], dtype=int)
        )
