"""The graph being unrolled: what has been asked for so far, and what does not vary in time."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NoReturn

import pytensor.tensor as pt
from pytensor.graph.basic import Constant
from pytensor.graph.traversal import ancestors
from pytensor.tensor.random.type import RandomType
from pytensor.tensor.special import LogSoftmax, LogSumExp, Softmax
from pytensor.tensor.subtensor import Subtensor

from ...errors import UnfilterableModelError
from ...graph.nodes import Variable, is_draw, is_tensor, substitute
from ..axes import TIME, Axes
from ..feeds import Feed


@dataclass(frozen=True)
class RowsAt:
    """The rows whose time index is ``step``. A window is at one of these, or at a whole number."""

    index: Variable
    step: int


type At = int | RowsAt


class Unroller:
    """Builds one graph for steps 0, 1, 2, ...; set ``step`` and ask for windows.

    ``rule(unroller, variable, axis, at)`` gives the window of one operation in terms of its inputs' windows.

    Attributes
    ----------
    born : dict
        The step that first needed each window that a later step could not work out again.
    sites : dict
        The free variable that each fresh draw belongs to.
    paths : dict
        The windows of the free variables that unfold in time, by (variable, axis, position).
    statics : dict
        For each other free variable, the stand-in that windows use and its prior.
    feeds, reads : dict
        The data that steps take, and the input for each by (name, step).
    rewritten : dict
        Graphs that rules have put in place of the model's, so that every step finds the same ones.
    delays : dict
        For each index that is computed from data: whose rows read by it, their clock, and how far back.
    early_data : dict
        The ``pm.Data`` that start before step 0, and a variable that reads each.
    unsettled : int
        The last step that is known to differ from those that follow.
    """

    def __init__(
        self, model: Any, axes: Axes, data_names: dict[Variable, str], rule: Callable[..., Variable]
    ) -> None:
        self._rule = rule
        self.axes, self.concrete = axes, axes.concrete
        self.step = self.unsettled = 0
        self.observing = False  # whether the draws being unrolled are those of an observed series
        self.continues_walks = False  # see slower_walks
        self.born: dict[Variable, int] = {}
        self.sites: dict[Variable, Variable] = {}
        self.paths: dict[tuple[Variable, int, int], Variable] = {}
        self.statics: dict[Variable, tuple[Variable, Variable]] = {}
        self.feeds: dict[str, Feed] = {}
        self.reads: dict[tuple[str, int], Variable] = {}
        self.free, self._observed = set(model.free_RVs), set(model.observed_RVs)
        self.data_names = data_names
        self._windows: dict[tuple[Variable, int, At], Variable] = {}
        self._wholes: dict[Variable, Variable] = {}
        self.iterations: dict[tuple[Any, int], dict[int, Variable]] = {}
        self.rewritten: dict[Any, Variable] = {}
        self.delays: dict[Variable, tuple[str, Variable, range]] = {}
        self.early_data: dict[str, str] = {}
        self._static_priors: set[Variable] = set()
        self._inside: list[Any] = []

    @contextmanager
    def inside(self, variable: Any) -> Iterator[None]:
        """Within the block, blame ``variable`` (or a name) for whatever cannot be sliced."""
        self._inside.append(variable)
        try:
            yield
        except NotImplementedError as error:
            self.refuse(str(error))
        finally:
            self._inside.pop()

    def refuse(self, reason: str) -> NoReturn:
        raise UnfilterableModelError(f"Cannot filter {self.blamed!r}: {reason}.")

    def whole(self, variable: Variable) -> Variable:
        """Return a variable that has no time axis, with its data and shapes folded into constants."""
        if isinstance(variable.type, RandomType):
            return pt.random.shared_rng(seed=None)
        if variable not in self._wholes:
            self._wholes[variable] = self._whole(variable)
        return self._wholes[variable]

    def _whole(self, variable: Variable) -> Variable:
        node = variable.owner
        if isinstance(variable, Constant):
            return variable
        if not self.concrete.is_random(variable):
            value = self.concrete.value(variable)
            return (
                pt.constant(value, dtype=variable.dtype)
                if is_tensor(variable)
                else variable.type.make_constant(value)
            )
        if variable in self._observed:
            self.refuse(f"it depends on the observed {variable.name!r}; pass those values as pm.Data instead")
        if self._is_series(variable) and variable in self.free:
            self.refuse(
                f"it takes all of {variable.name!r} at once. Use only its present and past, "
                "by slices, cumsum or scan"
            )
        if isinstance(node.op, Subtensor):
            indices = self.axes.indexing(node).indices
            for axis, index in enumerate(indices):
                if not isinstance(index, slice) and self.axes.clock(node.inputs[0], axis) is TIME:
                    if (position := self.integer(index)) < 0:
                        if self._is_series(node.inputs[0]):
                            self.refuse(
                                "it counts back from the last step, and a stream has none. Count from 0"
                            )
                        break
                    self.unsettled = max(self.unsettled, position)
                    picked = self.whole_indices(indices, axis, 0)
                    return self.window(node.inputs[0], axis, position)[picked]
        if variable in self.free:
            self._static_priors.add(variable)
            with self.inside(variable):
                prior = self.rebuild(variable, [self.whole(parent) for parent in node.inputs])
            stand_in = pt.tensor(variable.name, dtype=variable.dtype, shape=self.concrete.shape(variable))
            self.statics[variable] = stand_in, prior
            return stand_in
        result = self.rebuild(variable, [self.whole(parent) for parent in node.inputs])
        return self.note_site(result) if is_draw(result) else result

    def _is_series(self, variable: Variable) -> bool:
        return any(path is variable for path, _, _ in self.paths) or self.axes.is_series(variable)

    def integer(self, variable: Variable) -> int:
        return int(self.concrete.value(variable))

    def whole_indices(self, indices: tuple[Any, ...], axis: int | None = None, entry: Any = None) -> Any:
        def fold(index: Any) -> Any:
            if isinstance(index, slice):
                return slice(
                    *(None if b is None else self.integer(b) for b in (index.start, index.stop, index.step))
                )
            return self.whole(index)

        return tuple(entry if position == axis else fold(index) for position, index in enumerate(indices))

    @staticmethod
    def rebuild(variable: Variable, inputs: list[Variable]) -> Variable:
        op = variable.owner.op
        if isinstance(op, Softmax | LogSoftmax | LogSumExp):  # these are specialised to their input's shape
            return type(op)(axis=op.axis)(*inputs)
        return op.make_node(*inputs).outputs[variable.index]

    def note_site(self, draw: Variable) -> Variable:
        owner = next((v for v in reversed(self._inside) if not isinstance(v, str) and v in self.free), None)
        if owner not in self._static_priors:
            self.sites[draw] = owner
            self.born[draw] = self.step
        return draw

    def window(self, variable: Variable, axis: int, at: At) -> Variable:
        """Return ``variable`` at one time. The axis stays, with length 1 or one entry for each row."""
        key = (variable, axis, at)
        if key in self._windows:
            return self._windows[key]
        if variable in self._observed:
            self.refuse(f"it depends on the observed {variable.name!r}; pass those values as pm.Data instead")
        if variable in self.data_names:
            result = self._rule(self, variable, axis, at)
        elif variable in self.axes.dims:
            with self.inside(variable):
                self._check_path(variable, at)
                result = self._rule(self, variable, axis, at)
        else:
            result = self._rule(self, variable, axis, at)
        if variable in self.free and isinstance(at, int):
            self.paths[variable, axis, at] = result
        if isinstance(at, int) and any(parent in self.born for parent in ancestors([result], self.born)):
            self.born.setdefault(result, self.step)
        self._windows[key] = result
        return result

    def replace(self, old: Variable, new: Variable) -> None:
        """Let later steps see ``new`` wherever they would have seen ``old``, which this step made."""
        older = [variable for variable, born in self.born.items() if born < self.step]
        changes = {old: new}
        self.born[new] = self.step
        caches: list[Any] = [self._windows, self._wholes, *self.iterations.values()]
        for cache, key, value in [(c, k, v) for c in caches for k, v in c.items()]:
            if old in ancestors([value], [*older, new]):
                (cache[key],) = substitute([value], changes)
                if value in self.born:
                    self.born[cache[key]] = self.step

    @property
    def blamed(self) -> str:
        """The name of the variable being unrolled."""
        return getattr(self._inside[-1], "name", self._inside[-1])

    def redraw(self, observed: Variable, axis: int, at: At) -> Variable:
        """Return a fresh draw of an observed variable at one time."""
        return self._rule(self, observed, axis, at)

    def _check_path(self, variable: Variable, at: At) -> None:
        if variable in self.free and isinstance(at, RowsAt):
            self.refuse(
                "it has an unknown for every row. Sum it out with a mixture, or give it the time dimension"
            )
        if variable in self.statics:
            self.refuse("it is used both one step at a time and all at once. Use only its present and past")

    def part(self, variable: Variable, axis: int, at: At) -> Variable:
        broadcast = axis < 0 or variable.type.broadcastable[axis]
        return self.whole(variable) if broadcast else self.window(variable, axis, at)

    def shape_at(self, variable: Variable, axis: int, length: Any) -> list[Any]:
        return [length if a == axis else size for a, size in enumerate(self.concrete.shape(variable))]

    def special_until(self, last: int, at: int) -> None:
        if at <= last:
            self.unsettled = max(self.unsettled, self.step + last - at)
