"""The report of ``driftbayes classify``."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from pathlib import Path
from statistics import median_low

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from driftbayes import plots
from driftbayes.operations.feeder import Feeder
from driftbayes.operations.state import ONLY_STREAM
from driftbayes.operations.steps import Clock
from driftbayes.plots.streams import label_time
from driftbayes.plots.text import literal

from .page import Picture, Section, write_page

_STREAMS_IN_FULL = 5
_ROWS_TO_LABEL = 10
_FEATURES_SHOWN = 6
_COLOURS = 10  # past Matplotlib's cycle, a legend would mislead

type TimeOf = Callable[[float], float] | None
"""From a step's moment to seconds since 1970, if the file's times are dates."""


def write_stream_report(
    path: Path, name: str, trackers: Mapping[str, Feeder], failures: Mapping[str, str], time_of: TimeOf = None
) -> None:
    """Write a page on one stream, or on many with the most doubtful in full. ``name`` is the input's."""
    facts = {"Method": type(next(iter(trackers.values())).classifier).__name__}
    if ONLY_STREAM in trackers:
        classifier = trackers[ONLY_STREAM].classifier
        health = classifier.health_
        span = "" if health.index[0] == 0 else f" since step {health.index[0]:,}"
        latest = health.iloc[-1]
        interval = f" ({latest['accuracy_low']:.0%} to {latest['accuracy_high']:.0%})"
        facts = {
            "Expected accuracy": f"{latest['expected_accuracy']:.0%}"
            + interval * pd.notna(latest["accuracy_low"]),
            **facts,
            "Steps": f"{classifier.step_ + 1:,}",
            f"Rows{span}": f"{health['rows'].sum():,}",
            f"Labelled{span}": f"{health['labelled'].sum():,}",
            "Classes": f"{len(classifier.classes_)}",
        }
        sections = _describe(trackers[ONLY_STREAM], time_of)
    else:
        overview = _overview(trackers)
        facts |= {
            "Streams": f"{len({*trackers, *failures}):,}",
            "With warnings": f"{np.count_nonzero(overview['Steps with warnings']):,}",
            "Failed": f"{len(failures):,}",
        }
        text = f"The most doubtful come first, and up to {_STREAMS_IN_FULL} of them are shown in full below."
        sections = [*_failures(failures), Section("All streams", text, table=overview)]
        for stream in overview["Stream"][:_STREAMS_IN_FULL]:
            sections.append(Section(f"Stream {stream}", parts=_describe(trackers[stream], time_of)))
        others = {stream: trackers[stream] for stream in overview["Stream"][_STREAMS_IN_FULL:]}
        sections += _other_warnings(others, time_of)
    write_page(path, f"Classification of {Path(name).name}", facts, sections)


def _failures(failures: Mapping[str, str]) -> list[Section]:
    table = pd.DataFrame(failures.items(), columns=["Stream", "Cause"])
    text = "None of these streams' rows in this file were absorbed. Correct the cause, and run again."
    return [Section("Failed streams", text, table=table, alarming=True)] if failures else []


def _overview(trackers: Mapping[str, Feeder]) -> pd.DataFrame:
    healths = {name: tracker.classifier.health_ for name, tracker in trackers.items()}
    table = pd.DataFrame(
        {
            "Stream": name,
            "Steps": health.index[-1] + 1,
            "Steps with warnings": np.count_nonzero(health["warning"] + health["input_warning"] != ""),
            "Expected accuracy": health["expected_accuracy"].iloc[-1],
            "Latest step's warning": health["warning"].iloc[-1],
        }
        for name, health in healths.items()
    )
    # A warning tonight matters more than any number of them last spring.
    table = table.sort_values(["Steps with warnings", "Expected accuracy"], ascending=[False, True])
    table = table.sort_values("Latest step's warning", key=lambda text: text == "", kind="stable")
    return table.assign(**{"Expected accuracy": table["Expected accuracy"].map("{:.1%}".format)})


def _describe(tracker: Feeder, time_of: TimeOf) -> list[Section]:
    classifier = tracker.classifier
    filtered = classifier.to_datatree(draws=1)["filtered"]
    health = classifier.health_
    times = _times(health, tracker.clock, time_of)
    share = filtered["share"].to_pandas().set_axis(times)
    average = share.dropna(how="all").fillna(0.0).mean()  # a class has no share before its first label
    shares = {
        "Class": share.columns,
        "Share at the latest step": [f"{value:.1%}" for value in share.iloc[-1]],
        "Average share": [f"{value:.1%}" for value in average],
    }
    sections = [
        Section(
            "Expected accuracy",
            "The classifier's confidence in each step's answers, corrected by held-out rows and any labels, "
            "with a 90% interval. Without labels it is the classifier's own opinion, and cannot show that "
            "two classes have swapped.",
            Picture.of(
                lambda: plots.plot_health(classifier, times=times), "Accuracy and health at each step"
            ),
            _on_labels(health),
        ),
        _health(tracker, time_of),
        Section(
            "Class shares",
            "The expected share of each step's rows that belong to each class."
            + " Time counts from the first step, in units of the usual gap between steps."
            * (time_of is None),
            Picture.of(lambda: _plot_shares(share), "The share of each class at each step"),
            pd.DataFrame(shares),
        ),
    ]
    if "mean" in filtered:
        sections.append(
            Section(
                "Tracks",
                "Where each class has been, as it was known at each step. The bands are posterior intervals.",
                Picture.of(
                    lambda: plots.plot_tracks(classifier, times=times),
                    "Each class's mean and variance over time",
                ),
            )
        )
    return [*sections, _worth_labelling(tracker)]


def _times(health: pd.DataFrame, clock: Clock, time_of: TimeOf) -> pd.Index:
    """Return each step's date, by undoing the clock from the latest; or else the classifier's own times."""
    if time_of is None or clock.moment is None:
        return pd.Index(health["time"])
    usual = [1 if clock.binned else median_low(clock.gaps[:step] or [1]) for step in health.index[1:]]
    gaps = np.diff(health["time"]) * usual
    moments = clock.moment - np.append(gaps[::-1].cumsum()[::-1], 0.0)
    return pd.Index(np.array([round(1000 * time_of(moment)) for moment in moments], dtype="datetime64[ms]"))


def _on_labels(health: pd.DataFrame) -> pd.DataFrame | None:
    checked = health.dropna(subset="label_accuracy")
    if checked.empty:
        return None
    scores = {"Answered rightly": "label_accuracy", "Had it never adapted": "static_accuracy"}
    return pd.DataFrame(
        {"Labels after the first step": [f"{checked['labelled'].sum():,}"]}
        | {
            title: f"{np.average(checked[name], weights=checked['labelled']):.1%}"
            for title, name in scores.items()
        }
    )


def _plot_shares(share: pd.DataFrame) -> Figure:
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    ax = figure.subplots()
    for label in share:
        ax.plot(share[label], marker="." if len(share) < 40 else "", linewidth=1.2, label=literal(label))
    label_time(ax, share.index)
    ax.set(ylabel="share", ylim=(-0.03, 1.03))
    ax.yaxis.set_major_formatter("{x:.0%}")
    if share.shape[1] <= _COLOURS:
        figure.legend(loc="outside right upper", title="class", frameon=False, ncols=1 + share.shape[1] // 8)
    return figure


def _health(tracker: Feeder, time_of: TimeOf) -> Section:
    table, classifier = _warnings(tracker, time_of), tracker.classifier
    if table.empty:
        return Section(
            "Health: no warnings",
            "Nothing in the data gave cause for doubt. Classes that swap places can look healthy without "
            "labels, so check a few rows from time to time.",
        )
    warned = len({step for step, _ in classifier._every_warning()})
    title = f"Health: warnings at {warned:,} of {len(classifier.health_):,} steps"
    return Section(title, table=table, alarming=True)


def _warnings(tracker: Feeder, time_of: TimeOf) -> pd.DataFrame:
    """Return each warning once, with its steps, and their dates if there are any."""
    health, steps_of = tracker.classifier.health_, defaultdict(list)
    for step, text in tracker.classifier._every_warning():
        steps_of[text].append(step)
    times = _times(health, tracker.clock, time_of)
    names = {"Steps": pd.Series(health.index.astype(str), health.index)}
    if isinstance(times, pd.DatetimeIndex):
        names = {"Dates": pd.Series(times.round("s").astype(str), health.index)} | names
    return pd.DataFrame(
        {title: _ranges(steps, own) for title, own in names.items()} | {"Warning": text}
        for text, steps in steps_of.items()
    )


def _ranges(steps: list[int], names: pd.Series) -> str:
    """Return ``1, 4 to 6`` for 1, 4, 5, 6, with each step under its name."""
    runs = np.split(np.asarray(steps), np.flatnonzero(np.diff(steps) > 1) + 1)
    return ", ".join(" to ".join(names[np.unique(run[[0, -1]])]) for run in runs)


def _other_warnings(trackers: Mapping[str, Feeder], time_of: TimeOf) -> list[Section]:
    tables = {name: table for name, one in trackers.items() if len(table := _warnings(one, time_of))}
    if not tables:
        return []
    table = pd.concat(tables, names=["Stream"]).reset_index("Stream").fillna("")
    return [Section("Warnings of the other streams", table=table, alarming=True)]


def _worth_labelling(tracker: Feeder) -> Section:
    title, classifier, rows = "Rows most worth labelling", tracker.classifier, tracker.latest
    if rows is None:
        return Section(title, "These are chosen from the latest step, and this file has none of its rows.")
    rows = rows[pd.isna(rows.labels)]
    if not len(rows):
        return Section(title, "Every row of the latest step has a label.")
    rows = rows[classifier.query(rows.frame, _ROWS_TO_LABEL)]
    probabilities = classifier.predict_proba(rows.frame, steps_ahead=0)
    verdicts = {
        "Line in the file": rows.lines,
        **({} if rows.ids is None else {"Identifier": rows.ids}),
        "Predicted": classifier.classes_[probabilities.argmax(axis=1)],
        "Probability": [f"{value:.1%}" for value in probabilities.max(axis=1)],
    }
    values = rows.frame.iloc[:, :_FEATURES_SHOWN].astype(object)
    values = values.fillna("").map(lambda cell: cell if isinstance(cell, str) else f"{cell:.5g}")
    return Section(
        title,
        "From the latest step, best first. Type their labels into the file, or with --id and --state into a "
        "file of just identifiers and labels, and run that with the same options. No row counts twice.",
        table=pd.concat([pd.DataFrame(verdicts), values], axis=1),
    )
