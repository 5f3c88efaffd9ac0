"""Finite chains that share a continuous state, and are independent given it.

Animals that die at a yearly rate are such chains. Given the rate's coordinates, each is a unit of its own.
"""

from dataclasses import replace
from typing import Any

from ..graph import scalars
from ..graph.scalars import Scalar, support
from ..graph.tracing import trace
from .equations import Equations
from .finite import finite_rows
from .space import StateSpace
from .stage import Stage


class SharedEquations(Equations):
    """``theta`` is the continuous parameters, and then one step's coordinates, padded to the most of any.

    Raises
    ------
    NotImplementedError
        If something continuous depends on something discrete.
    """

    def __init__(self, space: StateSpace) -> None:
        discrete = {p.name for p in space.prior.parameters if p.discrete}
        self.coordinates: list[Scalar] = []
        self.log_priors: list[Scalar] = []
        """That of each stage's coordinates."""
        super().__init__(space, discrete)
        self.theta = [*self.theta, *self.coordinates]
        rows = [self.rows(stage) for stage in range(len(self.steps))]
        chosen, self._shared = list[Scalar](), list[Scalar]()
        for stage, finite in enumerate(map(set, finite_rows(self, rows))):
            step = self.steps[stage]
            moved = {step.present[row]: step.state[row] for row in rows[stage] if row not in finite}
            self.steps[stage] = replace(step, terms=scalars.replace(step.terms, moved))
            self._shared += moved
            chosen += [x for row in finite for x in (step.present[row], step.state[row])]
        read = support(self.log_priors) & ~self.given
        if read & support(chosen) or any(p.parents & discrete for p in self.prior.parameters):
            raise NotImplementedError("a continuous variable depends on a discrete one")

    @property
    def given(self) -> int:
        return super().given | support(self._shared)

    def _moved(self, stage: Stage, before: list[Scalar], arguments: list[Any]) -> list[Scalar]:
        if (chart := stage.chart) is None:
            raise NotImplementedError("its continuous steps have no density")
        self.coordinates += self.tape.vector(max(chart.size - len(self.coordinates), 0))
        state, log_prior = trace(self.tape, chart.enter, before, self.coordinates[: chart.size], *arguments)
        self.log_priors.append(log_prior.item())
        return list(state)
