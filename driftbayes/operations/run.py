"""One run of ``driftbayes classify``: from a table's rows to a state and an output."""

import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from datetime import datetime, timedelta
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from driftbayes.limits import LimitError
from driftbayes.parallel import map_in_order, starting_workers
from driftbayes.tables import Chunk, TableError, TableReader, prediction_frame, with_carried, write_table

from .answers import Answers
from .feeder import Feeder, Source
from .journal import holds_data
from .state import ONLY_STREAM, RunState
from .steps import Schedule

_ROWS_PER_APPEND = 50_000


@dataclass
class Run:
    """Classifies the rows of ``reader`` that are new to ``state``, and counts what it did.

    ``show`` is told the share of the work that is done, if that is known, and a note.
    """

    reader: TableReader
    schedule: Schedule
    state: RunState
    show: Callable[[float | None, str], None]
    allow_gap: bool = False
    exact_repeats: bool = False
    rows: int = 0
    steps: int = 0
    predicted: Counter[str] = field(default_factory=Counter)
    failures: dict[str, str] = field(default_factory=dict)

    def classify(self, out: Path | None, workers: int | None = None, scheduler: str | None = None) -> None:
        """Do the run. If the input is bad, the state and ``out`` stay as they were."""
        state, many = self.state, self.reader.columns.stream is not None
        if not state.record.columns:  # no run has used this state before
            if state.feeders and holds_data(out):
                raise TableError(
                    f"{state.path} was saved from Python, so it has no record of the lines in {out} and "
                    "cannot add to them. Choose another --out."
                )
            state.record.columns += [*self._leading(None, None, None, None, None), "predicted"]
        if state.feeders and (added := sorted(set(self.reader.categorical) - set(state.categorical))):
            raise TableError(f"{state.path} was started with {added[0]!r} as a number, not as --categorical.")
        self._continue_the_time_line()
        if out is None and self.reader.progress is None and not many and not self.reader.labels_alone:
            self._answer_a_pipe()
            return
        try:
            if self.reader.labels_alone:
                self._late_labels()
            elif many:
                self._many_streams(workers, scheduler)
            else:
                self._one_stream()
        except (TableError, LimitError):
            state.roll_back()
            raise
        state.deliver(out)

    def _continue_the_time_line(self) -> None:
        """Have the reader give times as it gave those that the state has absorbed."""
        state, times = self.state, self.reader.times
        moments = [one.clock.moment for one in state.feeders.values() if one.clock.moment is not None]
        if state.adopting_zone and times.zone is not None and moments:
            seconds = min(abs(self.schedule.time_of(max(moments))), 9e9)
            latest = datetime(1970, 1, 1) + timedelta(seconds=seconds)
            state.record.time_shift = (times.zone.utcoffset(latest) or timedelta()).total_seconds()
        times.shift = state.record.time_shift
        times.dates_wanted = False if state.record.plain_times else None

    def _source(self) -> Source:
        """Describe the input, once its first chunk has been read."""
        time, unit = self.reader.columns.time, self.reader.times.unit
        return Source(self.reader.name, self.schedule, time, unit, self.allow_gap, self.exact_repeats)

    def _late_labels(self) -> None:
        """Give each label to the one stream that has absorbed its identifier."""
        if not (chunks := list(self.reader)):
            return
        rows, feeders = Chunk.join(chunks), self.state.feeders
        ids = np.asarray(rows.ids)
        named = np.full(len(rows), "", dtype=object) if rows.streams is None else rows.streams
        owned = {name: one.knows(ids) & ((named == name) | (named == "")) for name, one in feeders.items()}
        owners = np.sum(list(owned.values()), axis=0)
        if (owners != 1).any():
            row = int(np.argmax(owners != 1))
            problem = "is in several streams. Add the stream's column"
            if not owners[row]:
                problem = "is not one that the state knows. Correct it, or send the row with its features"
            where = f"{self.reader.name}, line {rows.lines[row]}"
            raise TableError(f"{where}: the identifier {ids[row]!r} {problem}.")
        for name, chosen in owned.items():
            if chosen.any():
                feeders[name].add_labels(rows[chosen], self.reader.name)

    def _answers(self, chunks: Iterator[Chunk]) -> Iterator[Answers]:
        feeder = self.state.feeder(ONLY_STREAM)
        if (first := next(chunks, None)) is None:
            return
        for answer in feeder.feed(chain([first], chunks), self._source()):
            self.state.feeders[ONLY_STREAM] = feeder
            self.show(self.reader.progress and self.reader.progress(), f"step {feeder.classifier.step_:,}")
            yield answer

    def _one_stream(self) -> None:
        waiting: list[Answers] = []
        rows = 0
        for answer in self._answers(self.schedule.read(self.reader)):
            waiting.append(answer)
            rows += len(answer)
            due = self.state.due
            if due or rows >= _ROWS_PER_APPEND:
                self.state.journal.append(self._lines(waiting))
                waiting, rows = [], 0
            if due:
                self.state.save()
        if waiting:
            self.state.journal.append(self._lines(waiting))

    def _answer_a_pipe(self) -> None:
        """Print each step's lines at once. They cannot be taken back, so nothing is rolled back either."""
        state = self.state
        if state.journal.sync():
            raise TableError(f"{state.path} has a killed run's undelivered answers. Run again with --out.")

        def chunks() -> Iterator[Chunk]:
            for chunk in self.schedule.read(self.reader):
                answered = state.record.rows
                yield chunk
                if state.record.rows > answered:  # the wait may be long, and a pipe cannot be read again
                    state.save()

        def tables() -> Iterator[pa.Table]:
            header = None
            for answer in self._answers(chunks()):
                known = len(state.record.columns)
                table = state.journal.admit(self._lines([answer]))
                if header is not None and table.num_columns > known:
                    text = "The header is already written, so the new class gets no column without --out."
                    warnings.warn(text, stacklevel=1)
                header = header or table.column_names
                yield table.select(header)
            if header is None:
                yield state.journal.schema.empty_table()

        try:
            write_table(tables(), None)
        except (TableError, LimitError):
            state.save()
            state.finish()
            raise
        state.save()
        state.finish()

    def _many_streams(self, workers: int | None, scheduler: str | None) -> None:
        chunks = self.schedule.read(self.reader)
        if (first := next(chunks, None)) is None:
            return
        local_jobs = len(pd.unique(first.streams)) if scheduler is None else 0
        with starting_workers([self.state.feeder(ONLY_STREAM), _follow], local_jobs, workers):
            table = Chunk.join([first, *chunks])
        positions = pd.Series(table.streams).groupby(table.streams, sort=False).indices
        self.failures = dict(self.reader.faults)
        names = [name for name in pd.unique(table.streams) if name not in self.failures]
        results: Iterator[tuple[Feeder, Answers | None] | str] = map_in_order(
            partial(_follow, self._source()),
            [(name, self.state.feeder(name), table[positions[name]]) for name in names],
            workers=workers,
            scheduler=scheduler,
            on_error=lambda _, error: str(error) or repr(error),
        )
        answers: dict[str, Answers] = {}
        for done, (name, result) in enumerate(zip(names, results, strict=True), 1):
            self.show(done / len(names), f"stream {done:,} of {len(names):,}")
            if isinstance(result, str):
                self.failures[name] = result
            else:
                self.state.feeders[name], new = result
                if new is not None:
                    answers[name] = new
        if len(self.failures) == len(positions):
            name, reason = next(iter(self.failures.items()))
            raise TableError(f"No stream could be classified. Stream {name!r}: {reason}")
        if not answers:
            return
        # With a state, a failed stream's rows get their lines later, from the run that succeeds with them.
        for name in () if self.state.path else self.failures:
            rows = table[positions[name]]
            answers[name] = Answers.of_step(rows, np.nan, np.empty((len(rows), 0)), [])
        self.state.journal.append(self._lines(list(answers.values()), list(answers)))

    def _lines(self, parts: Sequence[Answers], streams: Sequence[str] = ()) -> pd.DataFrame:
        """Return the output lines in the order of the input, and count them. ``streams`` name the parts."""
        answers = Answers.join(parts)
        order = np.argsort(answers.lines, kind="stable")
        part = np.repeat(np.arange(len(parts)), list(map(len, parts)))[order]
        step = answers.step[order]
        leading = self._leading(
            self.state.record.rows + np.arange(len(answers)),
            step,
            pd.array(streams, dtype="str").take(part) if streams else None,
            None if answers.ids is None else answers.ids[order],
            None if answers.stamps is None else answers.stamps[order],
        )
        lines = prediction_frame(answers.probabilities[order], answers.classes, **leading)
        lines["predicted"] = lines["predicted"].where(answered := ~np.isnan(step))
        self.state.record.rows += len(answers)
        self.rows, self.steps = self.rows + int(answered.sum()), self.steps + answers.steps
        self.predicted.update(lines["predicted"].value_counts().to_dict())
        return lines

    def _leading(self, row: Any, step: Any, streams: Any, ids: Any, stamps: Any) -> dict[str, Any]:
        columns = self.reader.columns
        time = columns.time if self.reader.keep_stamps else None
        carried = (columns.stream, streams), (columns.id, ids), (time, stamps)
        return with_carried({"row": row, "step": step}, *carried)


def _follow(source: Source, job: tuple[str, Feeder, Chunk]) -> tuple[Feeder, Answers | None]:
    """Run one of many streams, on a copy of its feeder, so that a failure leaves the original alone."""
    name, feeder, rows = job
    feeder = deepcopy(feeder)
    with warnings.catch_warnings(record=True, action="always", category=UserWarning) as caught:
        answers = list(feeder.feed([rows], source))
    for warning in caught:
        warnings.warn(f"Stream {name!r}: {warning.message}", warning.category, stacklevel=1)
    return feeder, Answers.join(answers) if answers else None
