"""Rows that one file holds twice. With identifiers they count once, and without them the file is refused."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pandas as pd

from driftbayes.tables import Chunk, TableError

from .chance import BY_CHANCE, NEARLY_ALL, accident_rates, agree, collisions, improbable, last_digits
from .seen import Keys, Rows, describe, digest_numbers

_LOOK_BACK = 20_000  # rows; of those before them, a stretch of 32 lines in every 8,192 is kept
_SAMPLE = 1_000  # rows from which the chance of an accident is judged
_LEAST_STRETCH = 4  # fewer rows that come twice are duplicates such as real data has


def without_copies(
    chunks: Iterable[Chunk], name: str, unique_ids: bool = False
) -> Iterator[tuple[Chunk, int]]:
    """Drop each row that has an earlier one's identifier, time and values. Yield the rest, and that count.

    ``unique_ids`` says that in earlier files each identifier stood for one row.
    """
    earlier, far = None, list[Rows]()
    for chunk in chunks:
        rows = describe(chunk, by_id=True)
        rows["position"] = chunk.lines
        rows = rows if earlier is None else np.concatenate([earlier, rows])
        start, original = len(rows) - len(chunk), _originals(rows)
        copies, labels = original < np.arange(len(rows)), chunk.labels.copy()
        for copy in np.flatnonzero(copies & (rows["label"] != 0)):
            if original[copy] >= start:
                labels[original[copy] - start] = labels[copy - start]
                rows["label"][original[copy]] = rows["label"][copy]
            elif rows["label"][copy] != rows["label"][original[copy]]:
                line, first = rows["position"][[copy, original[copy]]]
                raise TableError(f"{name}, line {line}: this is line {first} with a new label. Keep one.")
        if copies.any():
            rows, chunk = rows[~copies], replace(chunk, labels=labels)[~copies[start:]]
        lines = _pasted(np.concatenate([*far, rows]), timed=chunk.times is not None)
        if lines := lines or (_halves(rows) if earlier is None else []):
            raise TableError(
                f"{name}, line {lines[1]}: the rows from here on repeat those from line {lines[0]} on, and "
                "would count twice. Remove the copies. If they are all new readings, give --exact-repeats."
            )
        if lines := _namesakes(rows, unique_ids):
            raise TableError(
                f"{name}, line {lines[1]}: this has the identifier of line {lines[0]} but rounded or other "
                "values, so one sample would count twice. Keep one. If both are new readings, give "
                "--exact-repeats."
            )
        left, earlier = np.split(rows, [-_LOOK_BACK])
        far = [np.concatenate([*far, left[left["position"] % 8192 < 32]])]
        yield chunk, int(copies[start:].sum())


def _originals(rows: Rows) -> Keys:
    """Return the first row with each row's identifier, time and values, if an identifier is one row's own."""
    own = np.arange(len(rows))
    if not (named := rows["id"] != 0).any():
        return own
    names = rows["id"] + digest_numbers(rows["time"][:, None])
    first = np.where(named, _firsts(names ^ rows["content"]), own)
    names = names[named & (first == own)]
    # One that stands for many rows at once, such as a sensor's name, proves no copy.
    return first if len(pd.unique(names)) > max(NEARLY_ALL * len(names), 2) else own


def _namesakes(rows: Rows, unique_ids: bool) -> list[int]:
    """Return the lines of two rows that share an identifier and a time, where only one should."""
    rows = rows[rows["id"] != 0]
    names = rows["id"] + digest_numbers(rows["time"][:, None])
    if (distinct := len(pd.unique(names))) == len(rows):
        return []
    first = _firsts(names)
    later = np.flatnonzero(first < np.arange(len(rows)))
    one, other = rows["values"][first[later]], rows["values"][later]
    rounded = later[agree(one, other, last_digits(one), last_digits(other)).all(axis=1)]
    most = max(NEARLY_ALL * (len(rows) - len(rounded)), 2)
    if unique_ids or len(pd.unique(rows["id"])) > most:
        return rows["position"][[first[later[0]], later[0]]].tolist()
    # An identifier that comes back, such as a place in a tray, may have two readings at one time.
    if len(rounded) and distinct > most:
        return rows["position"][[first[rounded[0]], rounded[0]]].tolist()
    return []


def _pasted(rows: Rows, timed: bool) -> list[int]:
    """Return the lines at which a stretch of rows and its copy begin, if chance cannot explain one."""
    keys = rows["content"] ^ digest_numbers(rows["time"][:, None])
    if len(pd.unique(keys)) == len(keys):
        return []
    moves = np.flatnonzero(np.diff(keys, prepend=~keys[0]))  # a value that is held is no copy
    # Of independent draws from any distribution, a share of at most 1/e come exactly twice.
    _, first, counts = np.unique(keys[moves], return_index=True, return_counts=True)
    if improbable(np.sum(counts == 2), len(moves) // 2, 0.5):
        return rows["position"][moves[keys[moves] == keys[moves[first[counts == 2].min()]]]].tolist()
    twice = moves[(np.diff(moves, append=len(keys)) == 2) & timed]
    sample = rows[moves[: (len(moves) + 1) // 2][-_SAMPLE:]]  # which a copy has not made look repetitive
    rates = accident_rates(sample["values"], last_digits(sample["values"]))
    chance = max(float(rates.prod()), collisions(sample["content"]))
    if timed and len(sample) >= _LEAST_STRETCH:
        chance *= collisions(sample["time"])
    length = 1  # of the stretches that the keys stand for
    keys, lines = keys[moves], rows["position"][moves]
    while len(moves) ** 2 * chance**length >= BY_CHANCE or length < _LEAST_STRETCH:
        if 2 * length >= len(keys):
            return []
        keys = digest_numbers(np.column_stack([keys[:-length], keys[length:]]).astype(np.float64))
        length *= 2
    # Sorting by time puts each copy next to its original, so that a stretch is made of pairs.
    span = 2 * length
    if len(pairs := twice[:-span][twice[span:] - twice[:-span] == 2 * span]):
        return rows["position"][[pairs[0], pairs[0] + 1]].tolist()
    first = _firsts(keys)
    copies = np.flatnonzero(first < np.arange(len(keys)))
    return lines[[first[copies[0]], copies[0]]].tolist() if len(copies) else []


def _halves(rows: Rows) -> list[int]:
    """Return the lines at which the halves of ``rows`` begin, if they agree to the digits that both have."""
    first, second = np.split(rows[len(rows) % 2 :], 2)
    one, other = first["values"], second["values"]
    distinct = min(len(pd.unique(digest_numbers(half))) for half in (one, other))
    if distinct < 2 * _LEAST_STRETCH or (first["time"] != second["time"]).any():
        return []
    same = agree(one, other, last_digits(one), last_digits(other)).all()
    return [first["position"][0], second["position"][0]] if same else []


def _firsts(keys: Keys) -> Keys:
    """Return where each key first occurs."""
    _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
    return first[inverse]
