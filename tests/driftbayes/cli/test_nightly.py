"""The mistakes and late arrivals of a job that runs every night."""

import shutil
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import driftbayes as db

QUICK = "--method kalman-particle --state state --out out.csv"
DAILY, BY_ID = "--time when --every 1D", "--id sample"
WAYS = {
    "id and time": f"{DAILY} {BY_ID}",
    "time": f"{DAILY} --ignore sample",
    "id": f"--batch-size 30 --ignore when {BY_ID}",
    "neither": "--batch-size 30 --ignore when,sample",
}
ROWS = 30


def night(number, labelled=None, unit=0):
    rng = np.random.default_rng([unit, number])
    y = rng.permutation(ROWS) % 2
    X = rng.normal(size=(ROWS, 2)).round(5) + 5 * y[:, None]
    seconds = 86_400 * number + np.sort(rng.choice(86_400, ROWS, replace=False))
    columns = {"when": pd.Timestamp("2025-10-20") + pd.to_timedelta(seconds, "s"), "a": X[:, 0], "b": X[:, 1]}
    label = np.array(["ok", "bad"])[y] if labelled or number == 0 else None
    return (
        pd.DataFrame(columns)
        .assign(sample=[f"S{unit}-{number}-{n}" for n in range(ROWS)], label=label)
        .round(5)
    )


@pytest.fixture
def feed(run):
    def feed(*parts, options=WAYS["id and time"], status=0):
        pd.concat(parts).to_csv("in.csv", index=False)
        return run(f"classify in.csv {QUICK} {options}", status=status).stderr

    return feed


pytestmark = pytest.mark.filterwarnings("ignore:obj.round has no effect")


def files():
    return {name: Path(name).read_bytes() for name in ("state", "out.csv")}


CHANGES = {
    "same": lambda rows: rows,
    "rounded": lambda rows: rows.round(2),
    "digits cut off": lambda rows: rows.assign(**{x: np.trunc(1000 * rows[x]) / 1000 for x in "ab"}),
    "in lower case": lambda rows: rows.assign(sample=rows["sample"].str.lower()),
    "seconds dropped": lambda rows: rows.assign(when=rows["when"].dt.floor("min")),
    "recalibrated": lambda rows: rows.assign(a=1.1 * rows["a"] + 0.1),
    "all recalibrated": lambda rows: rows.assign(a=rows["a"] + 0.1, b=2 * rows["b"]),
    "a row retyped": lambda rows: rows.assign(**{x: rows[x].mask(rows.index == 7, 0.5) for x in "ab"}),
    "reordered": lambda rows: rows.sample(frac=1, random_state=0),
    "head": lambda rows: rows[:-3],
    "tail": lambda rows: rows[-4:],
    "one row": lambda rows: rows[-1:],
}


UNCLEAR = {
    "id and time": {"in lower case"},
    "time": {"recalibrated", "all recalibrated"},
    "id": {"in lower case", "recalibrated", "all recalibrated"},
    "neither": {"recalibrated", "all recalibrated"},
}


@pytest.mark.parametrize("way", WAYS)
def test_a_night_that_comes_again_is_absorbed_once_or_refused_if_that_is_unclear(feed, run, way):
    feed(night(0), night(1), options=WAYS[way])
    before = files()
    for name, change in CHANGES.items():
        said = feed(change(night(1)), night(2), options=WAYS[way], status=int(name in UNCLEAR[way]))
        if name in UNCLEAR[way]:
            assert "might count twice" in said
        else:
            assert len(pd.read_csv("out.csv")) == db.load("state").health_["rows"].sum() == 3 * ROWS, name
            run("undo state")
        assert files() == before


@pytest.mark.parametrize(("way", "in_order"), [("time", False), ("time", True), ("neither", False)])
@pytest.mark.parametrize("digits", [0, 5])
def test_a_night_pasted_twice_without_identifiers_is_refused(feed, way, in_order, digits):
    feed(night(0), options=WAYS[way])
    before, twice = files(), pd.concat([night(1), night(1)]).round(digits)
    said = feed(twice.sort_values("when") if in_order else twice, options=WAYS[way], status=1)
    assert "repeat those from line 2 on" in said
    assert files() == before


@pytest.mark.parametrize(
    ("way", "change"), [("neither", "reordered"), ("neither", "rounded"), ("id and time", "digits cut off")]
)
def test_a_night_pasted_again_in_another_form_is_refused(feed, way, change):
    feed(night(0), options=WAYS[way])
    assert "would count twice" in feed(night(1), CHANGES[change](night(1)), options=WAYS[way], status=1)


@pytest.mark.parametrize("way", ["id and time", "id"])
def test_a_sample_that_one_file_holds_in_two_forms_is_refused(feed, way):
    feed(night(0), options=WAYS[way])
    before = files()
    for change in "rounded", "digits cut off", "all recalibrated":
        said = feed(night(1), CHANGES[change](night(1))[10:], night(2), options=WAYS[way], status=1)
        assert "line 32: this has the identifier of line 12" in said
    assert files() == before


@pytest.mark.parametrize("way", ["id and time", "id"])
@pytest.mark.parametrize("fixed", ["b", "bcd"])
def test_fixed_columns_do_not_prove_that_a_tray_came_before(feed, way, fixed):
    layout = {"when": "2025-10-20", "sample": range(ROWS)} | dict.fromkeys(fixed, [10, 20, 50] * 10)
    feed(night(0).assign(**layout), options=WAYS[way])
    assert "but other values" in feed(night(1).assign(**layout), options=WAYS[way], status=1)


@pytest.mark.parametrize("hours", [6, 24])
def test_a_night_that_comes_again_by_another_clock_is_refused(feed, hours):
    feed(night(0), night(1), options=WAYS["time"])
    shifted = night(1).assign(when=night(1)["when"] + pd.Timedelta(hours=hours))
    assert "but later times" in feed(shifted, options=WAYS["time"], status=1)


@settings(derandomize=True, max_examples=12, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    way=st.sampled_from(["id and time", "time", "id"]),
    runs=st.lists(
        st.tuples(st.integers(0, 70), st.integers(0, 40), st.booleans(), st.booleans()),
        min_size=2,
        max_size=5,
    ),
)
def test_any_order_of_repeats_overlaps_and_late_labels_gives_each_row_once(
    feed, tmp_path, monkeypatch, way, runs
):
    monkeypatch.chdir(tempfile.mkdtemp(dir=tmp_path))
    rows = pd.concat([night(number, labelled=True) for number in range(8)], ignore_index=True)
    feed(rows[:ROWS], options=WAYS[way])
    end, labelled = ROWS, set(range(ROWS))
    for back, ahead, rounded, with_labels in runs:
        again, new = rows[max(end - back, 0) : end], rows[end : end + ahead].assign(label=None)
        again = again.sample(frac=0.8, random_state=back).round(3 if rounded else 5)
        feed(again if with_labels else again.assign(label=None), new, options=WAYS[way])
        end, labelled = end + ahead, labelled | set(again.index if with_labels else ())
    lines, health = pd.read_csv("out.csv"), db.load("state").health_
    assert lines["row"].tolist() == list(range(end))
    assert way == "time" or lines["sample"].tolist() == rows["sample"][:end].tolist()
    assert (health["rows"].sum(), health["labelled"].sum()) == (end, len(labelled))


def test_rows_that_share_one_column_with_old_ones_need_confirming(feed):
    depth, options = np.linspace(0.5, 9.9, ROWS).round(3), WAYS["neither"]
    feed(night(0).assign(b=depth), options=options)
    assert "--exact-repeats" in feed(night(1).assign(b=depth), options=options, status=1)
    feed(night(1).assign(b=depth), options=f"{options} --exact-repeats")
    assert len(pd.read_csv("out.csv")) == 2 * ROWS


def test_a_file_that_holds_a_night_twice(feed):
    feed(night(0), night(1), night(1))
    assert pd.read_csv("out.csv")["sample"].value_counts().max() == 1


@pytest.mark.parametrize("ids", [range(ROWS), "the only sensor"])
def test_new_rows_under_old_identifiers_are_not_lost(feed, ids):
    for rows in (night(0), night(1)[:20], night(1)[20:], night(2)):
        feed(rows.assign(sample=pd.Series(ids, index=range(ROWS))))
    assert len(pd.read_csv("out.csv")) == 3 * ROWS


def test_without_times_old_identifiers_need_confirming(feed):
    feed(night(0).assign(sample=range(ROWS)), options=WAYS["id"])
    assert "--exact-repeats" in feed(night(1).assign(sample=range(ROWS)), options=WAYS["id"], status=1)
    feed(night(1).assign(sample=range(ROWS)), options=f"{WAYS['id']} --exact-repeats")
    assert len(pd.read_csv("out.csv")) == 2 * ROWS


@pytest.mark.parametrize("columns", [["sample", "label"], ["when", "sample", "a", "b", "label"]])
def test_late_labels_on_their_own_act_as_if_they_had_come_in_time(feed, columns):
    chosen = [17, 3, 25]
    late = [night(number, labelled=True).loc[chosen] for number in (2, 1)]
    feed(night(0), *(night(number).assign(label=late[2 - number]["label"]) for number in (1, 2)))
    expected = db.load("state").predict_proba(night(3)[["a", "b"]])
    for name in ("state", "out.csv"):
        Path(name).unlink()
    feed(night(0), night(1), night(2))
    output = Path("out.csv").read_bytes()
    assert "Used new labels for 2 earlier steps" in feed(*(rows[columns] for rows in late))
    np.testing.assert_array_equal(db.load("state").predict_proba(night(3)[["a", "b"]]), expected)
    assert Path("out.csv").read_bytes() == output


def test_late_labels_find_their_stream_and_an_unknown_identifier_is_named(feed):
    options = f"{DAILY} {BY_ID} --stream-id unit --workers 1"
    feed(
        *(night(number, unit=unit).assign(unit=unit) for unit in (0, 1) for number in (0, 1)), options=options
    )
    labels = night(1, labelled=True, unit=1)[["sample", "label"]][:4]
    said = feed(labels, pd.DataFrame({"sample": ["S9"], "label": "ok"}), options=options, status=1)
    assert "line 6: the identifier 'S9' is not one" in said
    feed(labels, options=options)
    assert [one.health_["labelled"][1] for one in db.load("state").values()] == [0, 4]


def test_a_mistyped_year_is_refused_and_once_confirmed_can_be_taken_back(feed, run):
    feed(night(0), night(1))
    before, typed = files(), night(2)
    typed.loc[ROWS - 1, "when"] = pd.Timestamp("2026-10-22")
    assert "line 31: this is 365 days after" in feed(typed, status=1)
    assert files() == before
    feed(typed.assign(label=["new"] + [None] * (ROWS - 1)), options=f"{DAILY} {BY_ID} --allow-gap")
    assert "driftbayes undo" in feed(night(3), status=1)
    feed(night(1))  # which changes nothing, so it is not the run that is taken back
    assert "30 rows" in run("undo state").stderr
    assert files() == before
    assert "no run to take back" in run("undo state", status=1).stderr


def test_taking_back_the_first_run_leaves_nothing(feed, run):
    feed(night(0))
    run("undo state")
    assert {path.name for path in Path().iterdir()} == {"in.csv", "state.lock"}


@pytest.mark.parametrize("own_nights", [0, 1, 2, 4])
def test_another_states_output_is_left_alone(feed, own_nights):
    feed(night(0, unit=1), night(1, unit=1))
    theirs = Path("out.csv").read_bytes()
    for name in ("state", "out.csv"):
        Path(name).unlink()
    if own_nights:
        feed(*map(night, range(own_nights)))
    Path("out.csv").write_bytes(theirs)
    assert "not an output of this state" in feed(*map(night, range(own_nights + 3)), status=1)
    assert Path("out.csv").read_bytes() == theirs


@pytest.mark.parametrize("out", ["OUT.CSV.GZ", "out.tsv", "out.xlsx", "out.parquet"])
def test_a_state_knows_its_output_whatever_the_text(feed, out):
    awkward = ["=1+1", "NA", "", "007", 'a,"b"', "two\nlines", "tab\tbed", "'quoted", "_x000D_", "\x07", "猫"]
    for number in range(3):
        rows = night(number).replace({"ok": "-ok", "bad": "None"})
        rows["sample"] = [f"{text}{number * '_'}" for text in awkward] + rows["sample"].tolist()[
            len(awkward) :
        ]
        feed(rows.rename(columns={"sample": "@id"}), options=f"{DAILY} --id @id --keep-time --out {out}")
    assert db.load("state").step_ == 2


def test_a_state_knows_its_output_after_a_spreadsheet_has_saved_it(feed):
    feed(night(0), night(1))
    pd.read_csv("out.csv").to_csv("out.csv", index=False, float_format="%.3G", encoding="utf-8-sig")
    feed(night(2))
    assert len(pd.read_csv("out.csv")) == 3 * ROWS


def test_the_time_is_carried_and_a_zone_can_be_adopted_when_the_clocks_go_back(feed):
    times = pd.date_range("2025-10-25 22:00", periods=14, freq="30min", tz="Europe/Berlin").repeat(ROWS)
    rows = pd.concat(map(night, range(14))).assign(when=times.strftime("%d.%m.%Y %H:%M"))
    options = f"--time when {BY_ID} --keep-time"
    feed(rows[: 4 * ROWS], options=options)
    assert "--timezone" in feed(rows[4 * ROWS :], options=options, status=1)
    feed(rows[2 * ROWS :], options=f"{options} --timezone Europe/Berlin")
    assert pd.read_csv("out.csv")["when"].tolist() == rows["when"].tolist()
    assert db.load("state").health_["time"].tolist() == list(range(14))


def test_hourly_files_cross_the_hour_that_repeats(feed):
    times = pd.date_range("2025-10-26 01:00", periods=4 * ROWS, freq="2min", tz="Europe/Berlin")
    rows = pd.concat(map(night, range(4))).assign(when=times.tz_localize(None))
    for hour in (0, 1, 1, 2, 2, 3):
        options = "--time when --every 1h --timezone Europe/Berlin --ignore sample"
        feed(rows[hour * ROWS : (hour + 1) * ROWS], options=options)
    assert db.load("state").health_[["time", "rows"]].to_numpy().tolist() == [
        [hour, ROWS] for hour in range(4)
    ]


def test_a_state_of_format_1_knows_its_recent_rows_in_another_form(run):
    folder = Path(__file__).parents[1] / "checkpoint" / "fixtures" / "format-1"
    shutil.copy(folder / "state.ckpt", "state")
    rows = pd.read_csv(folder / "rows.csv")
    pd.concat([rows[30:72][::-1], rows[72:]]).to_csv("in.csv", index=False)
    run("classify in.csv --time time --ignore unit --state state --out out.csv")
    assert pd.read_csv("out.csv")["row"].tolist() == list(range(72, 96))


def test_a_state_remembers_which_columns_are_categorical(feed):
    nights = [night(number).assign(line=np.resize(["north", "2", "east"], ROWS)) for number in range(2)]
    assert "--categorical" in feed(nights[0], status=1)
    feed(nights[0], options=f"{DAILY} {BY_ID} --categorical line")
    assert "as a number" in feed(nights[1], options=f"{DAILY} {BY_ID} --categorical line,b", status=1)
    feed(*nights, options=f"{DAILY} {BY_ID} --report report.html")
    expected = db.KalmanParticleClassifier(random_state=0)
    for rows in nights:
        answers = expected.update(rows[["a", "b", "line"]].astype({"line": "category"}), rows["label"])
    np.testing.assert_allclose(pd.read_csv("out.csv")[ROWS:][["p_bad", "p_ok"]], answers, atol=1e-6)


def test_a_state_remembers_its_codes_for_a_missing_value(feed):
    nights = [night(number) for number in range(2)]
    nights[1].loc[nights[1].index[:3], "a"] = np.nan
    feed(nights[0], options=f"{DAILY} {BY_ID} --missing -9999")
    feed(nights[1].fillna({"a": -9999}), options=f"{DAILY} {BY_ID}")
    expected = db.KalmanParticleClassifier(random_state=0)
    for rows in nights:
        answers = expected.update(rows[["a", "b"]], rows["label"])
    np.testing.assert_allclose(pd.read_csv("out.csv")[ROWS:][["p_bad", "p_ok"]], answers, atol=1e-6)


@pytest.mark.parametrize("again", [30, 7])
def test_rows_twice_in_one_file_are_known_by_id_across_steps(feed, again):
    said = feed(night(0), night(1), night(1, labelled=True).tail(again), night(2), options=WAYS["id"])
    assert pd.read_csv("out.csv")["sample"].tolist() == [*pd.concat(map(night, range(3)))["sample"]]
    assert "Skipped" in said
    assert db.load("state").health_["labelled"].tolist() == [ROWS, again, 0]


def test_equal_readings_of_one_sensor_are_not_copies(feed):
    feed(*(night(n).round(0).assign(sample=["A", "B"] * 15) for n in range(3)), options=WAYS["id"])
    assert len(pd.read_csv("out.csv")) == 3 * ROWS


@pytest.mark.parametrize("scale", [1, 10_000])
def test_a_night_rounded_to_significant_digits_is_recognised(feed, scale):
    first, second = (night(n).assign(a=lambda rows: scale * rows["a"]) for n in range(2))
    feed(first, second, options=WAYS["neither"])
    second[["a", "b"]] = second[["a", "b"]].map(lambda value: float(f"{value:.3g}"))
    feed(second, options=WAYS["neither"])
    assert "count twice" in feed(second.sample(frac=1, random_state=0), options=WAYS["neither"], status=1)
    assert len(pd.read_csv("out.csv")) == 2 * ROWS


def test_late_labels_may_come_with_blank_features(feed):
    feed(night(0), night(1), options=WAYS["id"])
    assert "Used new labels" in feed(night(1, labelled=True).assign(a=np.nan, b=np.nan), options=WAYS["id"])
    assert len(pd.read_csv("out.csv")) == 2 * ROWS


def test_the_last_of_two_labels_for_a_row_stands_however_often_they_come(feed):
    feed(night(0), night(1))
    labels = [night(1)[["sample"]].head(1).assign(label=label) for label in ("ok", "bad")]
    assert "Used new labels" in feed(*labels)
    assert "Used new labels" not in feed(*labels)
    assert "Used new labels" not in feed(labels[1])


@pytest.mark.parametrize("option", ["--out state.started", "--out state.journal", "--report state.previous"])
def test_nothing_else_is_written_to_the_files_beside_a_state(feed, option):
    assert "two purposes" in feed(night(0), options=f"{WAYS['id']} {option}", status=1)
