"""One stream's classifier, with what it takes to feed it files that overlap."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from driftbayes.limits import LimitError
from driftbayes.tables import Chunk, TableError

from .answers import Answers
from .ledger import START, Entry, Ledger, digest_labels, echoes, place_of
from .steps import Clock, TimeStep


@dataclass
class Feeder:
    """Feeds steps to a classifier. Without a ``ledger``, every row is taken to be new.

    ``latest`` is the classifier's latest step, if the rows that it has been fed include it.
    """

    classifier: Any
    clock: Clock
    ledger: Ledger | None = None
    latest: Chunk | None = None
    repeated_rows: int = 0
    relabelled_steps: int = 0

    @property
    def started(self) -> bool:
        """Whether the classifier has had its first batch."""
        return hasattr(self.classifier, "classes_")

    def feed(self, steps: Iterable[TimeStep], name: str) -> Iterator[Answers]:
        """Absorb the steps of the file called ``name``, and answer for the rows that are new."""
        place, tail = START, None if self.ledger is None else self.ledger.tail
        for rows, moment in steps:
            place = place if moment is None else place_of(moment)
            while self.ledger is not None and (entry := self.ledger.find(place, rows)):
                self._revisit(self.ledger, entry, rows[: entry.rows], name)
                rows, place = rows[entry.rows :], entry.digest if moment is None else place
                if entry.step == self.classifier.step_:  # the file has the latest rows in their proper place
                    tail = None
            if not len(rows):
                continue
            self._refuse_changed_past(rows, moment, place, name)
            if tail is not None and moment == self.clock.moment:
                _refuse_repeats(rows, tail, name)
            answer = self._absorb(rows, moment, name)
            if self.ledger is not None:
                place = self.ledger.append(place, rows, self.classifier.step_).digest
            yield answer

    def _absorb(self, rows: Chunk, moment: float | None, name: str) -> Answers:
        clock, dt = self.clock.advance(moment)
        known = self.classifier.classes_.tolist() if self.started else []
        with naming_the_rows(rows, name, first=not self.started):
            probabilities = self.classifier.update(
                rows.X if self.started else rows.frame, given_labels(rows), dt
            )
        self.clock, self.latest = clock, rows
        classes = self.classifier.classes_.tolist()
        _mention_new_classes(known, classes, self.classifier.step_)
        return Answers.of_step(rows, self.classifier.step_, probabilities, classes)

    def _revisit(self, ledger: Ledger, entry: Entry, rows: Chunk, name: str) -> None:
        """Pass over rows that were absorbed before, but use any labels that they have gained."""
        self.repeated_rows += len(rows)
        age, labels = self.classifier.step_ - entry.step, digest_labels(rows)
        if age == 0:
            self.latest = rows
        if labels == entry.labels or given_labels(rows) is None:
            return
        if age <= self.classifier.label_window:
            with naming_the_rows(rows, name, first=False):
                self.classifier.add_labels(rows.labels, step=entry.step)
            self.relabelled_steps += 1
        else:
            window = self.classifier.label_window
            late = f"the new labels are {age} steps late. Those more than {window} late are not used."
            warnings.warn(f"{_where(rows, name)}: {late}", stacklevel=2)
        ledger.record(entry._replace(labels=labels))

    def _refuse_changed_past(self, rows: Chunk, moment: float | None, place: int, name: str) -> None:
        if moment is not None and self.clock.moment is not None and moment < self.clock.moment:
            raise TableError(
                f"{_where(rows, name)}: time runs backwards. These rows are before the state's latest "
                "step, and are not rows that it has seen. Remove them, or start a new state."
            )
        if moment is None and place != START and self.ledger is not None and place in self.ledger:
            raise TableError(
                f"{_where(rows, name)}: the file begins like one that the state has absorbed, but these "
                "rows differ. Feed only rows that are new, or start a new state."
            )


def _refuse_repeats(rows: Chunk, tail: NDArray[np.float64], name: str) -> None:
    if echoes(rows, tail):
        raise TableError(
            f"{_where(rows, name)}: some of these rows were absorbed last time, and would count twice. "
            "The file has since been edited or rounded, or it starts elsewhere. Feed it with its numbers "
            "as they were, or only the rows that are new."
        )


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
    first, last = rows.lines[[0, -1]]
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
