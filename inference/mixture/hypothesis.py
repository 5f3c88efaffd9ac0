"""One hypothesis about structure and drift, with the moments that it implies."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from ..numerics.arrays import Array
from ..numerics.threads import share_items
from . import constants as c
from .moments import Dynamics, Moments, Shape
from .rows import Blocks, classify_rows
from .update import absorb


class Pins(NamedTuple):
    """The choices that the user has made. None leaves one to the data."""

    covariance: str | None = None
    components: tuple[int, ...] | None = None  # one number for all classes, or one for each
    tail_df: float | None = None
    mean_drift: float | None = None
    velocity_drift: float | None = None
    variance_drift: float | None = None
    share_drift: float | None = None
    common_drift: float | None = None
    cautious: bool | None = None

    @property
    def complete(self) -> bool:
        """Is the model pinned down, leaving nothing to search?"""
        return None not in self[:-1]

    def apply(self, dynamics: Dynamics) -> Dynamics:
        pinned = (getattr(self, name) for name in Dynamics._fields)
        return Dynamics(
            *(float(own if pin is None else pin) for own, pin in zip(dynamics, pinned, strict=True))
        )


class Hypothesis(NamedTuple):
    """Assumptions, the posterior under them, and a weight."""

    shape: Shape
    dynamics: Dynamics
    moments: Moments
    log_weight: float

    def by_component(self) -> "Hypothesis":
        """Return a copy in which each component is a class."""
        return self.child(0.0, moments=self.moments._replace(owner=np.arange(len(self.moments.owner))))

    @property
    def structure(self) -> Hashable:
        return self.shape, self.moments.owner.tobytes()

    def child(
        self,
        cost: float,
        shape: Shape | None = None,
        dynamics: Dynamics | None = None,
        moments: Moments | None = None,
    ) -> "Hypothesis":
        """Return a changed copy, less probable by ``cost`` nats."""
        return Hypothesis(
            shape or self.shape, dynamics or self.dynamics, moments or self.moments, self.log_weight - cost
        )


class Outcome(NamedTuple):
    """A hypothesis after a batch, weighted by the batch's evidence."""

    hypothesis: Hypothesis
    prior: Moments
    evidence: float
    surprised: bool  # the batch was far from what it had forecast
    shares_surprised: bool  # the batch's shares were


def weights(hypotheses: Sequence[Hypothesis]) -> list[float]:
    """Return normalised weights. The first hypothesis must be the best."""
    relative = [math.exp(hypothesis.log_weight - hypotheses[0].log_weight) for hypothesis in hypotheses]
    total = sum(relative)
    return [weight / total for weight in relative]


def update_all(hypotheses: Sequence[Hypothesis], data: Blocks, dt: float) -> list[Outcome]:
    """Move each hypothesis on by ``dt`` and update it with ``data``."""

    def update(hypothesis: Hypothesis) -> Outcome:
        shape, dynamics, prior, log_weight = hypothesis
        moments, evidence, *surprises = absorb(data, prior, shape, dynamics, dt, c.PASSES)
        return Outcome(
            Hypothesis(shape, dynamics, moments, log_weight + evidence), prior, evidence, *surprises
        )

    components = sum(len(hypothesis.moments.owner) for hypothesis in hypotheses)
    return share_items(update, hypotheses, operations=data.x.size * (data.x.shape[1] + 20) * components * 3)


def classify(
    hypotheses: Sequence[Hypothesis], data: Blocks, rows: int, classes: int, steps_ahead: float
) -> tuple[Array, Array]:
    """Average the hypotheses' probabilities, of shape (class, row), by weight.

    Also returns each row's least squared distance to a component of the first hypothesis.
    """
    probabilities, nearest = np.zeros((classes, rows)), np.empty(rows)
    for (shape, dynamics, moments, _), weight in zip(
        hypotheses[::-1], weights(hypotheses)[::-1], strict=True
    ):
        classify_rows(data, moments, shape, dynamics, steps_ahead, weight, probabilities, nearest)
    return probabilities, nearest
