"""What each account answers for rows of the first batch to which it was not fitted."""

from collections.abc import Collection

import numpy as np

from .. import mixture
from ..mixture import Pins, View
from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from . import members
from .boundary import Boundary
from .learners import Fit, Learners
from .memory import Frame, Memory
from .weighing import given

# The classifier that each account comes to while nothing has drifted.
_CLASSIFIER_OF = {
    "tracker": "still",  # its components can follow curved classes, as one Gaussian cannot
    "settled": "wandering",
    "rescaled": "still",
    "shares": "still",
    "rescaled_forest": "forest",
}


def answers(
    accounts: Collection[str],
    learners: Learners,
    by_forest: Array,
    view: View,
    pins: Pins,
    fit: Fit | None,
    rng: np.random.Generator,
) -> tuple[dict[str, Array], Codes]:
    """Return probabilities of shape (row, class) by cross-validation, and those rows' labels.

    The trees need no folds: ``by_forest`` has their answers for the rows that each left out. A class of one
    row is never held out. A frozen estimator may have been trained on these very rows, so if it beats every
    other account it is given the answers of the best of them.
    """
    X, labels = learners.memory.x, learners.memory.label
    x, order = view.standardise(X), rng.permutation(len(X))
    order = order[np.bincount(labels)[labels[order]] > 1][: c.HELD_OUT_ROWS]
    order = order[np.argsort(labels[order], kind="stable")]
    classifiers = {account: _CLASSIFIER_OF.get(account, account) for account in accounts}
    found = {name: np.zeros((len(X), labels.max() + 1)) for name in classifiers.values()}
    found["forest"] = by_forest
    for held in (order[fold :: c.FOLDS] for fold in range(min(c.FOLDS, len(order)))):
        rest = np.setdiff1d(np.arange(len(X)), held)
        memory = Memory.empty(x.shape[1]).joined(x[rest], labels[rest], 0.0, Frame.identity(x.shape[1]), rng)
        boundary = Boundary.fit(memory.x, memory.label)
        found["still"][held] = members.reweighted(boundary.probabilities(x[held]), memory.ratios)
        for name in c.FILTERS.keys() & found.keys():
            fitted = members.fit_filter(name, pins, memory.x, memory.label)
            found[name][held] = members.reweighted(mixture.answers(fitted, x[held], 0.0), memory.ratios)
        if fit is not None:
            try:
                found["estimator"][held] = fit(X[rest], labels[rest])(X[held])
            except ValueError as error:
                fit.excuse(error)
                found["estimator"][held] = by_forest[held]
    votes, truth = {account: found[name][order] for account, name in classifiers.items()}, labels[order]
    if fit is not None and fit.frozen and len(truth):
        scores = {account: np.log(given(vote, truth)).mean() for account, vote in votes.items()}
        rival = max((account for account in votes if account != "estimator"), key=scores.__getitem__)
        if scores["estimator"] > scores[rival]:
            votes["estimator"] = votes[rival]
    return votes, truth
