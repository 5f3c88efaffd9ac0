"""Ask the unroller for everything that each step needs, until the steps begin to repeat."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.custom import CustomSymbolicDistRV
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.basic import MvNormalRV, NormalRV
from pytensor.tensor.subtensor import Subtensor

from ..errors import UnfilterableModelError
from ..graph.concrete import Concrete
from ..graph.interpreter import BatchedFunction
from ..graph.nodes import Variable, is_draw
from .axes import TIME, bare
from .delays import Delay
from .distributions import check_distributions
from .feeds import Feed, Feeds
from .missing import missing_codes
from .observations import (
    NO_DENSITY,
    log_densities,
    parameters_of,
)
from .terms import Term, find_terms
from .time_axis import check_order, find_time
from .timing import Extent, has_open_mask
from .unroll import RowsAt, Unroller, apply_rule, misaligned, observe_series, stretched

LONGEST_START = 400
"""How many steps may pass before a model's steps all look alike."""


@dataclass
class UnrolledStep:
    """One step of the unrolled graph."""

    terms: dict[str, Variable] = field(default_factory=dict)
    reported: dict[str, Variable] = field(default_factory=dict)
    predicted: dict[str, Variable] = field(default_factory=dict)
    paths: dict[tuple[str, int, int], Variable] = field(default_factory=dict)  # by name, axis and lead
    sites: list[Variable] = field(default_factory=list)


class UnrolledModel:
    """The first steps of a model, as many as it takes to see them repeat.

    ``memory`` is the least number of steps for which a value is expected to be carried.
    """

    def __init__(self, model: Any, time_dim: str, memory: int = 1, fixed_indexes: bool = False) -> None:
        check_distributions(model)
        self.model, self.axes = model, find_time(model, time_dim)
        self.axes.fixed_indexes = fixed_indexes
        data_names = {data: data.name for data in model.data_vars}
        self.terms = find_terms(model, self.axes, data_names)
        if all(term.clock is None for term in self.terms):
            self._refuse_timeless(data_names)
        self.unroller = Unroller(model, self.axes, data_names, apply_rule)
        # Under another likelihood a walk's next entries would need particles, even before any is used.
        families = [term.observation and term.observation.distribution.owner.op for term in self.terms]
        is_gaussian = all(isinstance(op, NormalRV | MvNormalRV) for op in families)
        self.unroller.continues_walks = is_gaussian and not fixed_indexes
        hidden = {part for term in self.terms if term.observation for part in term.observation.parts}
        self.free = [variable for variable in model.free_RVs if variable not in hidden]
        self.deterministics = [variable for variable in model.deterministics if variable not in hidden]
        self.time_axes: dict[str, int] = {}
        self.steps: list[UnrolledStep] = []
        self.without_density: set[str] = set()
        self.memory, self.unroller.unsettled = memory, max(term.first_step for term in self.terms)
        while len(self.steps) < self.unroller.unsettled + 2 * self.memory + 3:
            if self.unroller.unsettled > LONGEST_START:
                raise UnfilterableModelError(
                    f"Cannot filter {self.terms[-1].name!r}: the model changes its form after step "
                    f"{self.unroller.unsettled}. Express the change with pm.Data."
                )
            self._add_step()
        if not fixed_indexes:
            remembers = bool(self.frontier(self.roots(self.steps[-1]), len(self.steps) - 1))
            check_order(model, self.axes.time_dim, remembers)
        self.constants = self._report_statics()
        self.feeds = self._gather_feeds(data_names)

    def _refuse_timeless(self, data_names: dict[Variable, str]) -> None:
        unroller = Unroller(self.model, self.axes, data_names, apply_rule)
        for term in self.terms:  # the unroller can usually say what is in the way
            with unroller.inside(term.name):
                unroller.whole(term.density)
        raise UnfilterableModelError(
            f"No observed variable of the model varies along {self.axes.time_dim!r}. Name that in the "
            "dims of one."
        )

    def _add_step(self) -> None:
        unroller, step = self.unroller, UnrolledStep()
        now = unroller.step = len(self.steps)
        known_paths, known_sites = set(unroller.paths), set(unroller.sites)
        terms = [term for term in self.terms if term.first_step <= now]
        for term in terms:
            with unroller.inside(term.name):
                if term.recursive and term.observation:
                    found = observe_series(unroller, term.observation.distribution, term.value, term.axis)
                    step.terms[term.name], step.predicted[term.name] = found
                elif term.clock is not None:
                    step.terms[term.name] = self._entries(term, now).sum()
                elif now == 0:
                    step.terms[term.name] = unroller.whole(term.density).sum()
        for variable in self.free:
            if self.axes.is_series(variable) or any(variable is key[0] for key in unroller.paths):
                self._report(variable, step)
        for variable in self.deterministics:
            with suppress(UnfilterableModelError):  # a summary of the whole path need not stop the filter
                self._report(variable, step)
        for (variable, axis, position), window in unroller.paths.items():
            if (variable, axis, position) not in known_paths:
                step.paths[variable.name, axis, position - now] = window
        used = set(ancestors(self.roots(step), self._older_than(now)))
        step.sites = [site for site in unroller.sites if site in used and site not in known_sites]
        for term in terms:
            if term.observation and term.clock is not None and not term.recursive:
                with suppress(UnfilterableModelError), unroller.inside(term.name):
                    draw = unroller.redraw(term.observation.distribution, term.axis, term.at(now))
                    step.predicted[term.name] = draw
        lags = [now - unroller.born[past] for past in self.frontier(self.roots(step), now)]
        self.memory = max([self.memory, *(min(lag, unroller.unsettled + 1) for lag in lags)])
        self.steps.append(step)

    def _entries(self, term: Term, now: int) -> Variable:
        if term.observation or term.clock is TIME:
            return self.unroller.window(term.density, term.axis, term.at(now))
        return stretched(self.unroller, term.density, term.axis, term.at(now))  # it may read no row's data

    def _report(self, variable: Variable, step: UnrolledStep) -> None:
        used = [axis for path, axis, _ in self.unroller.paths if path is variable]
        for axis, clock in sorted(self.axes.clocks(variable), key=lambda pair: pair[0] not in used):
            if clock is TIME and self.axes.concrete.shape(variable)[axis] == self.axes.steps:
                step.reported[variable.name] = self.unroller.window(variable, axis, self.unroller.step)
                self.time_axes[variable.name] = axis
                return

    def _report_statics(self) -> dict[str, Variable]:
        """Return the named variables that do not vary in time."""
        self.unroller.step, reported = 0, {}
        unfolding = {key[0] for key in self.unroller.paths}
        for variable in self.free:
            if variable not in unfolding:
                with self.unroller.inside(variable):
                    reported[variable.name] = self.unroller.whole(variable)
        for variable in self.deterministics:
            named = {v for v in ancestors([variable]) if v in self.axes.dims}
            timed = any(self.axes.clock(variable, axis) is not None for axis in range(variable.ndim))
            if not timed and not named & unfolding:
                with suppress(UnfilterableModelError), self.unroller.inside(variable):
                    reported[variable.name] = self.unroller.whole(variable)
        return reported

    def _gather_feeds(self, data_names: dict[Variable, str]) -> Feeds:
        reads = {read: key for key, read in self.unroller.reads.items()}
        last = len(self.steps) - 1
        graph = list(ancestors(self.roots(self.steps[last]), self._older_than(last)))
        past = [v for v in graph if v in reads and reads[v][1] < last]
        codes = missing_codes(graph, past)
        lagged = {reads[v][0] for v in past if v not in codes}  # a later step cannot do without these
        observed = {term.name for term in self.terms if term.observation} - lagged
        skippable = {reads[v][0]: code for v, code in codes.items() if reads[v][0] in observed}
        aliases = {
            data.name: name
            for data, name in data_names.items()
            if data.name not in (name, None) and data in self.model.data_vars
        }
        feeds = {name: self._described(feed) for name, feed in self.unroller.feeds.items()}
        for name, code in skippable.items():
            values = feeds[name].values
            feeds[name] = replace(feeds[name], values=np.where(values == code, np.nan, values))
        gathered = Feeds(
            feeds,
            frozenset(observed),
            aliases,
            self.axes.steps,
            slices=self._slices(feeds, data_names),
            skippable=frozenset(skippable),
            delays=self._delays(),
        )
        limited = self._with_limits(gathered, data_names)
        current = {reads[v][0] for v in graph if v in reads and reads[v][1] == last}
        current |= {name for _, name in limited.computed_from}
        for name, reader in self.unroller.early_data.items():
            if name not in current:
                raise UnfilterableModelError(f"Cannot filter {reader!r}: {misaligned(name)}.")
        return limited

    def _slices(self, feeds: dict[str, Feed], data_names: dict[Variable, str]) -> tuple[tuple[str, str], ...]:
        """Find the variables that are declared as in ``observed=data[1:]``."""
        found = []
        for term in self.terms:
            node = bare(term.observation.holder).owner if term.observation and term.clock is TIME else None
            if node and isinstance(node.op, Subtensor):
                whole, part = feeds.get(data_names.get(bare(node.inputs[0]), "")), feeds[term.name]
                if (
                    whole
                    and not whole.index
                    and np.array_equal(whole.values[-len(part.values) :], part.values)
                ):
                    found.append((part.name, whole.name))
        return tuple(found)

    def _delays(self) -> tuple[Delay, ...]:
        """Return a check for each index that is computed from data which the steps are given."""
        unroller, found = self.unroller, []
        unroller.step = len(self.steps) - 1
        for index, (name, clock, allowed) in list(unroller.delays.items()):
            sources = set(self.axes.row_data(index)) - {clock}
            if sources and all(unroller.data_names[data] in unroller.feeds for data in sources):
                with suppress(UnfilterableModelError), unroller.inside(name):
                    axis = int(np.argmax(self.axes.concrete.shape(index)))
                    position = unroller.window(index, axis, RowsAt(clock, unroller.step))
                    used = set(ancestors([position]))
                    reads = {key[0]: read for key, read in unroller.reads.items() if read in used}
                    function = BatchedFunction([pt.vector()], list(reads.values()), [position])
                    found.append(Delay(name, tuple(reads), function, allowed))
        return tuple(found)

    def _readers(self, name: str) -> tuple[str, ...]:
        """Return the observed variables that read a covariate at its own step, if nothing else does."""
        reads = {read: step for (read_name, step), read in self.unroller.reads.items() if read_name == name}
        observed = {term.name for term in self.terms if term.observation and not term.recursive}
        last, step = len(self.steps) - 1, self.steps[-1]
        older = self._older_than(last)

        def steps_read(graphs: list[Variable]) -> set[int]:
            return {reads[v] for v in ancestors(graphs, older) if v in reads}

        readers = {term for term, graph in step.terms.items() if steps_read([graph])}
        state = [*step.sites, *step.paths.values(), *self.frontier(self.roots(step), last)]
        moves_the_state = any(v in reads for v in ancestors(state))
        is_current = steps_read(self.roots(step)) == {last}
        is_free = name not in observed and is_current and not moves_the_state and readers <= observed
        return tuple(sorted(readers)) if is_free else ()

    def _with_limits(self, feeds: Feeds, data_names: dict[Variable, str]) -> Feeds:
        """Add what a stream may not do, because the model's own steps do not say what it would mean."""
        computed_from, ambiguous, ending, fixed_rows = [], [], [], []
        row_data = {
            read
            for (name, _), read in self.unroller.reads.items()
            if name in feeds.by_name and feeds.by_name[name].index not in (None, name)
        }
        for term in self.terms:
            has_rows, from_the_end = isinstance(term.clock, Constant), term.extent is Extent.FROM_THE_END
            if term.observation:
                sources = {data_names.get(v) for v in ancestors([term.observation.holder])} - {term.name}
                computed_from += [(term.name, name) for name in feeds.by_name if name in sources]
                if has_rows and from_the_end:
                    ambiguous.append(term.name)
                continue
            is_open = term.extent is Extent.OPEN or has_open_mask(term.density, self.axes)
            if from_the_end or (has_rows and is_open):
                ending.append(term.name)
            if has_rows and row_data.isdisjoint(ancestors([self.steps[-1].terms[term.name]])):
                fixed_rows.append((data_names[term.clock], term.name))
        return replace(
            feeds,
            computed_from=tuple(computed_from),
            ambiguous=tuple(ambiguous),
            ending=tuple(ending),
            fixed_rows=tuple(fixed_rows),
        )

    def _described(self, feed: Feed) -> Feed:
        """Add what the model declares of a feed and the array of its values does not show."""
        seen = next((term.observation for term in self.terms if term.name == feed.name), None)
        if seen and not seen.distribution.dtype.startswith("float"):
            feed = replace(feed, whole_numbers=True)
        if not feed.whole_numbers:
            feed = replace(feed, read_by=self._readers(feed.name))
        holders = [data.name for data, name in self.unroller.data_names.items() if name == feed.name]
        declared = next(filter(None, map(self.model.named_vars_to_dims.get, [feed.name, *holders])), ())
        dims = [dim for axis, dim in enumerate(declared) if axis != feed.axis]
        axes = tuple((dim, self.model.coords.get(dim) or ()) for dim in dims)
        return replace(feed, labels=axes[-1][1], axes=axes) if dims else feed

    @staticmethod
    def roots(step: UnrolledStep) -> list[Variable]:
        return [*step.terms.values(), *step.reported.values(), *step.predicted.values(), *step.paths.values()]

    def _older_than(self, step: int) -> set[Variable]:
        return {variable for variable, born in self.unroller.born.items() if born < step}

    def frontier(self, roots: list[Variable], step: int) -> set[Variable]:
        """Return what ``roots`` take from the steps before ``step``."""
        older = self._older_than(step)
        return {variable for variable in ancestors(roots, older) if variable in older}

    def prior_densities(self, number: int) -> dict[str, Variable]:
        """Return the log density of what each path draws at one step, given its past, where it has one."""
        step, sites, shapes = self.steps[number], self.unroller.sites, Concrete()
        densities = {}
        for variable in self.free:
            own = [site for site in step.sites if sites[site] is variable]
            windows = [window for (name, _, _), window in step.paths.items() if name == variable.name]
            sizes = [sum(np.prod(shapes.shape(part)) for part in parts) for parts in (own, windows)]
            if not own:
                continue
            if not is_draw(variable) and sum(not is_draw(other) for other in self.free) > 1:
                self.without_density.add(variable.name)  # the outputs of one scan share its draws
                continue
            try:
                # Only a user's own distribution may stretch its draws, and so have a Jacobian.
                if not isinstance(variable.owner.op, CustomSymbolicDistRV):
                    terms = [log_densities({site: site}, parameters_of(site, sites))[0] for site in own]
                elif sizes[0] == sizes[1]:
                    given = self._older_than(number) | set(self.unroller.paths.values())
                    terms = log_densities({window: window for window in windows}, given)
                else:
                    raise NotImplementedError
                densities[variable.name] = sum(term.sum() for term in terms)
            except NO_DENSITY:
                self.without_density.add(variable.name)
        return densities
