"""Cut the unrolled graph between steps. What crosses a cut, laid end to end, is a particle's state."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pytensor.graph.basic import equal_computations
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.interpreter import BatchedFunction
from ..graph.nodes import Variable, is_real, substitute
from .axes import TIME, viewed
from .chart import Chart, chart_of
from .distributions import has_atoms
from .noise import SLOW_QUANTILES, Noise
from .observations import NO_DENSITY, log_densities, parameters_of
from .parameters import Parameter, Prior
from .stage import Read, Stage
from .steps import UnrolledModel


class StepsDifferError(UnfilterableModelError):
    """The last steps that were unrolled are not alike. Later ones may be."""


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
        self._fixed = sorted((s.unconstrained for s in self.statics), key=lambda v: not is_real(v))
        self._layouts, self.parameters = [Layout([])], Layout(self._fixed)

    def _static(self, variable: Variable) -> _Static:
        stand_in, prior = self.unroller.statics[variable]
        if has_atoms(prior):
            raise UnfilterableModelError(
                f"Cannot filter {variable.name!r}: its prior has mass on single values, which no move could "
                "return to. Declare a continuous variable, and clip it or switch it off in a Deterministic."
            )
        transform = self.unrolled.model.rvs_to_transforms.get(variable)
        moved = stand_in.copy() if transform is None else transform.forward(stand_in, *prior.owner.inputs)
        return _Static(stand_in, prior, transform, moved)

    def build(self) -> list[tuple[Stage, BatchedFunction, list[str]]]:
        """Return each distinct stage, with a function that audits it and the names of its densities."""
        cuts = [_Cut(self, number) for number in range(len(self.unrolled.steps) - self.unrolled.memory)]
        if not cuts[-1].same_as(cuts[-2]):
            name = next(iter(cuts[-1].step.paths), (self.unrolled.terms[-1].name,))[0]
            raise StepsDifferError(
                f"Cannot filter {name!r}: what it must remember grows with time. Use a fixed number of lags."
            )
        while len(cuts) > 2 and cuts[-1].same_as(cuts[-2]):
            cuts.pop()
        return [(cut.stage(), *cut.audit()) for cut in cuts]

    def prior(self) -> Prior:
        names = {stand_in: variable.name for variable, (stand_in, _) in self.unroller.statics.items()}
        return Prior(tuple(self._parameter(static, names) for static in self.statics), self.parameters.width)

    def _parameter(self, static: _Static, names: dict[Variable, str]) -> Parameter:
        layout, stand_in, noise = self.parameters, static.stand_in, Noise(SLOW_QUANTILES)
        values, inputs = self.reader(layout), static.prior.owner.inputs
        (drawn,) = noise.substitute(substitute([static.unconstrained], {stand_in: static.prior}))
        others = {key: value for key, value in values.items() if key is not stand_in}
        try:
            (density,) = log_densities({static.prior: stand_in}, parameters_of(static.prior, names))
            density = density.sum()
            if static.transform is not None:
                density += static.transform.log_jac_det(layout.unpack()[static.unconstrained], *inputs).sum()
            log_prior = BatchedFunction([layout.vector], [], substitute([density], values))
        except NO_DENSITY:
            log_prior = None
        return Parameter(
            name=names[stand_in],
            rows=layout.rows[static.unconstrained],
            shape=stand_in.type.shape,
            discrete=not is_real(stand_in),
            transformed=static.transform is not None,
            parents=frozenset(names[v] for v in ancestors([static.prior]) if v in names),
            noise_size=noise.size,
            draw=BatchedFunction([layout.vector, noise.vector], [], substitute([_pack([drawn])], others)),
            log_prior=log_prior,
            unconstrain=BatchedFunction(
                [layout.vector, stand_in], [], substitute([_pack([static.unconstrained])], others)
            ),
        )

    def layout_before(self, number: int) -> Layout:
        while len(self._layouts) <= number:
            self._layouts.append(Layout([*self._fixed, *self._slots(len(self._layouts) - 1)]))
        return self._layouts[number]

    def carried(self, number: int) -> set[Variable]:
        later = [root for step in self.unrolled.steps[number + 1 :] for root in self.unrolled.roots(step)]
        return set(map(viewed, self.unrolled.frontier(later, number + 1)))

    def _slots(self, number: int) -> list[Variable]:
        step = self.unrolled.steps[number]
        kept = self.carried(number) | set(map(viewed, step.paths.values()))
        # The likelihood and reports are functions of the state alone, so it keeps any past that they read.
        blockers = kept | {v for v, born in self.unroller.born.items() if born < number} | set(step.sites)
        kept |= {viewed(v) for v in ancestors(self.unrolled.roots(step), blockers) if v in blockers}
        order = {viewed(variable): place for place, variable in enumerate(self.unroller.born)}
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
        by_index: dict[str | None, Variable] = {None: pt.constant(0.0, dtype="float64")}
        for term in builder.unrolled.terms:
            if term.name in self.step.terms:
                index = None if term.clock in (TIME, None) else builder.unroller.data_names[term.clock]
                by_index[index] = by_index.get(index, 0.0) + self.step.terms[term.name].astype("float64")
        self.signals = {v for v in ancestors(list(by_index.values()), self.present) if v in self.present}
        self.terms = dict(zip(by_index, substitute(list(by_index.values()), self.present), strict=True))
        # Where the parameters are given, step 0 starts from them as later steps do from the last state.
        self.origin = self.before if number else builder.parameters
        self.given = builder.reader(self.origin) | self.origin.unpack()
        self.past = self.given if number else self._draw_statics()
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
        return [self.state, *self.terms.values(), *self.reported.values()]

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
        quick, feeds = Noise(SLOW_QUANTILES), self.builder.unrolled.feeds.by_name
        moved = substitute(quick.substitute(list(after.rows), known=self.given), self.given)
        reads = []
        for (name, lag), read in zip(self.reads, self.inputs, strict=True):
            index = feeds[name].index if name in feeds else None
            reads.append(Read(name, lag, read.type.shape[index is not None :], index))
        path_density = self._density(list(self.step.paths.values()))
        return Stage(
            width=after.width,
            noise_size=self.noise_size,
            reads=tuple(reads),
            advance=self._function([self.before.vector, self.noise.vector], [self.state]),
            transition=self._function([self.origin.vector, quick.vector], [_pack(moved)]),
            transition_noise=quick.size,
            terms={index: self._function([after.vector], [term]) for index, term in self.terms.items()},
            reports={name: self._function([after.vector], [graph]) for name, graph in self.reported.items()},
            predictions={
                name: self._function([after.vector], [graph]) for name, graph in self.predicted.items()
            },
            transition_density=self._transition_density(core),
            path_density=path_density,
            static_size=sum(len(after.rows[s.unconstrained]) for s in statics if is_real(s.stand_in)),
            core_rows=after.rows_of(core),
            signal_rows=after.rows_of(v for v in seen if is_real(v)),
            guided_noise=np.setdiff1d(np.arange(self.noise_size), self.unguided),
            paths=self._function([after.vector], substitute(list(self.step.paths.values()), self.present)),
            path_keys=tuple(self.step.paths),
            chart=self._chart(path_density),
        )

    def _chart(self, path_density: BatchedFunction | None) -> Chart | None:
        model, paths = self.builder.unrolled.model, self.step.paths
        entries = [(x, model[key[0]], model.rvs_to_transforms[model[key[0]]]) for key, x in paths.items()]
        if not all(map(is_real, paths.values())):
            if not any(is_real(x) for step in self.builder.unrolled.steps for x in step.paths.values()):
                return None
            path_density = self._density(list(filter(is_real, paths.values())))
        return chart_of(entries, list(self.after.rows), self.given, path_density)

    def _transition_density(self, core: list[Variable]) -> BatchedFunction | None:
        """The density of what the future depends on, given the last state, if it has one."""
        if Layout(self.step.sites).width < len(self.after.rows_of(core)):
            return None
        return None if any(variable in self.before.rows for variable in core) else self._density(core)

    def _density(self, variables: list[Variable]) -> BatchedFunction | None:
        """The joint density of some of what the state holds, given the last state, if PyMC finds it."""
        held = list(dict.fromkeys(map(viewed, variables)))
        try:
            terms = log_densities({v: self.present[v] for v in held}, self.before.rows) if held else []
        except NO_DENSITY:
            return None
        statics = {static.stand_in: self.present[static.stand_in] for static in self.builder.statics}
        total = pt.as_tensor(sum(term.sum() for term in terms), dtype="float64")
        return self._function(
            [self.origin.vector, self.after.vector], substitute([total], self.given | statics)
        )

    def audit(self) -> tuple[BatchedFunction, list[str]]:
        densities = self.builder.unrolled.prior_densities(self.number) | self.step.terms
        # In one graph, or the densities would be those of other draws than the state holds.
        graphs = self._forward([*self.after.rows, *densities.values()])
        outputs = [_pack(graphs[: len(self.after.rows)]), *graphs[len(self.after.rows) :]]
        return self._function([self.before.vector, self.noise.vector], outputs), list(densities)
