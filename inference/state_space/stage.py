"""The functions of one time step.

A model has a few stages: the first step, perhaps some more while its lags fill, and then one that repeats.
A *state* is an array of shape (width, particles), in which static parameters come first. A step's data are
one vector, a *segment*. Each function is compiled if it can be, and interpreted if not.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np
import pytensor
from pytensor.gradient import NullTypeGradError

from ..graph.interpreter import BatchedFunction
from ..graph.program import NO_KEYS, ONE_STEP, DataInputs, Program
from ..graph.scalars import Scalar, Tape, support
from ..graph.tracing import trace
from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import normal_noise
from ..numerics.threads import one_blas_thread
from .chart import Chart
from .feeds import StepData

_ONE_KEY = np.zeros(1, np.int64)  # the step's number then serves as the key, and costs no array

_CACHE_SIZED = 2**16
"""Data values times particles in one interpreted pass, so that its temporaries stay in the cache."""


@dataclass(frozen=True)
class Read:
    """One of the arguments that a stage's functions take."""

    name: str
    lag: int
    shape: tuple[int, ...]  # of one row, if it has rows
    index: str | None  # the time index of its rows


@dataclass(frozen=True, eq=False)
class Stage:
    """One step of a state-space model. Every function takes the ``reads`` after the arguments listed."""

    width: int
    noise_size: int
    reads: tuple[Read, ...]
    advance: BatchedFunction  # (last state, noise) -> state; at step 0 this draws the parameters too
    transition: BatchedFunction  # the same with quicker draws; at step 0 the last state is the parameters
    transition_noise: int
    terms: dict[str | None, BatchedFunction]  # (state) -> log likelihood, by the time index of its rows
    reports: dict[str, BatchedFunction]  # (state) -> a named variable
    predictions: dict[str, BatchedFunction]  # (state) -> a draw of an observed variable
    transition_density: BatchedFunction | None  # (last state, state) -> log density of the core rows
    path_density: BatchedFunction | None  # (last state, state) -> that of the free variables' new entries
    static_size: int  # how many leading rows are continuous static parameters
    core_rows: Indices  # random rows that this step's likelihood or a later step depends on
    signal_rows: Indices  # continuous rows that this step's likelihood reads
    guided_noise: Indices
    paths: BatchedFunction  # (state) -> the free variables' new entries
    path_keys: tuple[tuple[str, int, int], ...]  # for each, its name, time axis and position less the step's
    chart: Chart | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    # Data

    @cached_property
    def indexes(self) -> list[str]:
        """The time indexes of the stage's sets of rows."""
        return sorted({read.index for read in self.reads if read.index})

    @cached_property
    def _is_plain(self) -> bool:
        return not any(read.shape or read.index for read in self.reads)

    def segment(self, recent: Sequence[StepData]) -> Array:
        """Pick this stage's data from that of the latest steps, the present one last; see ``DataInputs``."""
        arguments = [recent[-1 - read.lag][read.name] for read in self.reads]
        if self._is_plain:
            return np.array(arguments, dtype=float)
        given = list(zip(self.reads, arguments, strict=True))
        fixed, header, tables = (
            [np.ravel(x) for read, x in given if not read.index],
            list[int](),
            list[Array](),
        )
        for place, index in enumerate(self.indexes):
            columns = [x.reshape(len(x), math.prod(read.shape)) for read, x in given if read.index == index]
            header += [2 * (len(self.indexes) - place) + sum(map(len, tables)), len(columns[0])]
            tables.append(np.hstack(columns).ravel())
        return np.concatenate([*fixed, header, *tables], dtype=float)

    def arguments(self, segment: Array) -> list[Any]:
        """Take a segment apart for the interpreter."""
        sizes = {index: self._size(index) for index in (None, *self.indexes)}
        tables: dict[str | None, Array] = {None: segment[None, : sizes[None]]}
        for place, index in enumerate(self.indexes):
            at = sizes[None] + 2 * place
            start, count = at + int(segment[at]), int(segment[at + 1])
            tables[index] = segment[start : start + count * sizes[index]].reshape(count, sizes[index])
        return self._split(tables)

    def is_segment(self, values: Array) -> bool:
        """Whether a vector from elsewhere is as long as it says."""
        end = (at := self._size(None)) + 2 * len(self.indexes)
        for place, index in enumerate(self.indexes):
            start, count = values[at + 2 * place :][:2] if len(values) >= end else (-1, 0)
            if start + at + 2 * place != end or not (count >= 0 and float(count).is_integer()):
                return False
            end += int(count) * self._size(index)
        return len(values) == end

    def _size(self, index: str | None) -> int:
        return sum(math.prod(read.shape) for read in self.reads if read.index == index)

    def _split(self, tables: dict[Any, Array]) -> list[Any]:
        arguments, used = [], dict.fromkeys(tables, 0)
        for read in self.reads:
            table, start = tables[read.index], used[read.index]
            used[read.index] += math.prod(read.shape)
            shape = (len(table), *read.shape) if read.index else read.shape
            arguments.append(table[:, start : used[read.index]].reshape(shape))
        return arguments

    # Formulas

    def data_inputs(self, tape: Tape) -> tuple[DataInputs, list[Any]]:
        """Return symbols for a step with one row in each set, as a program reads them and as arguments."""
        symbols = {index: tape.vector(self._size(index)) for index in (None, *self.indexes)}
        tables = {index: np.array([row], dtype=object) for index, row in symbols.items()}
        return DataInputs(symbols[None], [symbols[index] for index in self.indexes]), self._split(tables)

    def trace_transition(self, tape: Tape, before: Sequence[Scalar], arguments: list[Any]) -> list[Scalar]:
        noise = [tape.draw("Normal") for _ in range(self.transition_noise)]
        return list(trace(tape, self.transition, before, noise, *arguments)[0])

    def trace_terms(
        self, tape: Tape, state: Sequence[Scalar], data: DataInputs, arguments: list[Any]
    ) -> list[Scalar]:
        """Return the log likelihood of what has no rows, and then that of one row of each set."""
        terms = [
            trace(tape, self.terms[index], state, *arguments)[0].item() if index in self.terms else tape.zero
            for index in (None, *self.indexes)
        ]
        for term, own in zip(terms, [None, *data.rows], strict=True):
            if term.support & support(x for row in data.rows if row is not own for x in row):
                raise NotImplementedError("its likelihood is not a sum over rows")
        return terms

    def _compile(self, width: int, formulas: Callable[..., Sequence[Scalar]]) -> Program | None:
        tape = Tape()
        inputs, (data, arguments) = tape.vector(width), self.data_inputs(tape)
        try:
            outputs = formulas(tape, inputs, data, arguments)
        except NotImplementedError:
            return None
        rowwise = support(outputs) & support(x for row in data.rows for x in row)
        return None if rowwise else Program([], inputs, data, outputs)

    def _trace_likelihood(self, tape: Tape, state: list[Scalar], data: DataInputs, arguments: Any) -> Scalar:
        return guarded(summed_over_rows(self.trace_terms(tape, state, data, arguments), data), state)

    @cached_property
    def bootstrap_program(self) -> Program | None:
        """(last state) -> the state, and then its log likelihood."""

        def formulas(tape: Tape, before: list[Scalar], data: DataInputs, arguments: Any) -> list[Scalar]:
            state = self.trace_transition(tape, before, arguments)
            return [*state, self._trace_likelihood(tape, state, data, arguments)]

        return self._compile(self.transition.particle_inputs[0].type.shape[0], formulas)

    @cached_property
    def _likelihood_program(self) -> Program | None:
        def formulas(tape: Tape, state: list[Scalar], data: DataInputs, arguments: Any) -> list[Scalar]:
            log_weight = self._trace_likelihood(tape, state, data, arguments)
            for value in state:  # which was drawn elsewhere, perhaps with an invalid parameter
                log_weight = tape.apply("UnlessNaN", value, log_weight)
            return [log_weight]

        return self._compile(self.width, formulas)

    @cached_property
    def _programs(self) -> dict[BatchedFunction, Program | None]:
        return {}

    def _program(self, function: BatchedFunction, widths: Sequence[int]) -> Program | None:
        def formulas(tape: Tape, inputs: list[Scalar], _: DataInputs, arguments: Any) -> list[Scalar]:
            parts = np.split(np.array(inputs, dtype=object), np.cumsum(widths)[:-1])
            return list(trace(tape, function, *parts, *arguments)[0].flat)

        if self.indexes and function in self.predictions.values():  # which may have an entry for each row
            return None
        if function not in self._programs:
            self._programs[function] = self._compile(sum(widths), formulas)
        return self._programs[function]

    # Numbers

    def evaluate(self, function: BatchedFunction, segment: Array, *inputs: Array, key: int = 0) -> Array:
        """Return the entries of one of the stage's functions, of shape (entries, particles)."""
        program = self._program(function, [len(part) for part in inputs])
        if program is None:
            with one_blas_thread():
                (result,) = function(*inputs, *self.arguments(segment), seed=key)
            return result.reshape(-1, result.shape[-1]).astype(float)
        joined = np.ascontiguousarray(np.concatenate(inputs) if len(inputs) > 1 else inputs[0], dtype=float)
        return program(joined, joined, segment, ONE_STEP, np.array([key]))

    def evaluate_steps(
        self, function: BatchedFunction, segments: Sequence[Array], keys: Indices, *inputs: Array
    ) -> Sequence[Array]:
        """Do :meth:`evaluate` for several steps, which are the first axis of each of the ``inputs``."""
        program = self._program(function, [part.shape[1] for part in inputs])
        if program is None:
            steps = zip(segments, keys, *inputs, strict=True)
            return [self.evaluate(function, segment, *given, key=int(key)) for segment, key, *given in steps]
        joined = np.ascontiguousarray(np.concatenate(inputs, axis=1) if len(inputs) > 1 else inputs[0])
        starts = np.cumsum([0, *map(len, segments[:-1])])
        return program.each_step(joined, np.concatenate(segments), starts, keys)  # type: ignore[return-value]

    def bootstrap(self, before: Array, segment: Array, key: int, threads: int = 1) -> tuple[Array, Array]:
        """Draw the next state from the prior, and return it with its log likelihood."""
        if program := self.bootstrap_program:
            moved = program(before, before, segment, ONE_STEP, _ONE_KEY, key, threads)
            return moved[:-1], moved[-1]
        noise = normal_noise(key, self.transition_noise, before.shape[1])
        state = self.evaluate(self.transition, segment, before, noise, key=key)
        return state, self.log_likelihood(state, segment)

    def log_likelihood(self, state: Array, segment: Array) -> Array:
        """Return each particle's log likelihood, of shape (particles,)."""
        if program := self._likelihood_program:
            state = np.ascontiguousarray(state)
            return program(state, state, segment, ONE_STEP, NO_KEYS)[0]
        return self.interpreted_likelihood(state, segment)

    def interpreted_likelihood(self, state: Array, segment: Array) -> Array:
        arguments, chunk = self.arguments(segment), max(_CACHE_SIZED // max(segment.size, 4), 128)
        total = np.where(np.isnan(state).any(axis=0), -np.inf, 0.0)
        with one_blas_thread(), np.errstate(invalid="ignore"):
            for start in range(0, state.shape[1], chunk):
                for term in self.terms.values():
                    total[start : start + chunk] += term(state[:, start : start + chunk], *arguments)[0]
        return total

    @cached_property
    def gradient(self) -> BatchedFunction | None:
        """(state) -> the gradient of the log likelihood; None if there is none, or no noise to guide."""
        if not (len(self.signal_rows) and len(self.guided_noise)):
            return None
        function = next(iter(self.terms.values()))
        total = sum(term.stable_outputs[0] for term in self.terms.values())
        try:
            slope = pytensor.grad(total, function.particle_inputs, disconnected_inputs="ignore")
        except (NullTypeGradError, NotImplementedError):
            return None
        return BatchedFunction(function.particle_inputs, function.data_inputs, slope)


def summed_over_rows(terms: Sequence[Scalar], data: DataInputs) -> Scalar:
    """Add up what :meth:`Stage.trace_terms` returns."""
    total = terms[0]
    for term, row in zip(terms[1:], data.rows, strict=True):
        if term is not term.tape.zero:
            (total,) = term.tape.fold(row, [total], lambda carried, term=term: [carried[0] + term])  # type: ignore[misc]
    return total


def guarded(log_weight: Scalar, state: Sequence[Scalar]) -> Scalar:
    """A move with an invalid parameter is fatal, even where nothing is observed."""
    for value in state:
        if value.operands:
            log_weight = value.tape.apply("UnlessNaN", value, log_weight)
    return log_weight
