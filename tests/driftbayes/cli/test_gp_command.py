"""``driftbayes gp``, from files to files."""

import io
import re

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from typer.testing import CliRunner

import driftbayes as db
from driftbayes.cli import app


@pytest.fixture
def tables(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frame = pd.DataFrame(np.random.default_rng(0).normal(size=(90, 3)).round(3), columns=["a", "b", "c"])
    frame["label"] = np.where(frame["b"] > 0, "<b>", "low")
    frame[:60].to_csv("train.csv", index=False)
    frame[60:][["c", "label", "b", "a"]].to_csv("test.csv", index=False)
    return frame[:60], frame[60:]


def run(*arguments):
    return CliRunner().invoke(app, ["gp", "train.csv", *arguments])


def test_predictions_and_scores_are_the_librarys(tables):
    train, test = tables
    result = run("--predict", "test.csv")
    assert result.exit_code == 0, result.stderr
    written = pd.read_csv(io.StringIO(result.stdout))
    fitted = db.GPClassifier(random_state=0).fit(train[["a", "b", "c"]], train["label"])
    assert written.columns.tolist() == ["row", "predicted", "p_<b>", "p_low"]
    np.testing.assert_allclose(
        written[["p_<b>", "p_low"]], fitted.predict_proba(test[["a", "b", "c"]]), atol=1e-6
    )
    assert "Kept 1 of 3 features: b." in result.stderr
    assert f"accuracy {fitted.score(test[['a', 'b', 'c']], test['label']):.1%}" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "source"), [((), "cross-validation"), (("--predict", "test.csv"), "test.csv")]
)
def test_the_reports_calibration_is_out_of_sample(tables, tmp_path, arguments, source):
    result = run(*arguments, "--out", "out.csv", "--report", "report.html", "--inference", "laplace")
    assert result.exit_code == 0, result.stderr
    assert result.stdout == ""
    assert len(pd.read_csv("out.csv")) == (30 if arguments else 60)
    assert source in (tmp_path / "report.html").read_text()


def test_a_class_that_was_not_trained_on_counts_as_wrong(tables):
    tables[1].assign(label="new").to_csv("test.csv", index=False)
    assert "accuracy 0.0%, rows of classes not trained on 30" in run("--predict", "test.csv").stderr


def test_an_unknown_kernel_lists_the_choices(tables):
    result = run("--kernel", "rbf")
    assert result.exit_code == 1
    assert "squared_exponential" in result.stderr


def test_an_identifier_keeps_its_name(tables):
    written = pd.read_csv(io.StringIO(run("--id", "c", "--inference", "laplace").stdout))
    assert written.columns.tolist()[:3] == ["row", "c", "predicted"]
    np.testing.assert_allclose(written["c"], tables[0]["c"])


@pytest.mark.parametrize("arguments", [("test.csv",), ("--predict", "test.csv")])
def test_a_saved_model_predicts_as_the_fit_did(tables, tmp_path, arguments):
    fitted = run("--predict", "test.csv", "--save", "model.ckpt")
    (tmp_path / "train.csv").unlink()
    again = CliRunner().invoke(app, ["gp", *arguments, "--model", "model.ckpt", "--report", "report.html"])
    assert again.exit_code == 0, again.stderr
    assert (again.stdout, again.stderr) == (fitted.stdout, fitted.stderr)
    assert "Logistic regression" in (tmp_path / "report.html").read_text()


def test_a_model_from_python_is_matched_to_the_header(tables):
    train, test = (table.rename(columns={"a": 450, "b": 550, "c": 650}) for table in tables)
    fitted = db.GPClassifier("linear", random_state=0).fit(train[[450, 550, 650]], train["label"])
    fitted.save("model.ckpt")
    test[[650, 550, 450]].to_csv("train.csv", index=False)
    written = pd.read_csv(io.StringIO(run("--model", "model.ckpt").stdout))
    np.testing.assert_allclose(written.iloc[:, 2:], fitted.predict_proba(test[[450, 550, 650]]), atol=1e-6)
    fitted.fit(train[[450, 550, 650]].to_numpy(), train["label"]).save("model.ckpt")
    assert "no names" in run("--model", "model.ckpt").stderr


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("--save", "train.csv"), "overwritten"),
        (("--model", "m.ckpt", "--out", "m.ckpt"), "overwritten"),
        (("--model", "m.ckpt", "--kernel", "linear"), "for fitting"),
        (("--model", "m.ckpt", "--predict", "test.csv"), "just the one"),
        (("--model", "test.csv"), "test.csv"),
    ],
)
def test_options_that_clash_are_refused(tables, arguments, message):
    result = run(*arguments)
    assert result.exit_code != 0
    assert message in result.stderr


def test_the_report_has_the_confusion_matrix_and_the_baselines(tables, tmp_path):
    truth = tables[1]["label"].to_numpy()
    result = run("--predict", "test.csv", "--report", "report.html")
    predicted = pd.read_csv(io.StringIO(result.stdout))["predicted"]
    page = (tmp_path / "report.html").read_text()
    rows = {cells[0]: cells[1:] for row in page.split("<tr>") if (cells := re.findall("<td>(.*?)</td>", row))}
    assert [rows[name][:2] for name in ("&lt;b&gt;", "low")] == confusion_matrix(truth, predicted).astype(
        str
    ).tolist()
    assert rows["Gaussian process"][2] == f"{balanced_accuracy_score(truth, predicted):.1%}"
    assert rows["Majority class"][::2] == [f"{np.mean(truth == tables[0]['label'].mode()[0]):.1%}", "50.0%"]
    assert float(rows["Logistic regression"][0].rstrip("%")) > 90


def test_categorical_columns_are_remembered_by_a_saved_model(tables):
    table = tables[0].assign(ward=[1, 2, 3] * 20, site=["u", "v"] * 30, label=["in", "out", "in"] * 20)
    table.to_csv("train.csv", index=False)
    assert "--categorical" in run().stderr
    fitted = run(
        "--categorical", "ward,site", "--kernel", "linear", "--save", "model.ckpt", "--report", "r.html"
    )
    assert "Kept 1 of 5 features: ward." in fitted.stderr
    assert "cross-validation: accuracy 100.0%" in fitted.stderr
    assert run("--model", "model.ckpt").stdout == fitted.stdout
    table.assign(ward=9).to_csv("train.csv", index=False)
    said = run("--model", "model.ckpt", "--report", "r.html").stderr
    assert said.count("'9'. They are treated as missing") == 1


@pytest.mark.parametrize(
    ("classes", "written"),
    [([False, True], ["False", "True"]), ([False, True], ["FALSE", "TRUE"]), (["0", "1"], ["0", "1"])],
)
def test_labels_in_a_file_are_matched_to_classes_from_python(tables, classes, written):
    X, codes = tables[0][["b"]].round(), (tables[0]["b"].round() > 0).astype(int)
    fitted = db.GPClassifier("linear", inference="laplace", random_state=0).fit(X, np.take(classes, codes))
    fitted.save("model.ckpt")
    X.assign(label=np.take(written, codes)).to_csv("train.csv", index=False)
    assert "accuracy 100.0%, log-loss" in run("--model", "model.ckpt").stderr
