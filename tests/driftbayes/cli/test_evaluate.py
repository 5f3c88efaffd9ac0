import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, balanced_accuracy_score, log_loss
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale

import driftbayes as db


def scores(run, rows, options=""):
    rows.to_csv("in.csv", index=False)
    result = run(f"evaluate in.csv --time time --out scores.csv {options}")
    return result, pd.read_csv("scores.csv").set_index(["classifier", "scored", "step"]).sort_index()


@pytest.mark.filterwarnings("ignore::driftbayes.DriftWarning")
@pytest.mark.parametrize(
    ("options", "delay"), [("", None), ("--label-fraction 1", 0), ("--label-delay 2", 2)]
)
def test_the_last_step_is_scored_with_just_the_labels_that_have_arrived(run, labelled, options, delay):
    _, table = scores(run, labelled[:240], options)
    *past, (X, y) = [(rows[["x1", "x2"]], rows["label"]) for _, rows in labelled[:240].groupby("time")]
    classifier = db.DriftClassifier(random_state=0)
    for step, (features, labels) in enumerate(past):
        arrived = step == 0 or (delay is not None and step + delay < len(past))
        classifier.partial_fit(features, labels if arrived else None)
    for when, p in [("before update", classifier.predict_proba(X)), ("after update", classifier.update(X))]:
        found = table.loc["DriftClassifier", when, 5]
        assert found["accuracy"] == pytest.approx(accuracy_score(y, classifier.classes_[p.argmax(axis=1)]))
        assert found["log_loss"] == pytest.approx(log_loss(y, p), abs=1e-6)


@pytest.mark.slow
def test_no_row_is_scored_by_a_classifier_that_has_its_label(run, labelled):
    noise = labelled.assign(label=np.random.default_rng(0).choice(["a", "b"], len(labelled)))
    _, table = scores(run, noise, "--label-delay 0")
    standard_error = 0.5 / np.sqrt(440)
    assert table.groupby(["classifier", "scored"])["accuracy"].mean().max() < 0.5 + 3 * standard_error


def test_the_static_baseline_is_left_behind_and_the_table_says_when_each_was_scored(run, labelled):
    result, table = scores(run, labelled)
    last = table.xs(11, level="step")["accuracy"].droplevel("scored")
    assert last.filter(like="static").max() < 0.6 < 0.85 < last.filter(like="supervised").min()
    overall = table.loc["DriftClassifier", "after update"].mean()
    (line,) = [line for line in result.stdout.splitlines() if "after update" in line]
    assert line.split()[-2:] == [f"{overall['accuracy']:.2%}", f"{overall['log_loss']:.3f}"]


@pytest.mark.slow
def test_a_fraction_of_the_labels_arrives(run, labelled, monkeypatch):
    arrived = []
    monkeypatch.setattr(db.DriftClassifier, "add_labels", lambda _, y, step: arrived.extend(y))
    scores(run, labelled, "--label-fraction 0.25")
    assert abs(pd.notna(arrived).sum() - 110) < 3 * np.sqrt(440 * 0.25 * 0.75)


def test_the_baselines_learn_from_a_handful_of_labels(run, labelled):
    rows = labelled[:80].assign(id=range(80), x1=lambda rows: rows["x1"] + 20 * (rows["label"] == "a"), x2=0)
    few = (rows["time"] > 0) | (rows.groupby("label").cumcount() < 3)
    _, table = scores(run, rows.assign(label=rows["label"].where(few)), "--id id")
    assert table["accuracy"].min() == 1


def test_awkward_batches(run, labelled):
    rows = labelled.assign(constant=1.0)
    rows.loc[rows["time"] == 3, "label"] = "a"
    rows.loc[rows["time"] == 4, "label"] = None
    rows.loc[250, "label"], rows.loc[260, "x1"] = "c", np.nan
    _, table = scores(run, rows.drop(index=range(281, 320)))
    assert 4 not in table.index.get_level_values("step")
    assert np.isfinite(table.filter(regex="^(?!recall_)")).all(axis=None)
    np.testing.assert_allclose(
        table.filter(like="recall_").mean(axis=1), table["balanced_accuracy"], atol=1e-5
    )


def test_a_stream_with_nothing_to_score(run, stream):
    assert "no labelled rows after its first step" in run("evaluate in.csv --time time", status=1).stderr


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
def test_the_usual_baselines_and_the_new_measures_are_scikit_learns(run, labelled):
    rows = labelled[:200].drop(index=labelled[40:120].query("label == 'a'").index[::2])
    result, table = scores(run, rows, "--label-delay 1")
    batches = [(step[["x1", "x2"]].to_numpy(), step["label"].to_numpy()) for _, step in rows.groupby("time")]

    def logistic(seen):
        return make_pipeline(StandardScaler(), LogisticRegression()).fit(
            *map(np.concatenate, zip(*seen, strict=True))
        )

    X, y = batches[-1]
    expected = {
        "static": logistic(batches[:1]).predict_proba(X),
        "standardised batches": logistic(batches[:1])[-1].predict_proba(scale(X)),
        "refitted on labels so far": logistic(batches[:-2]).predict_proba(X),
    }
    for training, p in expected.items():
        found = table.loc[f"Logistic, {training}"].iloc[-1]
        assert found["log_loss"] == pytest.approx(log_loss(y, p), rel=0.01)
        assert found["confidence_gap"] == pytest.approx(p.max(axis=1).mean() - found["accuracy"], abs=0.01)
        assert f"Forest, {training}" in result.stdout
    X, y = map(np.concatenate, zip(*batches[1:], strict=True))
    (line,) = [line for line in result.stdout.splitlines() if "Logistic, static" in line]
    assert line.split()[-3] == f"{balanced_accuracy_score(y, logistic(batches[:1]).predict(X)):.2%}"
