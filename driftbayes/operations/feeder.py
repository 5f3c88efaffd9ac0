"""One stream's classifier, with what it takes to feed it files that overlap."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from driftbayes.limits import LimitError
from driftbayes.tables import Chunk, TableError

from .answers import Answers
from .copies import without_copies
from .ledger import START, Entry, Ledger, digest_labels, place_of
from .repeats import LONG_AGO, NEW, DoubtfulRows, find_repeats
from .seen import Rows, Seen, describe, id_keys, keys_of, label_keys
from .steps import Clock, Schedule, TimeStep

_ENOUGH_IDS = 20  # fewer that all differ could be the names of sensors
_MOST_HELD = 100_000  # rows of past steps that are matched at once


@dataclass(frozen=True)
class Source:
    """A file's name, how its rows fall into steps, and what the user has vouched for.

    ``unit`` is the seconds in one unit of its times, if that is known.
    """

    name: str
    schedule: Schedule
    time: str | None = None
    unit: float | None = None
    allow_gap: bool = False
    exact_repeats: bool = False


@dataclass
class Feeder:
    """Feeds steps to a classifier. Without a ``ledger``, every row is taken to be new.

    ``latest`` is the classifier's latest step, as far as the rows that it has been fed include it.
    """

    classifier: Any
    clock: Clock
    ledger: Ledger | None = None
    seen: Seen = field(default_factory=Seen)
    latest: Chunk | None = None
    repeated_rows: int = 0
    changed_rows: int = 0
    relabelled_steps: int = 0

    @property
    def started(self) -> bool:
        """Whether the classifier has had its first batch."""
        return hasattr(self.classifier, "classes_")

    def feed(self, chunks: Iterable[Chunk], source: Source) -> Iterator[Answers]:
        """Absorb a file's rows, and answer for those that are new."""
        known_until = self.clock.moment
        if self.ledger is not None and not source.exact_repeats:
            chunks = self._once(chunks, source.name)
        if self.ledger is not None and known_until is not None:
            chunks = (_past_in_order(self._placed(chunk), source.schedule, known_until) for chunk in chunks)
        steps = source.schedule.cut(chunks, source.name, source.time)
        if self.ledger is None:
            yield from (self._absorb(rows, moment, source) for rows, moment in steps)
            return
        place, searching = START, True
        held: list[TimeStep] = []  # of the past, matched together since one row proves little
        held_rows = 0
        for rows, moment in steps:
            place = place if moment is None else place_of(moment)
            while entry := self.ledger.find(place, rows):
                self._revisit(self.ledger, entry, rows[: entry.rows], source.name)
                rows, place = rows[entry.rows :], entry.digest if moment is None else place
            past = moment is not None and known_until is not None and moment < known_until
            if len(rows):
                held.append(TimeStep(rows, moment))
                held_rows += len(rows)
            if not held or (past and held_rows < _MOST_HELD):
                continue
            rows, described, searching = self._sift(held, known_until, source, searching)
            held, held_rows = [], 0
            if not len(rows):
                continue
            if moment is None and place != START and place in self.ledger and not described["id"].all():
                raise TableError(
                    f"{_where(rows, source.name)}: the file begins like one that was absorbed, "
                    "but these rows differ. Feed only rows that are new, or start a new state."
                )
            answer = self._absorb(rows, moment, source)
            place = self.ledger.append(place, rows, self.classifier.step_).digest
            self.seen.add(described, self.classifier.step_, self.classifier.label_window)
            yield answer
        if held:
            self._sift(held, known_until, source, searching)

    def knows(self, ids: NDArray[np.object_]) -> NDArray[np.bool_]:
        """Return which identifiers have been absorbed."""
        return self.seen.count(id_keys(ids)) > 0

    def add_labels(self, rows: Chunk, name: str) -> None:
        """Use labels that have come with nothing but identifiers, all of which this stream :meth:`knows`."""
        rows, recent = rows[~pd.isna(rows.labels)], self.seen.recent
        open_rows = np.flatnonzero(recent["step"] >= self.classifier.step_ - self.classifier.label_window)
        positions = pd.Series(open_rows, index=recent["id"][open_rows])
        keys, repeated = id_keys(np.asarray(rows.ids)), positions.index.duplicated(keep=False)
        if (unclear := np.isin(keys, positions.index[repeated])).any():
            raise TableError(
                f"{_where(rows[unclear][:1], name)}: several recent rows have this identifier. Send the "
                "label with the rest of its row."
            )
        self._relabel(rows, positions[~repeated].reindex(keys, fill_value=LONG_AGO).to_numpy(), name)

    def _once(self, chunks: Iterable[Chunk], name: str) -> Iterator[Chunk]:
        ids = self.seen.recent["id"]
        unique_ids = len(ids) >= _ENOUGH_IDS and bool(ids.all()) and self.seen.ids_are_unique
        for chunk, copies in without_copies(chunks, name, unique_ids):
            self.repeated_rows += copies
            if len(chunk):
                yield chunk

    def _placed(self, chunk: Chunk) -> Chunk:
        """Move new rows to the second pass of an hour that repeats, if an earlier file has had the first."""
        recent = self.seen.recent
        if chunk.second_pass is None or not chunk.second_pass.any():
            return chunk
        rows = describe(chunk, by_id=True)
        known = np.isin(rows["content"], recent["content"]) | (self.seen.count(keys_of(rows)) > 0)
        passed = (chunk.second_pass > 0) & (rows["time"] <= np.nanmax(recent["time"], initial=-np.inf))
        shift = chunk.second_pass * np.logical_or.accumulate(passed & ~known)
        return replace(chunk, times=rows["time"] + shift, offsets=np.asarray(chunk.offsets) - shift)

    def _sift(
        self, steps: list[TimeStep], known_until: float | None, source: Source, searching: bool
    ) -> tuple[Chunk, Rows, bool]:
        """Pass over the rows that were absorbed before. Return the others, and whether to search on."""
        rows = Chunk.join([step.rows for step in steps])
        described = describe(rows, by_id=not source.exact_repeats)
        described["moment"] = np.concatenate([np.full(len(step.rows), step.moment or 0.0) for step in steps])
        found = np.full(len(rows), NEW)
        try:
            if len(self.seen.recent) and (searching or self.seen.count(keys_of(described)).any()):
                if rows.ids is not None and rows.times is None and not source.exact_repeats:
                    self._refuse_another_case(rows.ids[self.seen.count(described["id"]) == 0][:100])
                found = find_repeats(described, self.seen, known_until, source.exact_repeats)
        except DoubtfulRows as doubt:
            raise TableError(
                f"{_where(rows, source.name)}: these rows have {doubt}, so they might count twice. Leave out "
                "any that were sent before; to correct the latest run, first take it back with driftbayes "
                "undo. If they are all new, give --exact-repeats."
            ) from None
        new, moment = found == NEW, steps[-1].moment
        if known_until is not None and (early := new & (described["moment"] < known_until)).any():
            raise TableError(
                f"{_where(rows[early], source.name)}: time runs backwards. These rows are before the state's "
                "latest step, and are not rows that it has seen. Remove them, or start a new state. If the "
                "latest run had a wrong date, take it back with: driftbayes undo"
            )
        if not new.all():
            then = self.seen.recent[found[found >= 0]]
            self.repeated_rows += int(np.count_nonzero(~new))
            self.changed_rows += int(np.count_nonzero(then["content"] != described["content"][found >= 0]))
            if (in_latest := then["step"] == self.classifier.step_).any():
                self.latest = rows[found >= 0][in_latest]
            self._relabel(rows[~new], found[~new], source.name)
        # Without times, an overlap is at the start of a file, and the search for it is the costly part.
        return rows[new], described[new], moment is not None or not new.all()

    def _refuse_another_case(self, unknown_ids: NDArray[np.object_]) -> None:
        for recase in (str.upper, str.lower, str.capitalize):
            if 2 * self.seen.count(id_keys(map(recase, unknown_ids))).sum() > len(unknown_ids):
                raise DoubtfulRows("the identifiers of rows that were absorbed before, in another case")

    def _absorb(self, rows: Chunk, moment: float | None, source: Source) -> Answers:
        if moment is not None and not source.allow_gap:
            self._check_gap(rows, moment, source)
        clock, dt = self.clock.advance(moment)
        known = self.classifier.classes_.tolist() if self.started else []
        X = rows.X if self.started and rows.categories is None else rows.frame
        with naming_the_rows(rows, source.name, first=not self.started):
            probabilities = self.classifier.update(X, given_labels(rows), dt)
        self.clock, self.latest = clock, rows
        classes = self.classifier.classes_.tolist()
        _mention_new_classes(known, classes, self.classifier.step_)
        return Answers.of_step(rows, self.classifier.step_, probabilities, classes)

    def _check_gap(self, rows: Chunk, moment: float, source: Source) -> None:
        """A state could never go back from a mistyped year, so it refuses one. A single run only warns."""
        if leap := self.clock.describe_leap(moment, source.unit and source.unit * source.schedule.length):
            text = (
                f"{_where(rows, source.name)}: this is {leap} after the step before it. Correct the time, or "
                "its --time-format. If it is right, confirm it with --allow-gap."
            )
            if self.ledger is not None:
                raise TableError(text)
            warnings.warn(text, stacklevel=2)

    def _revisit(self, ledger: Ledger, entry: Entry, rows: Chunk, name: str) -> None:
        """Pass over a step that has come again exactly, but use any labels that it has gained."""
        self.repeated_rows += len(rows)
        if entry.step == self.classifier.step_:
            self.latest = rows
        if (labels := digest_labels(rows)) != entry.labels and given_labels(rows) is not None:
            positions = np.flatnonzero(self.seen.recent["step"] == entry.step)
            self._relabel(rows, positions if len(positions) else np.full(len(rows), LONG_AGO), name)
            ledger.record(entry._replace(labels=labels))

    def _relabel(self, rows: Chunk, found: NDArray[np.int64], name: str) -> None:
        """Give the classifier the labels that are new to the recent rows at ``found``."""
        recent, labels, window = self.seen.recent, label_keys(rows.labels), self.classifier.label_window
        fresh = (labels != 0) & ((found < 0) | (labels != recent["label"][np.maximum(found, 0)]))
        # Of several labels for one row the last counts, or a list with a correction would flip it each night.
        fresh &= (found < 0) | ~pd.Index(np.where(labels != 0, found, NEW)).duplicated(keep="last")
        steps = np.where(found < 0, -np.inf, recent["step"][np.maximum(found, 0)])
        late = fresh & (steps < self.classifier.step_ - window)
        if late.any():
            text = f"labels that are more than {window} steps late are not used."
            warnings.warn(f"{_where(rows[late], name)}: {text}", stacklevel=2)
        for step in np.unique(steps[fresh & ~late]).astype(int).tolist():
            chosen, known = fresh & (steps == step), self.classifier.classes_.tolist()
            with naming_the_rows(rows[chosen], name, first=False):
                positions = recent["position"][found[chosen]]
                self.classifier.add_labels(rows.labels[chosen], step=step, rows=positions)
            _mention_new_classes(known, self.classifier.classes_.tolist(), step)
            self.relabelled_steps += 1
        recent["label"][found[fresh & (found >= 0)]] = labels[fresh & (found >= 0)]


def _past_in_order(chunk: Chunk, schedule: Schedule, known_until: float) -> Chunk:
    """Rows that come again may do so in any order. New rows keep theirs, so that a wrong time is noticed."""
    moments = schedule.moments(chunk)
    order = np.where(moments <= known_until, moments, np.inf)
    return chunk if (order[1:] >= order[:-1]).all() else chunk[np.argsort(order, kind="stable")]


def given_labels(rows: Chunk) -> NDArray[np.object_] | None:
    """Return the rows' labels, or None if they have none."""
    return None if pd.isna(rows.labels).all() else rows.labels


@contextmanager
def naming_the_rows(rows: Chunk, name: str, *, first: bool) -> Iterator[None]:
    """Add the file and the lines to an estimator's refusal of ``rows``, and check a first step's labels.

    After the first step, pass plain arrays. The reader has matched the columns by name, and scikit-learn's
    checks of a DataFrame take as long as a filtering step.
    """
    if first and len(found := set(rows.labels.tolist()) - {None}) < 2:
        problem = f"only one class, {found.pop()!r}" if found else "no labelled rows"
        raise TableError(
            f"{_where(rows, name)}: the first step has {problem}. It needs labelled rows of at least two "
            "classes: label some, or make the steps longer with --batch-size or --every."
        )
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "X does not have valid feature names")
            yield
    except ValueError as error:
        kind = LimitError if isinstance(error, LimitError) else TableError
        raise kind(f"{_where(rows, name)}: {error}") from error


def _where(rows: Chunk, name: str) -> str:
    first, last = rows.lines.min(), rows.lines.max()
    return f"{name}, line {first}" if first == last else f"{name}, lines {first} to {last}"


def _mention_new_classes(known: list[Any], classes: list[Any], step: int) -> None:
    """A slip of the hand in a label starts a class, so each class that might be one is pointed out."""
    for position in range(len(known), len(classes)):
        label = classes[position]
        twins = [other for other in classes[:position] if str(other).casefold() == str(label).casefold()]
        if twins:
            warnings.warn(f"Step {step}: {label!r} and {twins[0]!r} are two classes.", stacklevel=2)
        elif known:
            warnings.warn(f"Step {step}: the label {label!r} starts a new class.", stacklevel=2)
