"""Which rows have come before, though they may since have been rounded, corrected, reordered or cut.

An identifier settles it. Without one, rows are matched by their values, but only if chance is no explanation
for the matches: a coarse or stuck sensor gives equal rows that are all new.
"""

from collections.abc import Callable

import numpy as np
import pandas as pd
from numpy.typing import NDArray
from scipy.special import bdtrc

from .seen import Keys, Rows, Seen, digest_numbers, keys_of

type Matches = NDArray[np.int64]
"""For each row, its position among the recent rows, or one of these:"""

NEW, LONG_AGO = -1, -2

type _Pairing = Callable[[Keys, Keys, float], Matches]
_BY_CHANCE = 1e-4  # matches less probable than this are real
_ENOUGH = 8  # rows from which a pattern can be told
_MOST_DECIMALS = 10


class DoubtfulRows(ValueError):
    """Rows could be either new or repeated. The message says why, and what to do."""


def find_repeats(
    rows: Rows, seen: Seen, latest_moment: float | None, searching: bool = True, exact: bool = False
) -> Matches:
    """Match ``rows`` with those absorbed. ``latest_moment`` is None if there is no time column.

    Unless ``searching``, they are looked at only if some key among them is known. With ``exact``, a row may
    have been rounded, but not corrected.
    """
    found, recent = np.full(len(rows), NEW), seen.recent
    if not len(recent) or not (searching or seen.count(keys_of(rows)).any()):
        return found
    timed = latest_moment is not None
    open_rows = np.ones(len(rows), dtype=bool)  # whose identifiers settle nothing
    if rows["id"].any():
        if seen.ids_are_unique:
            found, open_rows = _by_id(rows, seen, timed), rows["id"] == 0
        elif timed:  # the identifier of a sensor or a patient, say
            found = _pairs(_stamped(rows, "id"), _stamped(recent, "id"), unique=True)
    # Rows with an identifier that is new can only repeat rows that were absorbed without one.
    pool = np.flatnonzero(recent["id"] == 0 if not open_rows.any() else np.ones(len(recent), dtype=bool))
    chosen = np.flatnonzero((found == NEW) & (rows["moment"] <= (latest_moment or 0.0)))
    if open_rows.any() and not open_rows.all() and recent["id"].any():
        chosen = chosen[open_rows[chosen]]
    if not len(chosen):
        return found
    pool = np.setdiff1d(pool[~(recent["moment"][pool] < rows["moment"][chosen].min())], found)
    matches = _by_values(rows[chosen], recent[pool], timed, exact) if len(pool) else found[chosen]
    found[chosen[matches >= 0]] = pool[matches[matches >= 0]]

    left = np.flatnonzero(found == NEW)
    keys = keys_of(rows[left])
    known = left[(seen.count(keys) > 0) & ~np.isin(keys, keys_of(recent))]
    if timed:
        found[known[rows["moment"][known] < latest_moment]] = LONG_AGO
    elif _improbable(len(known), len(left), seen.repeated_share):
        found[known] = LONG_AGO
    return found


def _by_id(rows: Rows, seen: Seen, timed: bool) -> Matches:
    recent = seen.recent
    known = (rows["id"] != 0) & (seen.count(rows["id"]) > 0)
    if not known.any():
        return np.full(len(rows), NEW)
    positions = pd.Series(np.arange(len(recent)), index=recent["id"])
    latest = positions[~positions.index.duplicated(keep="last")].reindex(rows["id"], fill_value=LONG_AGO)
    found = np.where(known, latest.to_numpy(), NEW)
    paired = np.flatnonzero(found >= 0)
    now, then = rows["values"][paired], recent["values"][found[paired]]
    if timed:
        # Identifiers may start again each day. So a later row is the same row only if its values are.
        later = rows["time"] > np.nanmax(recent["time"], initial=-np.inf)
        if later[paired].any():
            columns = [_Column(new, old) for new, old in zip(now.T, then.T, strict=True)]
            new_keys, old_keys, chance = _view(columns)
            same = (new_keys == old_keys) & later[paired]
            later[paired[same]] = not _improbable(int(same.sum()), int(later[paired].sum()), chance)
        found[later] = NEW
    if _are_other_rows(rows[found >= 0], recent[found[found >= 0]]):
        raise DoubtfulRows(
            "these identifiers were absorbed before, with quite other values. If the rows are new and "
            "identifiers start again, give --exact-repeats. If they are corrections, leave them out"
        )
    return found


def _are_other_rows(now: Rows, then: Rows) -> bool:
    """Whether rows have nothing in common with their namesakes: neither values, nor times of their own."""
    has_values = ~np.isnan(now["values"]).all(axis=1)  # late labels may come in rows that are otherwise blank
    now, then = now[has_values], then[has_values]
    if len(now) < _ENOUGH or _mostly(now["content"] == then["content"]):
        return False
    own_times = 2 * len(np.unique(now["time"])) > len(now) and _mostly(now["time"] == then["time"])
    related = _related(now["values"], then["values"])
    return not own_times and 2 * int(related.sum()) < len(related)


def _related(now: NDArray[np.float64], then: NDArray[np.float64]) -> NDArray[np.bool_]:
    """Return which columns are mostly unchanged, or a recalibration of what they were, of those that vary."""
    now, then = np.nan_to_num(now), np.nan_to_num(then)
    varies, unchanged = np.ptp(then, axis=0) > 0, np.mean(now == then, axis=0) > 0.9
    with np.errstate(all="ignore"):
        now, then = now - now.mean(axis=0), then - then.mean(axis=0)
        correlation = (now * then).sum(axis=0) / np.sqrt((now**2).sum(axis=0) * (then**2).sum(axis=0))
    return (unchanged | (correlation > 0.98))[varies]


def _mostly(flags: NDArray[np.bool_]) -> bool:
    return bool(2 * flags.sum() > len(flags))


class _Column:
    """One column of the new rows and of the old, both rounded as the coarser of them is."""

    def __init__(self, new: NDArray[np.float64], old: NDArray[np.float64]) -> None:
        self.decimals = min(_decimals(new), _decimals(old))
        with np.errstate(over="ignore", invalid="ignore"):
            if digits := _significant_digits(new, self.decimals) or _significant_digits(old, self.decimals):
                self.new, self.old = _to_digits(new, digits), _to_digits(old, digits)
            else:
                self.new, self.old = new.round(self.decimals), old.round(self.decimals)
            both = np.nan_to_num(np.concatenate([self.new, self.old]))
            spread = np.subtract(*np.quantile(both, [0.9, 0.1]))
        grain = 10.0**-self.decimals
        self.chance = max(_collisions(self.new, self.old), grain / (spread + grain))


def _decimals(values: NDArray[np.float64]) -> int:
    """Return the decimals to which nearly all values are written. A corrected cell may have more."""
    values = values[np.abs(values) < 1e15]
    enough = 0.9 * len(values)
    return next(
        (d for d in range(_MOST_DECIMALS) if np.sum(values.round(d) == values) >= enough), _MOST_DECIMALS
    )


def _significant_digits(values: NDArray[np.float64], decimals: int) -> int | None:
    """Return the digits to which values are written, if that leaves the larger ones under ``decimals``."""
    values = np.unique(values[np.isfinite(values)][:200])
    if len(values) < 2 * _ENOUGH:
        return None
    digits = next((d for d in range(2, 9) if (_to_digits(values, d) == values).all()), None)
    return digits if digits and np.abs(values).max() > 10.0 ** (digits - decimals) else None


def _to_digits(values: NDArray[np.float64], digits: int) -> NDArray[np.float64]:
    sizes = np.abs(np.where(np.isfinite(values) & (values != 0), values, 1.0))
    decimals = np.minimum(digits - 1 - np.floor(np.log10(sizes)), 22)  # higher powers of ten are not exact
    up, down = 10.0 ** np.maximum(decimals, 0), 10.0 ** np.maximum(-decimals, 0)
    return np.round(values * up / down) * down / up


def _collisions(*sides: NDArray[np.generic]) -> float:
    """Return the chance that two rows of one side are equal."""
    counts = [np.unique(side, return_counts=True)[1] for side in sides]
    pairs = sum(len(side) * (len(side) - 1) for side in sides)
    return float(sum((count * (count - 1)).sum() for count in counts) / max(pairs, 1))


def _view(columns: list[_Column]) -> tuple[Keys, Keys, float]:
    """Return keys of the new and the old rows in these columns, and the chance that two agree by accident."""
    new = digest_numbers(np.column_stack([column.new for column in columns]))
    old = digest_numbers(np.column_stack([column.old for column in columns]))
    return new, old, max(_collisions(new, old), float(np.prod([column.chance for column in columns])))


def _by_values(rows: Rows, pool: Rows, timed: bool, exact: bool) -> Matches:
    """Compare rows in ever looser ways: whole, then rounded, then by one column, then by their place."""
    found = np.full(len(rows), NEW)
    features = [_Column(new, old) for new, old in zip(rows["values"].T, pool["values"].T, strict=True)]
    time = [_Column(rows["time"], pool["time"])] if timed and not np.isnan(pool["time"]).any() else []

    def compare(pair: _Pairing, new: Keys, old: Keys, chance: float) -> tuple[Matches, Matches]:
        """Return the positions of the matches among the rows that have none yet."""
        left, free = np.flatnonzero((found == NEW) & eligible), np.setdiff1d(np.arange(len(pool)), found)
        if not len(left) or not len(free):
            return left[:0], free[:0]
        matches = pair(new[left], old[free], chance)
        return left[matches >= 0], free[matches[matches >= 0]]

    # Features beyond those that are kept may tell apart rows that these do not.
    wider = 1e-6 if _collisions(pool["content"]) < _collisions(digest_numbers(pool["values"])) else 1.0
    eligible, rounded = np.ones(len(rows), dtype=bool), _view(features)
    views = [(rows["content"], pool["content"], rounded[2] * wider), rounded]
    if time:
        views.insert(
            0, (_stamped(rows, "content"), _stamped(pool, "content"), _view(features + time)[2] * wider)
        )
    for new, old, chance in views:
        here, there = compare(_whole_rows, new, old, max(chance, _collisions(new, old)))
        found[here] = there
    if exact:
        return found
    if time:  # a correction is no later than the row that it corrects
        eligible = rows["time"] <= pool["time"].max()
    # A column of whole numbers could be a position in a tray, which is the same every day.
    for column in time + [column for column in features if column.decimals]:
        here, there = compare(_one_column, *_view([column]))
        unsupported = len(here) and column not in time and (found == NEW).all()
        if unsupported and not _mostly(_related(rows["values"][here], pool["values"][there])):
            raise DoubtfulRows(
                "these rows agree in a column with rows that were absorbed before, and would count twice if "
                "they are corrections. Leave them out, or if they are new, give --exact-repeats"
            )
        found[here] = there
    return np.where(eligible, _by_place(found.copy(), rows, pool), found)


def _stamped(rows: Rows, field: str) -> Keys:
    return rows[field] ^ digest_numbers(rows["time"][:, None])


def _lone_matches(new: Keys, old: Keys, chance: float, level: float) -> tuple[Matches, float]:
    """Return the matches of keys that occur once, and their share of such keys, if they are no accident.

    Where accidents are common, nearly all must match, or new rows would be taken along with the old.
    """
    lone, hit = _pairs(new, old, unique=True), min(chance * len(old), 1.0)
    count, trials = int(np.sum(lone >= 0)), int(np.sum(~pd.Index(new).duplicated(keep=False)))
    if _improbable(count, trials, hit, level) and (hit < 0.05 or count > 0.8 * trials):
        return lone, count / trials
    return np.full(len(new), NEW), 0.0


def _one_column(new: Keys, old: Keys, chance: float) -> Matches:
    lone, share = _lone_matches(new, old, chance, _BY_CHANCE / 100)
    return _pairs(new, old) if share > 0.8 else lone


def _whole_rows(new: Keys, old: Keys, chance: float) -> Matches:
    """Even of coarse values, a run in the same order is telling, and so is the whole set in another."""
    found = np.full(len(new), NEW)
    for start in np.flatnonzero(old == new[0])[::-1][:200]:
        length = min(len(new), len(old) - start)
        changes = np.count_nonzero(np.diff(new[:length]))
        if chance**changes * len(old) < _BY_CHANCE and (new[:length] == old[start : start + length]).all():
            found[:length] = start + np.arange(length)
            return found
    whole_set = len(new) >= _ENOUGH and len(np.unique(new)) > 3 and np.array_equal(np.sort(new), np.sort(old))
    return _pairs(new, old) if whole_set or _lone_matches(new, old, chance, _BY_CHANCE)[1] else found


def _by_place(found: Matches, rows: Rows, pool: Rows) -> Matches:
    """Match rows that have changed in every column."""
    taken, matched = set(found.tolist()), np.flatnonzero(found >= 0)
    if len(matched) >= _ENOUGH:  # a row that stands where a missing one stood, between its old neighbours
        for row in np.flatnonzero(found == NEW).tolist():
            near = matched[np.clip(np.searchsorted(matched, row) + np.arange(-2, 2), 0, len(matched) - 1)]
            places = set((found[near] + row - near).tolist())
            if len(places) == 1 and near[0] < row < near[-1] and (place := places.pop()) not in taken:
                found[row] = place
    elif not len(matched):  # a recalibration, which keeps the order of each column's values
        for start in np.unique([0, *np.flatnonzero(pool["position"] == 0)[-50:]]).tolist():
            then = pool["values"][start : start + len(rows)]
            order = np.argsort(then, axis=0, kind="stable")
            rises = np.diff(np.take_along_axis(rows["values"][: len(then)], order, axis=0), axis=0)
            shuffled = (np.diff(order, axis=0) < 0).sum(axis=0) >= _ENOUGH
            if _mostly(shuffled & (rises >= 0).all(axis=0) & (2 * (rises > 0).sum(axis=0) > len(rises))):
                found[: len(then)] = start + np.arange(len(then))
                break
    return found


def _pairs(new: Keys, old: Keys, *, unique: bool = False) -> Matches:
    """Pair the nth row that has a key with the nth old one that has it; if ``unique``, only lone ones."""
    order, own = np.argsort(old, kind="stable"), np.argsort(new, kind="stable")
    first, end = (np.searchsorted(old[order], new, side) for side in ("left", "right"))
    nth = np.empty(len(new), dtype=np.int64)
    nth[own] = np.arange(len(new)) - np.searchsorted(new[own], new[own])
    paired = first + nth < end
    if unique:
        paired &= (end - first == 1) & ~pd.Index(new).duplicated(keep=False)
    return np.where(paired, order[np.minimum(first + nth, len(old) - 1)], NEW)


def _improbable(matches: int, trials: int, chance: float, level: float = _BY_CHANCE) -> bool:
    return matches > 0 and bool(bdtrc(matches - 1, trials, chance) < level)
