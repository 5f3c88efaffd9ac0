"""Which rows have come before. They are skipped only on proof, and a mere likeness refuses the file.

Proof is an identifier, or values that all agree with absorbed ones, to the digits that both have, beyond what
chance explains: a coarse or stuck sensor gives equal rows that are all new.
"""

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray
from scipy.spatial import KDTree

from .chance import BY_CHANCE, NEARLY_ALL, accident_rates, agree, collisions, improbable, last_digits
from .seen import Keys, Rows, Seen, digest_numbers, keys_of

type Matches = NDArray[np.int64]
"""For each row, its position among the recent rows, or one of these:"""

NEW, LONG_AGO = -1, -2

_TIME = [-1]
_FEW = 3  # among rows that say they are new, fewer equal ones are the duplicates that real data has
_ENOUGH = 8  # rows from which a pattern can be told
_RARE = 1e-3  # a chance that a row agrees with any old one
_SELDOM = 0.2  # of rows have the values of an earlier one
_MOST_STARTS = 200  # the latest places at which an overlap is tried, which bounds the work on coarse data


class DoubtfulRows(ValueError):
    """Rows could be either new or repeated. The message says what they have in common with old ones."""


def find_repeats(rows: Rows, seen: Seen, latest_moment: float | None, exact: bool = False) -> Matches:
    """Match ``rows`` with those absorbed. With ``exact``, any that only resemble old ones are new."""
    recent, timed = seen.recent, latest_moment is not None
    later = timed & (rows["time"] > np.nan_to_num(recent["time"], nan=np.inf).max())
    past = rows["moment"] < (latest_moment or 0.0)
    found = _by_id(rows, seen, later, timed) if rows["id"].any() else np.full(len(rows), NEW)
    keys = keys_of(rows)
    old = (found == NEW) & (rows["id"] == 0) & (seen.count(keys) > 0) & ~np.isin(keys, keys_of(recent))
    found[old & (past if timed else improbable(old.sum(), len(old), seen.repeated_share))] = LONG_AGO

    if not exact:
        ahead = (found == NEW) & (rows["moment"] > (latest_moment or 0.0))
        _refuse_other_times(np.unique(rows["content"][ahead]), recent["content"])
    chosen = np.flatnonzero((found == NEW) & (rows["moment"] <= (latest_moment or 0.0)))
    too_early = recent["moment"] < rows["moment"][chosen].min(initial=np.inf)
    pool = np.setdiff1d(np.flatnonzero(~too_early), found)
    if not len(chosen) or not len(pool):
        return found
    comparison = _Comparison(rows[chosen], recent[pool], timed)
    # A later time or a new identifier says that a row is new. If its values say otherwise, neither wins.
    said_new = (later | ((rows["id"] != 0) & seen.ids_are_unique & recent["id"][pool].all()))[chosen]
    matches = np.where(said_new, NEW, comparison.proven(past[chosen]))
    if not exact and len(left := np.flatnonzero(matches == NEW)):
        comparison.refuse_likeness(left, said_new[left].all(), later[chosen][left].all())
        if (matches >= 0).any():
            comparison.refuse_corrections(left[~said_new[left]][:_MOST_STARTS])
    found[chosen[matches >= 0]] = pool[matches[matches >= 0]]
    return found


def _refuse_other_times(new: Keys, old: Keys) -> None:
    """Refuse a later step that has only old values, although values have seldom come twice before."""
    if len(new) >= _FEW and new[0] in old and np.isin(new, old).all():
        repeated_share = 1 - (len(np.unique(old)) - 1) / len(old)
        if improbable(len(new), len(new), repeated_share) and repeated_share < _SELDOM:
            raise DoubtfulRows("the values of rows that were absorbed before, but later times")


def _by_id(rows: Rows, seen: Seen, later: NDArray[np.bool_], timed: bool) -> Matches:
    """Match identifiers, if the values bear them out. Those that repeat, such as a sensor's, need a time."""
    recent, unique = seen.recent, seen.ids_are_unique
    new, old = (one["id"] ^ (0 if unique else digest_numbers(one["time"][:, None])) for one in (rows, recent))
    positions = pd.Series(np.arange(len(old)), index=old)
    positions = positions[~positions.index.duplicated("last" if unique else False)]
    found = positions.reindex(new, fill_value=NEW).to_numpy(copy=True)
    if unique:
        found[(found == NEW) & ~later & (seen.count(new) > 0)] = LONG_AGO
    else:
        found[pd.Index(new).duplicated(keep=False) | (not timed)] = NEW
    found[rows["id"] == 0] = NEW
    # Late labels may come in rows that are otherwise blank.
    if len(here := np.flatnonzero((found >= 0) & ~np.isnan(rows["values"]).all(axis=1))):
        comparison = _Comparison(rows[here], recent, timed)
        agreed = comparison.agree(np.arange(len(here)), found[here])
        # Identifiers may start again each day. So later rows are the same rows only if all their values are.
        same = agreed[later[here], :-1].all(axis=1)
        if not (same.all() and improbable(len(same), len(same), comparison.chance(comparison.features))):
            found[later] = NEW
        unchanged = agreed[~later[here]].sum(axis=0) >= NEARLY_ALL * np.sum(~later[here])
        own_times = unchanged[-1] and comparison.rates[-1] < 1 / _ENOUGH
        varying = unchanged[:-1][comparison.rates[:-1] < 1]
        # Any number of columns may be fixed for a place in a tray, so those that agree outvote no other.
        if not varying.all() and not own_times:
            raise DoubtfulRows("the identifiers of rows that were absorbed before, but other values")
    return found


class _Comparison:
    """New rows beside old ones: the features that are kept, and then the time."""

    def __init__(self, rows: Rows, pool: Rows, timed: bool) -> None:
        self._rows, self._pool = rows, pool
        # Where the kept features do not tell rows apart, the digest of all features stands for them.
        told = len(np.unique(digest_numbers(pool["values"]))) >= NEARLY_ALL * len(np.unique(pool["content"]))
        field = "values" if told else "content"
        self._new, self._old = (np.column_stack([one[field], one["time"]]) for one in (rows, pool))
        self._new_unit, self._old_unit = last_digits(self._new), last_digits(self._old)
        self._new_unit[:, -1] = self._old_unit[:, -1] = 4 * np.spacing(np.abs(rows["time"]).max() + 1)
        units = np.maximum(self._old_unit, np.median(self._new_unit, axis=0))
        self.rates = np.maximum(accident_rates(self._old, units), [*map(collisions, self._new.T)])
        self.features = list(range(len(self.rates) - 1))
        self._timed = timed and not np.isnan(pool["time"]).any()
        self._views = [self.features + _TIME, self.features] if self._timed else [self.features]
        known = self._timed and len(rows) + len(pool) >= _ENOUGH
        self.rates[-1] = collisions(rows["time"], pool["time"]) if known else 1.0

    def agree(self, here: Matches | int, there: Matches) -> NDArray[np.bool_]:
        """Return the cells in which one row could be the other, rounded or with digits cut off."""
        return agree(self._new[here], self._old[there], self._new_unit[here], self._old_unit[there])

    def chance(self, columns: list[int]) -> float:
        """Return the chance that two rows agree in all of ``columns`` by accident."""
        ties = collisions(digest_numbers(self._new[:, columns]), digest_numbers(self._old[:, columns]))
        return max(float(self.rates[columns].prod()), ties)

    def proven(self, past: NDArray[np.bool_]) -> Matches:
        """Return the matches that are no accident. Rows of ``past`` steps cannot be new, so any will do."""
        found, everything = np.full(len(past), NEW), np.arange(len(past))
        for columns in self._views:
            if not len(matches := self._overlap(everything, columns)):
                twins, accident = self._twins(everything, columns), self.chance(columns) * len(self._old)
                # If every row has a twin of its own, they vouch for one another.
                together = len(set(twins) - {NEW}) == len(twins) and accident < _RARE
                sure = past | (accident ** (len(twins) if together else 1) < BY_CHANCE)
                matches = np.where(sure, twins, NEW)
            if not self._timed:  # old rows come before new ones
                matches = matches[np.logical_and.accumulate((matches >= 0) | past[: len(matches)])]
            head = found[: len(matches)]
            head[head == NEW] = matches[head == NEW]
        return found

    def refuse_likeness(self, here: Matches, said_new: bool, later: bool) -> None:
        """Refuse the rows at ``here`` if they have more in common with old ones than chance explains."""
        least = _FEW if later else min(_FEW, len(here)) if said_new else 1
        starts = np.flatnonzero(np.diff(self._pool["step"], prepend=-1))
        contents = self._rows["content"][here]
        step_sums = np.add.reduceat(self._pool["content"], starts)
        shuffled = contents.sum() in step_sums and len(np.unique(contents)) >= _ENOUGH
        if shuffled or any(self._alike(here, view, least) for view in self._views):
            renamed = ", but other times or identifiers" if said_new else ""
            raise DoubtfulRows(f"the values of rows that were absorbed before{renamed}")
        # A column of whole numbers could be a position in a tray, which is the same every day.
        measured = [[column] for column in self.features if (np.nan_to_num(self._old[:, column]) % 1).any()]
        if not said_new and any(self._alike(here, column, 1) for column in [*measured, _TIME]):
            raise DoubtfulRows("the times, or some of the values, of rows that were absorbed before")
        if not said_new and 2 * sum(self._rescaled(here, one) for one in self.features) > len(self.features):
            raise DoubtfulRows("values that rise and fall just as some that were absorbed before")

    def refuse_corrections(self, here: Matches) -> None:
        """Among rows that came before, refuse any other that agrees with an old one in most of its values."""
        for row in here.tolist():
            same = self.agree(row, np.arange(len(self._old)))[:, self.features]
            chances = np.where(same, self.rates[self.features], 1.0).prod(axis=1)
            if (chances * 2 ** len(self.features) * len(here) * len(self._old) < BY_CHANCE).any():
                raise DoubtfulRows("some of the values of rows that were absorbed before")

    def _alike(self, here: Matches, columns: list[int], least: int) -> bool:
        hits = self._twins(here, columns) >= 0
        if len(self._overlap(here, columns)) >= least:
            return True
        streak = here[hits & (np.cumsum(~hits) == np.bincount(np.cumsum(~hits), hits).argmax())]
        distinct = len(np.unique(digest_numbers(self._new[streak][:, columns])))
        accident = min(self.chance(columns) * len(self._old), 1.0)
        return distinct >= least and len(here) * accident**distinct < BY_CHANCE

    def _overlap(self, here: Matches, columns: list[int]) -> Matches:
        """Return the old rows that these begin with, in the same order, up to the end of either."""
        keys, chance = digest_numbers(self._new[here][:, columns]), self.chance(columns)
        moved = np.diff(keys, prepend=keys[1] if len(keys) > 1 else 0) != 0  # a held value says nothing more
        starts = np.flatnonzero(self.agree(here[0], np.arange(len(self._old)))[:, columns].all(axis=1))
        for start in starts[::-1][:_MOST_STARTS]:
            there = np.arange(start, min(start + len(here), len(self._old)))
            same = self.agree(here[: len(there)], there)[:, columns].all(axis=1)
            telling = same[moved[: len(there)]]
            is_proof = improbable(telling.sum(), len(telling), chance, len(self._old))
            if same[-1] and same.mean() >= NEARLY_ALL and is_proof:
                return there
        return here[:0]

    def _twins(self, here: Matches, columns: list[int]) -> Matches:
        """Return the nearest old row to each, if the two agree."""
        scale = np.maximum(self._new_unit.max(axis=0), self._old_unit.max(axis=0))
        new, old = (np.nan_to_num(one / scale, nan=1e30)[:, columns] for one in (self._new[here], self._old))
        distinct, first = np.unique(old, axis=0, return_index=True)
        nearest = KDTree(distinct).query(new, p=np.inf, distance_upper_bound=1.5)[1]
        there = first[np.minimum(nearest, len(first) - 1)]
        return np.where(self.agree(here, there)[:, columns].all(axis=1), there, NEW)

    def _rescaled(self, here: Matches, column: int) -> bool:
        """Whether the first values have the order of a stretch of old ones, and that is no trend or cycle."""
        new = self._new[here[: min(3 * _ENOUGH, len(self._old))], column]
        turns = np.count_nonzero(np.diff(np.diff(new) > 0))
        stretches = sliding_window_view(self._old[:, column], len(new))[:, np.argsort(new)]
        rises = np.diff(stretches)[:, np.diff(np.sort(new)) > 0]
        return bool(turns >= _ENOUGH and ((rises >= 0).all(1) & ((rises > 0).sum(1) > 2 * _ENOUGH)).any())
