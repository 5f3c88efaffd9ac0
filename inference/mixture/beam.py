"""One step of the beam search: propose, weight by evidence, and keep the best few, with no resampling."""

import math
from collections.abc import Sequence

import numpy as np

from driftbayes.models import UNLABELLED

from . import constants as c
from . import proposals
from .hypothesis import Hypothesis, Outcome, Pins, classify, update_all
from .moments import Shape
from .rows import Blocks, standard_blocks


def evolve(
    hypotheses: Sequence[Hypothesis],
    data: Blocks,
    dt: float,
    shapes: Sequence[Shape],
    pins: Pins,
    rng: np.random.Generator | None,
) -> tuple[list[Hypothesis], Outcome, bool]:
    """Return the hypotheses after a batch, best first; the leader's outcome; and if it was a shock.

    ``rng`` is None where ``pins`` leave nothing to propose.
    """
    parent, candidates = hypotheses[0], list(hypotheses)
    # Evidence accrues by the row, so in a small batch changes are proposed less often, and cost more.
    fullness = min(max(data.worth.sum(), 1) / c.FULL_BATCH, 1.0)
    proposer = parent if fullness == 1 else parent.child(-c.SMALL_BATCH_COST * math.log(fullness))
    if rng is not None and len(data.x) and (fullness == 1 or rng.random() < fullness):
        structure = parent.structure
        present = {
            hypothesis.dynamics
            for hypothesis in hypotheses
            if hypothesis.log_weight > -c.CONTENDER_GAP and hypothesis.structure == structure
        }
        moves = proposals.dynamics_moves(parent, pins)
        switched = (
            proposals.switch_dynamics(proposer, *moves[index]) for index in rng.permutation(len(moves))
        )
        new = (child for child in switched if child.dynamics not in present)
        candidates += [child for _, child in zip(range(c.GRID_MOVES), new, strict=False)]
        candidates += proposals.restructure(proposer, shapes, pins, rng)
    unlabelled = int(np.count_nonzero(data.worth * (data.label == UNLABELLED)))

    def weigh(candidates: list[Hypothesis]) -> list[Outcome]:
        return update_all(
            [
                Hypothesis(*one[:3], one.log_weight - proposals.complexity_penalty(one, unlabelled, fullness))
                for one in candidates
            ],
            data,
            dt,
        )

    outcomes = weigh(candidates)

    # Costly proposals wait until the batch shows that they may be needed.
    best, origin = max(zip(outcomes, candidates, strict=True), key=lambda pair: _log_weight(pair[0]))
    remedies = (
        list(proposals.shocks(origin.child(parent.log_weight - proposer.log_weight), pins))
        if best.surprised
        else []
    )
    if outcomes[0].shares_surprised and pins.share_drift is None:
        remedies += proposals.new_shares(parent, pins, data, dt)
    if data.labelled:
        remedies += _repairs(parent, pins, best.hypothesis, data)
    if remedies:
        outcomes += weigh(remedies)
    outcomes.sort(key=_log_weight, reverse=True)
    return prune([outcome.hypothesis for outcome in outcomes]), outcomes[0], best.surprised


def prune(ranked: Sequence[Hypothesis]) -> list[Hypothesis]:
    """Keep the best few, and the best of rival structures, with weights measured from the leader's."""
    kept: list[Hypothesis] = []
    seen, structures, best = set(), set(), ranked[0].log_weight
    for hypothesis in ranked:
        structure = hypothesis.structure
        if best - hypothesis.log_weight > c.BEAM_DEPTH or len(kept) == c.BEAM_WIDTH + c.RIVAL_STRUCTURES:
            break
        if (structure, hypothesis.dynamics) not in seen and (
            len(kept) < c.BEAM_WIDTH or structure not in structures
        ):
            kept.append(Hypothesis(*hypothesis[:3], hypothesis.log_weight - best))
            seen.add((structure, hypothesis.dynamics))
            structures.add(structure)
    return kept


def _log_weight(outcome: Outcome) -> float:
    return outcome.hypothesis.log_weight


def _repairs(parent: Hypothesis, pins: Pins, updated: Hypothesis, data: Blocks) -> list[Hypothesis]:
    """Propose repairs of ``parent`` if the update still contradicts most of some class's labels."""
    known = data.label != UNLABELLED
    x, labels = data.x.transpose(0, 2, 1)[known], data.label[known]
    blocks, classes = standard_blocks(x, labels), int(parent.moments.owner.max()) + 1
    predicted = classify([updated], blocks, len(x), classes, 0.0)[0].argmax(axis=0)
    if (np.bincount(labels, weights=predicted != labels) <= np.bincount(labels) / 2).all():
        return []
    membership = classify([parent.by_component()], blocks, len(x), len(parent.moments.owner), 1.0)[0]
    return list(proposals.repairs(parent, pins, x, labels, membership))
