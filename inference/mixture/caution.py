"""What to do when unlabelled rows cannot be trusted to move each class on its own.

Both fallbacks are committees with equal votes, since evidence is what has just proved unreliable. Both learn
from labelled rows in full, and from unlabelled rows only under a power likelihood.

- *Rigid*, for classes that are not clusters: unlabelled rows move all classes together and change nothing
  else, so no length of stream can wear the boundary away.
- *Holding*, for batches that fit no class: the last trusted classes stay, and widen towards the new rows.
"""

from collections.abc import Sequence

import numpy as np

from driftbayes.models import UNLABELLED

from ..numerics.arrays import Array
from . import constants as c
from .beam import evolve
from .hypothesis import Hypothesis, Pins, update_all
from .moments import STILL, Dynamics
from .rows import Blocks

_WITH_LABELS = Dynamics(*c.COMMITTEE_DYNAMICS)


def rigid_committee(hypotheses: Sequence[Hypothesis], pins: Pins) -> list[Hypothesis]:
    return [
        hypothesis._replace(dynamics=pins.apply(_WITH_LABELS), log_weight=0.0) for hypothesis in hypotheses
    ]


def update_rigid(committee: Sequence[Hypothesis], data: Blocks, dt: float, pins: Pins) -> list[Hypothesis]:
    hidden = data.worth * (data.label == UNLABELLED)
    tempered = data._replace(worth=hidden * min(c.RIGID_ROWS / max(hidden.sum(), 1), 1))
    shift = _common_shift(committee, tempered, 0.0 if pins.mean_drift == 0 else dt)
    moved = [member.child(0.0, moments=member.moments.shifted(shift)) for member in committee]
    if hidden.sum() == data.worth.sum() > 0:
        return moved
    labelled = data._replace(worth=data.worth - hidden)
    return [evolve([member], labelled, dt, (), pins, None)[0][0] for member in moved]


def _common_shift(committee: Sequence[Hypothesis], data: Blocks, dt: float) -> Array:
    """Ask the members with the fewest components. With more, one cluster can slide onto another."""
    count = min(len(member.moments.owner) for member in committee)
    movers = []
    for member in committee:
        if len(member.moments.owner) == count:
            frozen = member.moments.frozen()
            frozen.spread[:count, :count] = c.RIGID_DRIFT**2 * dt
            movers.append(Hypothesis(member.shape, STILL, frozen, 0.0))
    outcomes = update_all(movers, data, 0.0)
    return np.median([moved.moments.mean[0] - prior.mean[0] for moved, prior, *_ in outcomes], axis=0)


def holding_committee(hypotheses: Sequence[Hypothesis]) -> list[Hypothesis]:
    """Return one member for each power and each of the best few structures, in that order."""
    best = list({hypothesis.structure: hypothesis for hypothesis in hypotheses[::-1]}.values())
    best.sort(key=lambda hypothesis: -hypothesis.log_weight)
    return [member._replace(log_weight=0.0) for _ in c.HOLDING_POWERS for member in best[:2]]


def update_holding(committee: Sequence[Hypothesis], data: Blocks, dt: float) -> list[Hypothesis]:
    size, updated = len(committee) // len(c.HOLDING_POWERS), []
    for index, power in enumerate(c.HOLDING_POWERS):
        tempered = data._replace(worth=data.worth * np.where(data.label == UNLABELLED, power, 1.0))
        members = [
            member._replace(dynamics=_WITH_LABELS if data.labelled else STILL)
            for member in committee[index * size :][:size]
        ]
        updated += [
            outcome.hypothesis._replace(log_weight=0.0) for outcome in update_all(members, tempered, dt)
        ]
    return updated
