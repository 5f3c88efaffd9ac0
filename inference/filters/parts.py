"""One part of an inner filter: beliefs, compiled and run for a batch of parameter values.

A part's state has shape (slots, filters, particles). An exact part has one particle in each filter. A sampled
one has many, and their weights as a last slot.
"""

import copy
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from ..graph.program import NO_KEYS, DataInputs, Lanes, Program, draws_anything
from ..graph.scalars import Scalar, support
from ..graph.staged import StagedProgram, program_for
from ..numerics.arrays import Array, Indices
from ..numerics.counter_rng import derive_keys
from ..numerics.threads import share
from .beliefs import Belief, Rows
from .compiled_filters import follow_parents, pick_particles, run_filters
from .record import Keys, Record

_WORTH_PRUNING = 0.6  # the share of the slots that is left; the whole state then costs one more pass
_NO_TRAIL, _NO_PARENTS = np.empty((0, 0, 0, 0)), np.empty((0, 0, 0), np.int32)


class ExactPart:
    """Beliefs that need no particles, side by side in one program whose lanes are the filters."""

    sampled = False
    _lanes: Lanes = "filters"

    def __init__(self, beliefs: Sequence[Belief]) -> None:
        self.beliefs, self.equations = beliefs, beliefs[0].equations
        self.stages = len(self.equations.steps)
        self.rows = [
            np.array([r for b in beliefs for r in b.unit.rows[k]], np.int64) for k in range(self.stages)
        ]
        self._steps = []
        for stage in range(self.stages):
            steps = [belief.step(stage) for belief in beliefs]
            self._steps.append(
                ([x for slots, _ in steps for x in slots], self.equations.tape.sum(w for _, w in steps))
            )
        # The slots that the next step reads come first. A run of steps computes the others only at its end.
        self._order, self.live = [], []
        for stage in range(self.stages):
            later, log_weight = self._steps[self.equations.layout(stage) + 1]
            read = support([*later, log_weight, *(x for belief in beliefs for x in belief.read_back(stage))])
            unread = np.array(
                [not slot.support & read for belief in beliefs for slot in belief.slots(stage)], bool
            )
            self._order.append(np.argsort(unread, kind="stable"))
            self.live.append(int((~unread).sum()))
        self.program, self.drawer, self.back = cache(self._program), cache(self._drawer), cache(self._back)

    @cached_property
    def lean(self) -> "ExactPart":
        """This part, with only the slots that a likelihood will ever read. It cannot draw states."""
        needed: list[list[int]] = [[] for _ in range(self.stages)]
        slots = [[slot for belief in self.beliefs for slot in belief.slots(k)] for k in range(self.stages)]
        while True:
            before = needed.copy()
            for stage in reversed(range(self.stages)):
                following = self.equations.layout(stage) + 1
                later, log_weight = self._steps[following]
                read = support([log_weight, *(later[place] for place in needed[following])])
                needed[stage] = [place for place, slot in enumerate(slots[stage]) if slot.support & read]
            if needed == before:
                break
        if sum(map(len, needed)) > _WORTH_PRUNING * sum(self.live):
            return self
        lean = copy.copy(self)
        lean._order = [np.array(places, np.int64) for places in needed]
        lean.live = [len(places) for places in needed]
        lean.program, lean.lean = cache(lean._program), lean
        return lean

    @property
    def draws(self) -> bool:
        """Whether a step draws anything, as it does in place of a missing value that is read back."""
        return draws_anything([x for slots, log_weight in self._steps for x in (*slots, log_weight)])

    def stage(self, step: int) -> int:
        return min(step, self.stages - 1)

    def size(self, stage: int) -> int:
        """Return how many slots there are after a stage."""
        return len(self._order[stage])

    def order(self, stage: int) -> Indices:
        """Return where each of the state's slots stands among those of the beliefs."""
        return self._order[stage]

    def by_belief(self, stage: int, slots: Any) -> list[Any]:
        """Split slots that are in the state's order into those of each belief, in its own."""
        return self._split(
            [slots[place] for place in np.argsort(self._order[stage])], lambda b: len(b.slots(stage))
        )

    def noise_size(self, step: int) -> int:
        return sum(belief.noise_size(self.stage(step)) for belief in self.beliefs) if step >= 0 else 0

    def slots(self, stage: int) -> list[Scalar]:
        slots = [slot for belief in self.beliefs for slot in belief.slots(stage)]
        return [slots[place] for place in self._order[stage]]

    def data(self, stage: int) -> DataInputs:
        return self.equations.steps[stage].data

    def _before(self, stage: int) -> list[Scalar]:
        return self.slots(stage - 1)[: self.live[stage - 1]] if stage else []

    def _program(self, stage: int, whole: bool) -> Program:
        slots, log_weight = self._steps[stage]
        outputs = [slots[place] for place in self._order[stage]][: None if whole else self.live[stage]]
        return Program(
            self.equations.theta, self._before(stage), self.data(stage), [*outputs, log_weight], self._lanes
        )

    def formulas(self, stage: int, whole: bool = False) -> tuple[list[Scalar], DataInputs, list[Scalar]]:
        """Return the parameters and slots that a step reads, its data, and its new slots and log weight."""
        slots, log_weight = self._steps[stage]
        outputs = [slots[place] for place in self._order[stage][: None if whole else self.live[stage]]]
        return [*self.equations.theta, *self._before(stage)], self.data(stage), [*outputs, log_weight]

    def _split(self, flat: Sequence[Scalar], size: Callable[[Belief], int]) -> list[Sequence[Scalar]]:
        ends = np.cumsum([size(belief) for belief in self.beliefs])
        return [flat[end - size(belief) : end] for belief, end in zip(self.beliefs, ends, strict=True)]

    def symbols(self, stage: int) -> tuple[list[Scalar], list[Sequence[Scalar]]]:
        """Return fresh inputs for the slots after a stage: in the state's order, and for each belief."""
        slots = self.equations.tape.vector(len(self._order[stage]))
        return slots, self.by_belief(stage, slots)

    def noise_symbols(self, stage: int) -> tuple[list[Scalar], list[Sequence[Scalar]]]:
        noise = self.equations.tape.vector(self.noise_size(stage))
        return noise, self._split(noise, lambda belief: belief.noise_size(stage) if stage >= 0 else 0)

    def _in_order(self, stage: int, rows: Rows) -> list[Scalar]:
        return [rows.get(row, self.equations.tape.zero) for row in (self.rows[stage] if stage >= 0 else ())]

    def _drawer(self, stage: int) -> Program | StagedProgram:
        """(slots, noise) -> rows"""
        (slots, own_slots), (noise, own_noise), rows = (
            self.symbols(stage),
            self.noise_symbols(stage),
            dict[int, Scalar](),
        )
        for belief, *given in zip(self.beliefs, own_slots, own_noise, strict=True):
            rows |= belief.draw(stage, *given)
        return program_for([], [*slots, *noise], DataInputs(), self._in_order(stage, rows))

    def back_formulas(self, stage: int) -> tuple[dict[str, list[Scalar]], list[Scalar], list[Scalar]]:
        """Return a backward step's inputs by name, this stage's rows, and those of the stage before."""
        (slots, own_slots), rows = self.symbols(stage), self.equations.tape.vector(len(self.rows[stage]))
        (noise, own_noise), (earlier_noise, own_earlier) = (
            self.noise_symbols(stage),
            self.noise_symbols(stage - 1),
        )
        later, earlier = dict(zip(self.rows[stage].tolist(), rows, strict=True)), dict[int, Scalar]()
        for belief, own, *noises in zip(self.beliefs, own_slots, own_noise, own_earlier, strict=True):
            later, more = belief.draw_back(stage, own, later, *noises)
            earlier |= more
        inputs = {
            "before": self._before(stage),
            "slots": slots,
            "rows": rows,
            "noise": noise,
            "earlier": earlier_noise,
        }
        return inputs, self._in_order(stage, later), self._in_order(stage - 1, earlier)

    def _back(self, stage: int) -> Program | StagedProgram:
        inputs, later, earlier = self.back_formulas(stage)
        flat = [x for part in inputs.values() for x in part]
        return program_for(self.equations.theta, flat, self.data(stage), [*later, *earlier])

    def initial(self, filters: int, particles: int) -> Array:
        """Return the state before any data."""
        return np.empty((0, filters, 1))

    def runs(
        self, first: int, last: int, keys: Keys, whole: bool = False
    ) -> Iterator[tuple[Program, int, int, Indices]]:
        """Cut a range of steps into runs of one program and one key, of which the last step's is whole."""
        while first < last:
            stage = self.stage(first)
            is_last = first == last - 1
            partial_state = not whole and self.live[stage] < len(self._order[stage])
            stop = first + 1 if stage < self.stages - 1 or is_last else last - partial_state
            program = self.program(stage, is_last or not partial_state)
            if program.draws or self.sampled:
                yield from ((program, *span) for span in keys.spans(first, stop))
            else:
                yield program, first, stop, NO_KEYS
            first = stop

    def advance(
        self, theta: Array, state: Array, record: Record, first: int, last: int, keys: Keys, threads: int
    ) -> tuple[Array, Array]:
        """Return the state after the steps from ``first`` up to ``last``, and their log likelihood."""
        slots, total = state[:, :, 0], 0.0
        for program, start, stop, own in self.runs(first, last, keys):
            moved = program(theta, slots, record.values, record.starts(start, stop), own, start, threads)
            slots, total = moved[:-1], moved[-1] if start == first else total + moved[-1]
        return slots[:, :, None], total  # type: ignore[return-value]

    def pick(self, state: Array, owners: Indices, uniforms: Array) -> Array:
        """Return the slots of one particle from each of the filters ``owners``, in increasing order."""
        return state[:, :, 0].take(owners, axis=1)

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
        """Run the steps, and return the slots of a particle's ancestors, from the state before them on."""
        if not any(map(len, self._order)):
            return [np.empty((0, len(owners)))] * (last - first + 1)
        states = [state]
        for step in range(first, last):
            states.append(ExactPart.advance(self, theta, states[-1], record, step, step + 1, keys, 1)[0])
        return [self.pick(state, owners, uniforms) for state in states]

    def draw(self, step: int, slots: Array, noise: Array) -> Array:
        """Return the part's rows, for slots and noise of shape (steps, ..., draws) that share a stage."""
        if not len(self.rows[self.stage(step)]):
            return slots[:, :0]
        nothing = np.zeros(len(slots), np.int64)
        return self.drawer(self.stage(step)).each_step(
            np.concatenate([slots, noise], axis=1), np.empty(0), nothing, nothing
        )

    def smooth(
        self, theta: Array, trail: list[Array], record: Record, first: int, noise: Callable[[int, int], Array]
    ) -> list[Array]:
        """Draw the rows backwards along a :meth:`trail`. ``noise(step, size)`` gives standard normals."""
        if all(
            type(belief).draw_back is Belief.draw_back for belief in self.beliefs
        ):  # the slots are the rows
            places = [np.argsort(order) for order in self._order]
            return [slots[places[self.stage(step)]] for step, slots in enumerate(trail[1:], start=first)]
        last = first + len(trail) - 2
        later_noise = noise(last, self.noise_size(last))
        rows, path = self.draw(last, trail[-1][None], later_noise[None])[0], []
        for step in range(last, first - 1, -1):
            stage, earlier_noise = self.stage(step), noise(step - 1, self.noise_size(step - 1))
            # The stage that repeats reads the slots that the one before it left, in the same order.
            before = trail[step - first][: self.live[stage - 1] if stage else 0]
            inputs = np.concatenate([before, trail[step - first + 1], rows, later_noise, earlier_noise])
            both = self.back(stage)(
                self.theta_at(theta, step), inputs, record.values, record.starts(step, step + 1)
            )
            path.append(both[: len(rows)])
            rows, later_noise = both[len(rows) :], earlier_noise
        return path[::-1]

    def theta_at(self, theta: Array, step: int) -> Array:
        """Return what a backward step takes for its parameters."""
        return theta


class SampledPart(ExactPart):
    """One unit's particle filter, whose particles are the program's lanes."""

    sampled = True
    _lanes = "filter"

    def __init__(self, belief: Belief, number: int) -> None:
        super().__init__([belief])
        self.number = number

    def initial(self, filters: int, particles: int) -> Array:
        return np.full((1, filters, particles), 1 / particles)

    def advance(
        self, theta: Array, state: Array, record: Record, first: int, last: int, keys: Keys, threads: int
    ) -> tuple[Array, Array]:
        total = np.zeros(state.shape[1])
        for program, start, stop, own in self.runs(first, last, keys):
            state = self._run(
                program, theta, state, total, record, start, stop, own, _NO_TRAIL, _NO_PARENTS, threads
            )
        return state, total

    def _run(
        self,
        program: Program,
        theta: Array,
        state: Array,
        total: Array,
        record: Record,
        first: int,
        last: int,
        keys: Indices,
        trail: Array,
        parents: Array,
        threads: int,
    ) -> Array:
        after, starts = np.empty((program.outputs, *state.shape[1:])), record.starts(first, last)
        keys = derive_keys(keys, self.number)  # each unit has its own
        code = program.code(after[0].size * len(starts))
        given = code, theta, state, after, total, record.values, starts, keys, first, trail, parents
        operations = (program.cost + 20) * after[0].size * len(starts)
        share(partial(run_filters, *given), state.shape[1], threads, operations)
        return after

    def pick(self, state: Array, owners: Indices, uniforms: Array) -> Array:
        return state[:-1, owners, pick_particles(state[-1], owners, uniforms)]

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
        start_state, (filters, particles), runs = state, state.shape[1:], []
        for program, start, stop, own in self.runs(first, last, keys, whole=True):
            trail = np.empty((filters, stop - start, program.outputs - 1, particles))
            parents = np.zeros((filters, stop - start, particles), np.int32)
            state = self._run(
                program, theta, state, np.zeros(filters), record, start, stop, own, trail, parents, 1
            )
            runs.append((trail, parents))
        return trace_back(runs, start_state, owners, pick_particles(state[-1], owners, uniforms))


def trace_back(
    runs: Sequence[tuple[Array, Array]], start: Array, owners: Indices, chosen: Indices
) -> list[Array]:
    """Return the slots of the ``chosen`` particles' ancestors, from ``start`` through ``runs`` of steps."""
    slots = []
    for trail, parents in reversed(runs):
        found, chosen = follow_parents(trail, parents, owners, chosen)
        slots += list(found[::-1])
    return [start[:-1, owners, chosen], *slots[::-1]]
