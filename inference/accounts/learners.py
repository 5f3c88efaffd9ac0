"""The accounts that learn from many rows and all the columns: two forests, and the user's classifier.

Each is a function of the remembered rows alone, and is fitted when it is first asked. So a checkpoint holds
only those rows.
"""

from collections.abc import Callable, Collection, Hashable
from dataclasses import dataclass, field, replace
from typing import Protocol

import numpy as np

from ..mixture import View
from ..mixture.constants import FAR
from ..mixture.moments import Codes
from ..numerics.arrays import Array
from . import constants as c
from .forest import Forest
from .memory import Frame, Memory
from .weighing import given

ACCOUNTS = ("forest", "rescaled_forest", "estimator")

type Classify = Callable[[Array], Array]
"""From rows to probabilities of shape (row, class)."""


class Fit(Protocol):
    """The user's classifier. It, and what it returns, raise ``ValueError`` for rows that they cannot take."""

    @property
    def frozen(self) -> bool:
        """Whether it was fitted beforehand, to rows that are not known, and learns nothing here."""

    @property
    def version(self) -> Hashable:
        """A value that changes whenever the same rows would give another fit."""

    def __call__(self, X: Array, codes: Codes) -> Classify:
        """Fit to rows in the data's units, with labels of every class."""

    def excuse(self, error: ValueError) -> None:
        """Tell the user that it has failed, and that the forest answers in its place."""


@dataclass(frozen=True)
class Learners:
    """Labelled rows in the data's units, and what has been fitted to them."""

    units: Frame  # a centre and a scale for each column, in which the memory's frames are given
    memory: Memory
    key: int  # of the trees' random choices
    least: int = 2  # rows that a node needs to be split
    _fitted: dict[Hashable, Classify] = field(default_factory=dict, init=False, compare=False, repr=False)

    @classmethod
    def empty(cls, X: Array, view: View, key: int) -> "Learners":
        """Take the units of the tracked columns from ``view``, and the others' from the rows ``X``."""
        present = np.clip(np.nan_to_num(X), -FAR, FAR) if len(X) else np.zeros((1, X.shape[1]))
        centre, spread = np.median(present, axis=0), np.ptp(present, axis=0) / 4
        scale = np.where(spread > 0, spread, np.where(centre != 0, np.abs(centre), 1.0))
        centre[view.columns], scale[view.columns] = view.centre, view.scale
        return cls(Frame(centre, scale), Memory.empty(X.shape[1]), key)

    def standardise(self, X: Array) -> Array:
        return np.clip(self.units.into(X), -FAR, FAR)

    def joined(
        self, X: Array, labels: Codes, time: float, frame: Frame, rng: np.random.Generator
    ) -> "Learners":
        """Add a batch's labelled rows."""
        wanted = max(c.LEARNER_ROWS, len(X), len(self.memory.x))
        most = max(min(wanted, c.LEARNER_VALUES // X.shape[1]), c.MEMORY_ROWS)
        return replace(self, memory=self.memory.joined(X, labels, time, frame, rng, most))

    def votes(self, accounts: Collection[str], frame: Frame, X: Array, fit: Fit | None) -> dict[str, Array]:
        """Return the probabilities, of shape (row, class), for rows of a batch in this ``frame``."""
        x = self.standardise(X)
        found = {}
        for name in (name for name in ACCOUNTS if name in accounts):
            if name == "estimator":
                assert fit is not None
                try:
                    odds = self.estimator(fit)(X) * (1.0 if fit.frozen else self.memory.ratios)
                except ValueError as error:
                    fit.excuse(error)
                    odds = self._forest_odds("forest", x)
            else:
                odds = self._forest_odds(name, x if name == "forest" else frame.into(x))
            found[name] = odds / odds.sum(axis=1, keepdims=True)
        return found

    def estimator(self, fit: Fit) -> Classify:
        """Return the user's classifier, fitted to the remembered rows."""
        key = ("estimator", fit.version)
        if key not in self._fitted:
            for outdated in self._fitted.keys() - set(ACCOUNTS):
                del self._fitted[outdated]
            self._fitted[key] = fit(self.memory.x, self.memory.label)
        return self._fitted[key]

    def grow(self, rescaled: bool = False) -> Forest:
        """Grow a forest on the remembered rows, if ``rescaled`` each in the frame of its own batch."""
        memory, x = self.memory, self.standardise(self.memory.x)
        splits = int(np.ceil(c.SPLITS * np.sqrt(x.shape[1])))
        chances = c.IN_BAG * _recency(memory.time[-1] - memory.time[memory.batch])
        return Forest.grow(
            memory.frames.into(x) if rescaled else x, memory.label, chances, self.key, splits, self.least
        )

    def smoothed(self) -> tuple["Learners", Array]:
        """Stop the trees early if that suits held-out rows clearly better. Return their answers too."""
        x, trials = self.standardise(self.memory.x), []
        for step, least in enumerate(c.NODE_ROWS):
            learners = replace(self, least=least)
            answers = learners.grow().probabilities(x, held_out=True)
            loss = -np.log(given(answers, self.memory.label)).mean() * c.SMOOTHING_GAIN**step
            trials.append((loss, learners, answers))
        return min(trials, key=lambda trial: trial[0])[1:]

    def _forest_odds(self, name: str, x: Array) -> Array:
        if name not in self._fitted:
            self._fitted[name] = self.grow(name == "rescaled_forest").probabilities
        return self._fitted[name](x) * self.memory.ratios


def _recency(ages: Array) -> Array:
    """Return chances that fall with age, scaled so that a tree has neither too few rows nor too many."""
    chances = (1 + ages / c.FOREST_MEMORY) ** -2.0
    least, most = c.TREE_ROWS
    while chances.sum() < 0.99 * min(least, len(ages)):
        chances = np.minimum(1.25 * chances, 1.0)
    return chances * min(most / chances.sum(), 1.0)
