"""Feed draws back into a model that reads its own observations.

While every observation is there, it is data like any other. One that is missing, as in a forecast, is an
unknown that later steps depend on. So the state is widened to hold the latest observations,

    z[t] = (x[t], v[t], ..., v[t - p]),   v[t] = y[t] where that is given, and else a draw of y[t] | x[t],

and whatever read ``y[t - k]`` from the data reads ``v[t - k]`` from the state.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np
import pytensor.tensor as pt

from ..graph.interpreter import BatchedFunction
from ..graph.nodes import Variable, substitute
from ..numerics.arrays import Array
from .echoes import Echo
from .feeds import Feeds, StepData
from .missing import completed
from .stage import Read, Stage


def with_echoes(echoes: Sequence[Echo], state: Array, recent: Sequence[StepData]) -> Array:
    """Widen states of shape (width, particles) by the latest observations. Before step 0 there are none."""
    if not (recent and echoes):
        return state
    values = [
        np.ravel(recent[-1 - lag].get(echo.source, np.zeros(echo.size)))
        if lag < len(recent)
        else np.zeros(echo.size)
        for echo in echoes
        for lag in range(echo.lags + 1)
    ]
    return np.vstack([state, np.repeat(np.concatenate(values)[:, None], state.shape[1], axis=1)])


class Widening:
    """Makes the stage whose state also holds the latest values of the ``echoes``."""

    def __init__(self, stage: Stage, number: int, echoes: Sequence[Echo], feeds: Feeds) -> None:
        self.stage, self.number, self.echoes, self.feeds = stage, number, echoes, feeds
        self.slots: dict[tuple[str, int], tuple[int, Echo]] = {}  # by source and lag: where each starts
        self.extra = 0
        for echo in echoes:
            for lag in range(echo.lags + 1):
                self.slots[echo.source, lag] = self.extra, echo
                self.extra += echo.size
        self.inputs = {
            (read.name, read.lag): variable
            for read, variable in zip(stage.reads, stage.advance.data_inputs, strict=True)
        }
        self.reads = [read for read in stage.reads if not (read.lag and (read.name, read.lag) in self.slots)]
        for echo in echoes:
            if (echo.source, 0) not in self.inputs and number >= feeds.by_name[echo.source].first_step:
                self.inputs[echo.source, 0] = pt.tensor(echo.source, dtype="float64", shape=echo.shape)
                self.reads.append(Read(echo.source, 0, echo.shape, None))

    def build(self) -> Stage:
        stage = self.stage
        predictions = {name: self._of_state(function) for name, function in stage.predictions.items()}
        state = self._vector(stage.width + self.extra)
        for echo in self.echoes:
            if echo.name in predictions:
                value = self._slot(state, echo.source, 0)
                drawn = pt.expand_dims(value, self.feeds.by_name[echo.name].axis)
                dtype = stage.predictions[echo.name].outputs[0].dtype
                predictions[echo.name] = self._function([state], [drawn.astype(dtype)])
        new_rows = stage.width + np.arange(self.extra)
        return replace(
            stage,
            width=stage.width + self.extra,
            reads=tuple(self.reads),
            advance=self._move(stage.advance),
            transition=self._move(stage.transition),
            terms={index: self._of_state(term, is_term=True) for index, term in stage.terms.items()},
            reports={name: self._of_state(function) for name, function in stage.reports.items()},
            predictions=predictions,
            paths=self._of_state(stage.paths),
            transition_density=None,
            path_density=None,
            chart=None,
            core_rows=np.concatenate([stage.core_rows, new_rows]),
        )

    @staticmethod
    def _vector(width: int) -> Variable:
        return pt.tensor("state", dtype="float64", shape=(width,))

    def _function(self, particle_inputs: list[Variable], outputs: Sequence[Variable]) -> BatchedFunction:
        data_inputs = [self.inputs[read.name, read.lag] for read in self.reads]
        return BatchedFunction(particle_inputs, data_inputs, outputs)

    def _slot(self, state: Variable, source: str, lag: int) -> Variable:
        offset, echo = self.slots[source, lag]
        start = state.type.shape[0] - self.extra + offset
        return state[start : start + echo.size].reshape(echo.shape)

    def _reading(self, values: Mapping[tuple[str, int], Variable]) -> dict[Variable, Variable]:
        """Return what replaces the data that hold those values. A copy is replaced only where missing."""
        changes = {self.inputs[key]: value for key, value in values.items() if key in self.inputs}
        return changes | self._copies(values)

    def _copies(self, values: Mapping[tuple[str, int], Variable]) -> dict[Variable, Variable]:
        return {
            read: pt.switch(pt.isnan(read), values[echo.source, lag + echo.copies[name]], read)
            for echo in self.echoes
            for (name, lag), read in self.inputs.items()
            if name in echo.copies and (echo.source, lag + echo.copies[name]) in values
        }

    def _of_state(self, function: BatchedFunction, is_term: bool = False) -> BatchedFunction:
        """Return a function of the state alone. A likelihood must still see what is missing at this step."""
        state = self._vector(self.stage.width + self.extra)
        changes = self._reading({key: self._slot(state, *key) for key in self.slots})
        for echo in self.echoes if is_term else ():
            changes.pop(self.inputs.get((echo.name, 0)), None)
        changes[function.particle_inputs[0]] = state[: self.stage.width]
        return self._function([state], substitute(function.outputs, changes))

    def _move(self, function: BatchedFunction) -> BatchedFunction:
        """Return a function from the last state and the noise to the next state."""
        narrow, noise = function.particle_inputs
        width = narrow.type.shape[0]
        before = self._vector(width + self.extra) if self.number else narrow
        values = {
            (source, lag): self._slot(before, source, lag - 1) if self.number else pt.zeros(echo.shape)
            for (source, lag), (_, echo) in self.slots.items()
            if lag
        }
        (moved,) = substitute(function.outputs, self._reading(values) | {narrow: before[:width]})
        for echo in self.echoes:
            values[echo.source, 0] = self._present_value(echo, moved, values)
        (moved,) = substitute([moved], self._reading({k: v for k, v in values.items() if not k[1]}))
        state = pt.concatenate([moved, *(values[key].reshape((-1,)) for key in self.slots)])
        return self._function([before, noise], [state])

    def _present_value(
        self, echo: Echo, moved: Variable, values: Mapping[tuple[str, int], Variable]
    ) -> Variable:
        """Return this step's value, drawn where it is missing, given the ``values`` that are settled."""
        given = self.inputs.get((echo.source, 0), pt.zeros(echo.shape))
        if echo.name not in self.stage.predictions:
            return given
        function = self.stage.predictions[echo.name]
        known = self._reading(values)
        (state,) = substitute([moved], known)
        (drawn,) = substitute(
            [completed(self.stage, self.feeds, echo.name)], known | {function.particle_inputs[0]: state}
        )
        return pt.switch(pt.isnan(given), drawn.reshape(echo.shape).astype("float64"), given)


def allowing_gaps(feeds: Feeds, echoes: Sequence[Echo]) -> Feeds:
    """Return feeds in which what is read back may be missing."""
    names = {name for echo in echoes for name in (echo.name, echo.source, *echo.copies)}
    endless = {name: replace(feeds.by_name[name], plain="", read_by=()) for name in names}
    return replace(feeds, by_name=feeds.by_name | endless, observed=feeds.observed | names)
