"""Cut the unrolled graph between steps. What crosses a cut, laid end to end, is a particle's state."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.compile.ops import ViewOp
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.elemwise import DimShuffle
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.shape import SpecifyShape
from pytensor.tensor.subtensor import Subtensor

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete, Variable, substitute
from ..graph.interpreter import BatchedFunction
from .noise import Noise
from .observations import log_densities
from .stage import Stage
from .steps import UnrolledModel


class Layout:
    """Where each of some tensors lies in a flat vector."""

    def __init__(self, variables: Iterable[Variable]) -> None:
        self._concrete = Concrete()
        self.rows: dict[Variable, range] = {}
        self.width = 0
        for variable in variables:
            start, self.width = self.width, self.width + math.prod(self._concrete.shape(variable))
            self.rows[variable] = range(start, self.width)
        self.vector = pt.tensor("state", dtype="float64", shape=(self.width,))

    def unpack(self) -> dict[Variable, Variable]:
        return {
            variable: self.vector[rows.start : rows.stop]
            .reshape(self._concrete.shape(variable))
            .astype(variable.dtype)
            for variable, rows in self.rows.items()
        }

    def rows_of(self, variables: Iterable[Variable]) -> Any:
        return np.array(sorted(row for variable in variables for row in self.rows[variable]), dtype=np.int64)


def _pack(parts: Sequence[Variable]) -> Variable:
    return pt.concatenate([part.astype("float64").reshape((-1,)) for part in parts]) if parts else pt.zeros(0)


@dataclass(frozen=True)
class _Static:
    """A static parameter. The state holds it on the scale that NUTS uses, where any small move is valid."""

    stand_in: Variable
    prior: Variable
    transform: Any
    unconstrained: Variable

    def constrain(self, value: Variable) -> Variable:
        return value if self.transform is None else self.transform.backward(value, *self.prior.owner.inputs)


class StageBuilder:
    """Makes the stages of one unrolled model."""

    def __init__(self, unrolled: UnrolledModel) -> None:
        self.unrolled, self.unroller = unrolled, unrolled.unroller
        self.statics = [self._static(v) for v in unrolled.free if v in self.unroller.statics]
        # Continuous parameters come first in the state, because only they are rejuvenated.
        self._fixed = sorted((s.unconstrained for s in self.statics), key=lambda v: v.dtype != "float64")
        self._layouts, self._concrete = [Layout([])], Concrete()

    def _static(self, variable: Variable) -> _Static:
        stand_in, prior = self.unroller.statics[variable]
        transform = self.unrolled.model.rvs_to_transforms.get(variable)
        moved = stand_in.copy() if transform is None else transform.forward(stand_in, *prior.owner.inputs)
        return _Static(stand_in, prior, transform, moved)

    def build(self) -> list[tuple[Stage, BatchedFunction, list[str]]]:
        """Return each distinct stage, with a function that audits it and the names of its densities."""
        cuts = [_Cut(self, number) for number in range(len(self.unrolled.steps) - self.unrolled.memory)]
        if not cuts[-1].same_as(cuts[-2]):
            name = next(iter(cuts[-1].step.paths), (self.unrolled.terms[-1].name,))[0]
            raise UnfilterableModelError(f"Cannot filter {name!r}: what it must remember grows with time.")
        while len(cuts) > 2 and cuts[-1].same_as(cuts[-2]):
            cuts.pop()
        return [(cut.stage(), *cut.audit()) for cut in cuts]

    def layout_before(self, number: int) -> Layout:
        while len(self._layouts) <= number:
            self._layouts.append(Layout([*self._fixed, *self._slots(len(self._layouts) - 1)]))
        return self._layouts[number]

    def carried(self, number: int) -> set[Variable]:
        later = [root for step in self.unrolled.steps[number + 1 :] for root in self.unrolled.roots(step)]
        return set(map(self._base, self.unrolled.frontier(later, number + 1)))

    def _base(self, variable: Variable) -> Variable:
        """Look through transposes and the like, so that the state holds each value once."""
        while variable.owner and isinstance(
            variable.owner.op, DimShuffle | Subtensor | SpecifyShape | ViewOp
        ):
            inner = variable.owner.inputs[0]
            sizes = {math.prod(self._concrete.shape(view)) for view in (variable, inner)}
            if len(sizes) > 1 or not self._concrete.is_random(inner):
                break
            variable = inner
        return variable

    def _slots(self, number: int) -> list[Variable]:
        step = self.unrolled.steps[number]
        kept = self.carried(number) | set(map(self._base, step.paths.values()))
        # The likelihood and reports are functions of the state alone, so it keeps any past that they read.
        blockers = kept | {v for v, born in self.unroller.born.items() if born < number} | set(step.sites)
        kept |= {self._base(v) for v in ancestors(self.unrolled.roots(step), blockers) if v in blockers}
        order = {self._base(variable): place for place, variable in enumerate(self.unroller.born)}
        return sorted(kept, key=lambda variable: order.get(variable, -1))

    def reader(self, layout: Layout) -> dict[Variable, Variable]:
        """Return the state's contents, static parameters included, in terms of its flat vector."""
        contents = layout.unpack()
        for static in self.statics:  # in the model's order, since one's bounds may be another's value
            value = static.constrain(contents.pop(static.unconstrained))
            value = pt.specify_shape(value, static.stand_in.type.shape)
            contents[static.stand_in] = substitute([value], contents)[0]
        return contents


class _Cut:
    """The graphs of one step, between the state before it and the state after."""

    def __init__(self, builder: StageBuilder, number: int) -> None:
        self.builder, self.number, self.step = builder, number, builder.unrolled.steps[number]
        self.before, self.after = builder.layout_before(number), builder.layout_before(number + 1)
        self.noise, self.unguided = Noise(), list[int]()
        self.present = builder.reader(self.after)
        likelihood = pt.as_tensor(sum(self.step.terms.values()), dtype="float64")
        self.signals = {v for v in ancestors([likelihood], self.present) if v in self.present}
        (self.likelihood,) = substitute([likelihood], self.present)
        if self.after.width:  # a move with an invalid parameter is fatal even where nothing is observed
            self.likelihood = pt.switch(pt.isnan(self.after.vector).any(), -np.inf, self.likelihood)
        if number == 0:
            self.past = self._draw_statics()
            # A draw that its transform rules out, such as an unordered one, is outside the prior.
            fixed = self.after.vector[: sum(len(self.after.rows[s.unconstrained]) for s in builder.statics)]
            self.likelihood = pt.switch((abs(fixed) < np.inf).all(), self.likelihood, -np.inf)
        else:
            self.past = builder.reader(self.before) | self.before.unpack()
        self.state = _pack(self._forward(list(self.after.rows)))
        self.noise_size = self.noise.size
        reported = builder.unrolled.constants | {
            name: window[(slice(None),) * builder.unrolled.time_axes[name] + (0,)]
            for name, window in self.step.reported.items()
        }
        self.reported = dict(zip(reported, substitute(list(reported.values()), self.present), strict=True))
        predicted = substitute(list(self.step.predicted.values()), self.present)
        self.predicted = dict(zip(self.step.predicted, predicted, strict=True))
        keys = {read: key for key, read in builder.unroller.reads.items()}
        used = [v for v in ancestors([*self._graphs(), *predicted]) if v in keys]
        self.inputs = sorted(used, key=keys.__getitem__)
        self.reads = tuple((keys[read][0], number - keys[read][1]) for read in self.inputs)

    def _draw_statics(self) -> dict[Variable, Variable]:
        drawn: dict[Variable, Variable] = {}
        for static in self.builder.statics:
            start = self.noise.size
            (drawn[static.stand_in],) = self.noise.substitute(substitute([static.prior], drawn))
            if static.transform is not None and static.stand_in not in self.signals:
                # A scale acts on the data through a product, which a linear guide would only get wrong.
                self.unguided += range(start, self.noise.size)
        return drawn

    def _forward(self, outputs: list[Variable]) -> list[Variable]:
        """Return ``outputs`` as functions of the last state and the noise."""
        return substitute(self.noise.substitute(outputs, known=self.past), self.past)

    def _graphs(self) -> list[Variable]:
        return [self.state, self.likelihood, *self.reported.values()]

    def same_as(self, other: "_Cut") -> bool:
        def inputs(cut: _Cut) -> list[Variable]:
            generators = [
                v for v in ancestors(cut._graphs()) if isinstance(v.type, RandomType) and not v.owner
            ]
            return [cut.before.vector, cut.noise.vector, cut.after.vector, *cut.inputs, *generators]

        mine, theirs = inputs(self), inputs(other)
        outline = [(cut.reads, list(cut.reported), list(cut.step.paths)) for cut in (self, other)]
        if outline[0] != outline[1] or [v.type for v in mine] != [v.type for v in theirs]:
            return False
        return equal_computations(
            self._graphs(), substitute(other._graphs(), dict(zip(theirs, mine, strict=True)))
        )

    def _function(self, particle_inputs: list[Variable], outputs: Iterable[Variable]) -> BatchedFunction:
        return BatchedFunction(particle_inputs, self.inputs, list(outputs))

    def stage(self) -> Stage:
        after, statics, shapes = self.after, self.builder.statics, Concrete()
        core = [v for v in after.rows if v in self.signals | self.builder.carried(self.number)]
        core = [v for v in core if shapes.is_random(v)]
        seen = [s.unconstrained for s in statics if s.stand_in in self.signals] + list(
            self.signals & set(after.rows)
        )
        return Stage(
            width=after.width,
            noise_size=self.noise_size,
            reads=self.reads,
            advance=self._function([self.before.vector, self.noise.vector], [self.state]),
            raw_likelihood=self._function([after.vector], [self.likelihood]),
            reports={name: self._function([after.vector], [graph]) for name, graph in self.reported.items()},
            predictions={
                name: self._function([after.vector], [graph]) for name, graph in self.predicted.items()
            },
            transition_density=self._transition_density(core),
            static_size=sum(
                len(after.rows[s.unconstrained]) for s in statics if s.stand_in.dtype == "float64"
            ),
            core_rows=after.rows_of(core),
            signal_rows=after.rows_of(v for v in seen if v.dtype == "float64"),
            guided_noise=np.setdiff1d(np.arange(self.noise_size), self.unguided),
            paths=self._function([after.vector], substitute(list(self.step.paths.values()), self.present)),
            path_keys=tuple(self.step.paths),
        )

    def _transition_density(self, core: list[Variable]) -> BatchedFunction | None:
        """The density of what the future depends on, given the last state, if it has one."""
        drawn = Layout(self.step.sites).width
        discrete = any(static.stand_in.dtype != "float64" for static in self.builder.statics)
        if not self.number or not core or discrete or drawn < len(self.after.rows_of(core)):
            return None
        if any(variable in self.before.rows for variable in core):
            return None
        try:
            terms = log_densities({variable: self.present[variable] for variable in core}, self.before.rows)
        except (NotImplementedError, RuntimeError, ValueError, UserWarning):
            return None
        statics = {static.stand_in: self.present[static.stand_in] for static in self.builder.statics}
        density = substitute([sum(term.sum() for term in terms)], self.past | statics)
        return self._function([self.before.vector, self.after.vector], density)

    def audit(self) -> tuple[BatchedFunction, list[str]]:
        densities = self.builder.unrolled.prior_densities(self.number) | self.step.terms
        outputs = [self.state, *self._forward(list(densities.values()))]
        return self._function([self.before.vector, self.noise.vector], outputs), list(densities)
