import base64
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest

import driftbayes as db
from driftbayes.report import write_gp_report


class Page(HTMLParser):
    """A report's tags, text, images, and table rows by the heading that they are under."""

    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.images, self.rows = [], [], [], {}
        self.feed(Path(path).read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        links = [value for name, value in attributes if name in ("src", "href")]
        for link in links:  # nothing but embedded images may be referred to
            svg = base64.b64decode(link.removeprefix("data:image/svg+xml;base64,"), validate=True)
            self.images.append(ElementTree.fromstring(svg))
        if tag == "tr":
            self.rows[self.heading].append([])

    def handle_data(self, data):
        if data.strip():
            self.text.append(data)
            if self.tags[-1] in ("h2", "h3"):
                self.heading = data
                self.rows[data] = []
            elif self.tags[-1] in ("td", "th"):
                self.rows[self.heading][-1].append(data)


@pytest.mark.parametrize(("method", "images"), [("drift", 3), ("gp", 2)])
def test_users_text_is_inert_and_the_rows_to_label_are_the_classifiers_choice(run, stream, method, images):
    features = ["$\\frac$", "<i>猫"]
    rows = (
        stream[:160]
        .replace({"a": "<b>", "b": "$x^$"})
        .rename(columns=dict(zip(["x1", "x2"], features, strict=True)))
    )
    rows.assign(id="<script>").to_csv("in.csv", index=False)
    run(f"classify in.csv --time time --id id --method {method} --state state --report report.html")
    page = Page("report.html")
    assert not {"b", "i", "script"} & set(page.tags)
    assert {"<b>", "$x^$", "<script>", *features} <= set(page.text)
    assert len(page.images) == images
    drawn = [text.text for image in page.images for text in image.findall(".//{*}text")]
    assert {"<b>", "$x^$"} <= set(drawn)  # as text, so that the browser finds a font for any script
    assert method == "gp" or any("<i>猫" in text for text in drawn)
    chosen = 122 + db.load("state").query(rows[120:][features], 10)
    assert [int(row[0]) for row in page.rows["Rows most worth labelling"][1:]] == chosen.tolist()


def test_warnings_and_failures_of_many_streams_are_spelled_out(run, stream):
    wild = stream.assign(unit="wild", x1=stream["x1"].mask(stream["time"] == 7, 1e6))
    pd.concat([wild, stream.assign(unit="<blank>", label=None)]).to_csv("in.csv", index=False)
    options = "--time time --stream-id unit --workers 1 --method kalman-particle --state state"
    said = run(f"classify in.csv {options} --report report.html", status=3).stderr
    page, warning = Page("report.html"), db.load("state")["wild"].health_["warning"][7]
    listed = [
        text for steps, text in next(rows for title, rows in page.rows.items() if "Health" in title)[1:]
    ]
    assert len(listed) == 2  # the wild value also repeats, as from a frozen instrument
    assert " ".join(listed) == warning
    assert "Warning: Stream 'wild': Step" in said
    ((name, cause),) = page.rows["Failed streams"][1:]
    assert name == "<blank>"
    assert "no labelled rows" in cause


def test_the_gp_report_has_relevance_and_calibration(tmp_path):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(120, 3)), columns=["noise", "<b>", "more noise"])
    y = X["<b>"] > 0
    classifier = db.GPClassifier(inference="laplace", random_state=0).fit(X[:60], y[:60])
    write_gp_report(tmp_path / "gp.html", "train.csv", classifier, y[60:], classifier.predict_proba(X[60:]))
    page = Page(tmp_path / "gp.html")
    assert page.rows["Relevant features"][1][0] == "<b>"
    assert len(page.images) == 2


@pytest.mark.parametrize("options", ["", "--every 1D"])
def test_the_report_leads_with_expected_accuracy_and_has_dates_on_its_axes(run, stream, options, monkeypatch):
    days = pd.to_datetime(["2024-03-01", "2024-03-04", "2024-03-05", "2024-03-06", "2024-03-09"])
    stream[:200].assign(time=days.repeat(40)).to_csv("in.csv", index=False)
    shown, draw = [], db.plots.plot_health
    monkeypatch.setattr(
        db.plots, "plot_health", lambda one, times: shown.append(times) or draw(one, times=times)
    )
    run(f"classify in.csv --time time {options} --report report.html")
    page = Page("report.html")
    assert shown[0].tolist() == days.tolist()
    assert next(iter(page.rows)) == "Expected accuracy"
    assert all("date" in [text.text for text in image.findall(".//{*}text")] for image in page.images)


def test_average_shares_add_up_with_a_late_class_and_missing_values_are_blank(run, stream):
    rows = stream[:160].copy()
    rows.loc[80:89, "x1"] += 30
    rows.loc[80:89, "label"] = "late"
    rows.loc[120:, "x2"] = np.nan
    rows.to_csv("in.csv", index=False)
    run("classify in.csv --time time --report report.html")
    page = Page("report.html")
    averages = [float(row[2].removesuffix("%")) for row in page.rows["Class shares"][1:]]
    assert len(averages) == 3
    assert sum(averages) == pytest.approx(100, abs=0.15)  # each is rounded to a tenth
    assert {len(row) for row in page.rows["Rows most worth labelling"][1:]} == {4}  # x2 has no text
