"""A file as people save it gives the same rows as a clean one, or a message that names the cause."""

import gzip
import io
import lzma
import tracemalloc
import warnings

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from driftbayes import LimitError
from driftbayes.tables import Columns, Notation, TableError, cells, open_table, read_table

CLEAN = "a,b,label\n1.5,-2,été\n,1250.25,\n0.125,3e-2,7\n"
X = [[1.5, -2], [np.nan, 1250.25], [0.125, 0.03]]
LABELS = ["été", None, 7]


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", notation=None, **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, Columns(**columns), notation)

    return read


def saved_by(method, **options):
    file = io.BytesIO()
    frame = pd.DataFrame(X, columns=["a", "b"]).assign(label=["été", None, "7"])
    getattr(frame.set_axis([9, 4, 5]), method)(file, **options)
    return file.getvalue()


SAME = {
    "clean.csv": CLEAN,
    "semicolons.csv": CLEAN.replace(",", ";").replace(".", ","),
    "semicolons and points.csv": CLEAN.replace(",", ";"),
    "thousands.csv": CLEAN.replace("1250.25", '"1,250.25"'),
    "European thousands.csv": CLEAN.replace(",", ";").replace(".", ",").replace("1250", "1.250"),
    "tabs.txt": CLEAN.replace(",", "\t"),
    "tabs and commas.tsv": CLEAN.replace(",", "\t").replace(".", ","),
    "decomposed accents.csv": CLEAN.replace("é", "e\N{COMBINING ACUTE ACCENT}"),
    "mark.csv": CLEAN.encode("utf-8-sig"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "windows.csv": CLEAN.encode("cp1252"),
    "utf16.txt": CLEAN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "title.csv": f'sep=,\nExport, "March\nRows,3,\n\n{CLEAN}',
    "empty rows.csv": CLEAN.replace("\n", "\n\n,,\n  \n"),
    "spaces.csv": CLEAN.replace(",", " ,\N{NO-BREAK SPACE} "),
    "capitals.csv": CLEAN.replace("label", "Label"),
    "na.csv": CLEAN.replace("\n,1250.25,", "\nNA,1250.25,NA"),
    "question.csv": CLEAN.replace("\n,1250.25,", "\n?,1250.25,?"),
    "float label.csv": CLEAN.replace(",7", ",7.0"),
    "minus sign.csv": CLEAN.replace(",-2", ",\N{MINUS SIGN}2"),
    "trailing separator.csv": CLEAN.replace("\n", ",\n"),
    "short line.csv": CLEAN.replace("1250.25,", "1250.25"),
    "no last newline.csv": CLEAN.rstrip(),
    "joined.csv": CLEAN.replace("0.125", "a,b,label\n0.125"),
    "spaces between.txt": "Line 4, March\n#  a    b  label\n 1.5   -2  été\n  NA  1250.25\n0.125  3e-2  7\n",
    "single spaces.txt": 'a b label\n1.5 -2 "été"\n"" 1250.25 \n0.125 3e-2 7',
    "t.csv.gz": gzip.compress(CLEAN.encode()),
    "t.csv.xz": lzma.compress(CLEAN.encode()),
    "t.parquet": saved_by("to_parquet"),
    "t.XLSX": saved_by("to_excel", index=False, startrow=2, startcol=1, engine="xlsxwriter"),
}


@pytest.mark.parametrize("name", SAME)
def test_same_rows_as_the_clean_file(read, name):
    table = read(SAME[name], name)
    assert table.features == ("a", "b")
    np.testing.assert_array_equal(table.X, X)
    assert table.labels.tolist() == LABELS


@pytest.mark.parametrize(
    ("content", "columns", "message"),
    [
        ("Title\n\na,b,label\n1,2,x\n\n3,high,y\n", {}, "t.csv, line 6, column 'b': 'high' is not a number"),
        ('a,label\n1,"two\nlines"\nbad,y\n', {}, "line 4, column 'a'"),
        ("a,label\n1,x\n-inf,y\n", {}, "line 3, column 'a': '-inf' is infinite"),
        ("a,label\n1,x\n1e999,y\n", {}, "'1e999' is infinite"),
        ("name,a,label\nS-1,1,x\n", {}, "column 'name': 'S-1' is not a number.*--ignore, --id"),
        ("sample_id,a,label\n7,1,x\n", {}, "column 'sample_id': this looks like an identifier"),
        (
            "n,a,label\n" + "".join(f"{n * n},1,x\n" for n in range(30)),
            {},
            "column 'n': this looks like an iden",
        ),
        (",a,label\n0,1,x\n", {}, "column 1: the column has values but no name"),
        ("a,b,class\n1,2,x\n", {}, "no column 'label'. Its header seems to be 'a', 'b', 'class'.*--label"),
        (CLEAN, {"ignore": ("c",)}, "no column 'c'"),
        ("a,a,label\n1,2,x\n", {}, "2 columns named 'a'"),
        ("a,b,label\n1,5,2,x\n", {}, "line 2: there are 4 cells, but the header has 3"),
        ("a,b,label\n1,2,x\n3\n", {}, "line 3, column 'b': the line ends before"),
        ("a\tlabel\n1,234\tx\n", {}, "decimal comma or a thousands separator. Give --decimal"),
        ("a;label\n1,5;x\n2,5;x\n3.5;y\n", {}, "line 4.*'3.5' does not have the decimal mark ','"),
        ('a,label\n1,"x\n2,y\n', {}, "line 2: a quote is not closed"),
        ("a b label\n1.5  1\n", {}, "line 2: among spaces, an empty cell"),
        ("a,label\n1,x\n<0.05,y\n", {}, "'<0.05' is beyond a limit.*--censored half.*Do not blank"),
        ("a,label\nERR,x\n1,x\n", {}, "line 2, column 'a': 'ERR' is not a number.*--missing"),
        ("a,label\n", {}, "a header but no rows"),
        ("", {}, "holds no table"),
        (gzip.compress(CLEAN.encode(), mtime=0), {}, "not a table in plain text"),
        (CLEAN, {"ignore": ("a", "b")}, "no columns left"),
        (CLEAN, {"features": ("a", "label")}, "is the label"),
        (CLEAN, {"trained_on": ("a",)}, "did not start with: 'b'"),
        (CLEAN, {"trained_on": ("a", "b", "c")}, "no column 'c'"),
        ("t,a,label\n01/02/2024,1,x\n02/02/2024,1,x\n", {"time": "t"}, "line 2.*either way round.*%d/%m/%Y"),
        ("t,a,label\n2024-01-02,1,x\nsoon,1,x\n", {"time": "t"}, "line 3, column 't': 'soon' is not a date"),
        ("t,a,label\n1,1,x\n,1,x\n", {"time": "t"}, "line 3, column 't': the cell is empty"),
    ],
)
def test_message_names_the_cause(read, content, columns, message):
    with pytest.raises(TableError, match=message):
        read(content, **columns)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.csv.xz", "t.parquet", "t.XLSX"])
def test_a_file_that_is_cut_short_is_refused(read, name):
    with pytest.raises(TableError, match=f"Cannot read .*{name}"):
        read(SAME[name][:-30], name)


@pytest.mark.parametrize(
    ("first", "second", "time_format"),
    [
        ("2024-02-01", "2024-02-13", None),
        ("2024-02-01T01:00+01:00", "2024-02-13 00:00:00Z", None),
        ("01/02/2024", "13/02/2024", None),
        ("2/1/2024", "2/13/2024", None),
        ("2/1/24", "2/13/24", None),
        ("01.02.2024", "13.02.2024", None),
        ("1 Feb 2024", "13 Feb 2024", None),
        ("20240201", "20240213", None),
        ("24|032", "24|044", "%y|%j"),
    ],
)
def test_dates(read, first, second, time_format):
    table = read(
        f"t,a,label\n{first},1,x\n{second},1,x\n", time="t", notation=Notation(time_format=time_format)
    )
    assert table.times.tolist() == [pd.Timestamp(day).timestamp() for day in ("2024-02-01", "2024-02-13")]


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.234), (".", 1234)])
def test_an_option_settles_an_ambiguous_number(read, decimal, value):
    assert read("a\tlabel\n1,234\tx\n", notation=Notation(decimal=decimal)).X.item() == value


def test_a_change_of_encoding_far_down_is_named_and_an_option_cures_it(read):
    content = ("a,label\n" + "1.5,x\n" * 200_000 + "2,é\n").encode("cp1252")
    with pytest.raises(TableError, match=r"line 200002.*--encoding"):
        read(content)
    assert read(content, notation=Notation(encoding="cp1252")).labels[-1] == "é"


def test_columns_take_their_roles(read):
    table = read("ID,note,b,a,label\n007,hello,2,1,-1\n008,,4,3,none\n", id="id", ignore=("Note",))
    assert (table.features, table.ids.tolist(), table.labels.tolist()) == (
        ("b", "a"),
        ["007", "008"],
        [-1, "none"],
    )
    later = read("B,A\n2,1\n", trained_on=("a", "b"))
    assert (later.X.tolist(), later.labels.tolist()) == ([[1, 2]], [None])


def test_a_bad_cell_is_held_against_its_own_stream(tmp_path):
    (tmp_path / "t.csv").write_text("unit,a,label\nu,1,x\nv,oops,x\nv,worse,x\n")
    with open_table(tmp_path / "t.csv", Columns(stream="unit")) as reader:
        assert sum(map(len, reader)) == 3
    assert list(reader.faults) == ["v"]
    assert "line 3, column 'a'" in reader.faults["v"]


def test_too_many_features_are_refused_at_the_header(read):
    with pytest.raises(LimitError, match="100,001 features"):
        read(",".join(f"x{index}" for index in range(100_001)) + ",label\n")


@settings(derandomize=True, max_examples=60, deadline=None)
@given(
    values=st.lists(st.floats(allow_infinity=False), min_size=1, max_size=12),
    label=st.text('a,;\t"\n é猫', min_size=1).map(lambda text: f"a{text}a"),
    marks=st.sampled_from([",.", ";,", ";.", "\t.", "|."]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    block=st.integers(8, 40).map(lambda half: 2 * half),
)
def test_any_table_comes_back_exactly_in_blocks_of_any_size(
    tmp_path_factory, values, label, marks, encoding, block
):
    path = tmp_path_factory.getbasetemp() / "any.csv"
    frame = pd.DataFrame({"a": [0.5, *values], "label": label})
    frame.to_csv(path, index=False, sep=marks[0], decimal=marks[1], encoding=encoding)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "_BLOCK_BYTES", block)
        if any(line.count(marks[0]) == 1 for line in label.split("\n")[1:-1]):  # which could be a row
            with pytest.raises(TableError, match="quotes join these lines"):
                read_table(path, Columns())
            return
        table = read_table(path, Columns())
    np.testing.assert_array_equal(table.X[:, 0], frame["a"])
    assert set(table.labels) == {label}


@settings(derandomize=True, deadline=None)
@given(
    rows=st.lists(st.lists(st.sampled_from(["", "1", "x y", "a", "b", "label"]), max_size=4), max_size=8),
    block_bytes=st.integers(8, 60),
)
def test_ragged_rows_read_the_same_with_quotes_and_without(tmp_path_factory, rows, block_bytes):
    path = tmp_path_factory.mktemp("ragged") / "t.csv"
    too_long = [line for line, row in enumerate(rows, 2) if any(row[3:])]
    padded = enumerate(([*row, None, None, None][:3] for row in rows), 2)
    expected = [(line, row) for line, row in padded if any(row) and row != ["a", "b", "label"]]

    def read_cells():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cells, "_BLOCK_BYTES", block_bytes)
            with cells.open_cells(path, ["label"]) as table:
                return [
                    (line, block.cells[3 * at : 3 * at + 3].to_pylist())
                    for block in table.blocks
                    for at, line in enumerate(block.lines)
                ]

    for cell in (" {} ", '"{}"'):
        path.write_text("\n".join(["a,b,label", *(",".join(map(cell.format, row)) for row in rows)]))
        if too_long:
            with pytest.raises(TableError, match=f"line {too_long[0]}: there are 4 cells"):
                read_cells()
        else:
            assert read_cells() == expected


@pytest.mark.parametrize("units", ["degC,1/min,\n", "[V],-,text\nAvg,Smp,Smp\n"])
def test_rows_of_units_are_passed_over_aloud(read, units):
    with pytest.warns(UserWarning, match="taken for units"):
        table = read(CLEAN.replace("label\n", f"label\n{units}").replace("0.125", f"a,b,label\n{units}0.125"))
    np.testing.assert_array_equal(table.X, X)


@pytest.mark.parametrize("units", ["TS,", ",-"])
def test_a_row_with_no_time_and_no_number_is_units(read, units):
    with pytest.warns(UserWarning, match="line 2 has no numbers"):
        assert read(f"t,a,label\n{units},\n5,1,x\n", time="t").times.tolist() == [5]


def test_the_header_decides_which_commas_are_in_a_name(read):
    content = '"Battery, V",note,"T, in, C",b,label\n3,x,1,2,y\n'
    assert read(content, ignore=("note,Battery, V",)).features == ("T, in, C", "b")
    assert read(content, features=("T, in, C", "b")).X.tolist() == [[1, 2]]


@pytest.mark.parametrize(
    ("content", "codes"),
    [
        ("a,b,label\n-9999.0,err,-9999\n0,1,0\n", ("-9999,ERR",)),
        ("a;b;label\n-99,90;-99,9;-99,9\n0;1;0\n", ("-99,9",)),
    ],
)
def test_codes_for_a_missing_value(read, content, codes):
    table = read(content, notation=Notation(missing=codes))
    np.testing.assert_array_equal(table.X, [[np.nan, np.nan], [0, 1]])
    assert table.labels.tolist() == [None, 0]


def test_zero_as_a_code_is_still_a_class(read):
    assert read("a,label\n0,0\n", notation=Notation(missing=("0",))).labels.tolist() == [0]


@pytest.mark.parametrize(("censored", "below"), [("half", 0.025), ("limit", 0.05)])
def test_values_beyond_a_limit(read, censored, below):
    table = read("a;label\n<0,05;x\n> 9;x\n1,5;y\n", notation=Notation(censored=censored))
    assert table.X[:, 0].tolist() == [below, 9, 1.5]


def test_categories_are_names(read):
    table = read("batch,a,label\n1.0,1,x\nB,2,x\n,3,y\n1,4,y\n", categorical=("batch",))
    assert table.frame["batch"].cat.codes.tolist() == [0, 1, -1, 0]
    assert table[1:].frame.dtypes.astype(str).tolist() == ["category", "float64"]


def workbook(**sheets):
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        for name, cells_ in sheets.items():
            sheet = book.add_worksheet(name)
            sheet.hide() if name == "hidden" else sheet.activate()
            for place, cell in cells_.items():
                if str(cell).startswith("#"):
                    sheet.write_formula(place, "=1/0", None, cell)
                else:
                    sheet.write(place, cell)
    return file.getvalue()


TOP = {"A1": "a", "B1": "b", "C1": "label", "A2": 1.234, "B2": "2,5", "C2": "x"}


@pytest.mark.parametrize("decimal", [None, ","])
def test_typed_numbers_are_not_read_again_as_text(read, decimal):
    pq.write_table(pa.table({"a": [1.234], "b": ["2,5"], "label": ["x"]}), parquet := io.BytesIO())
    for name, content in ("t.xlsx", workbook(data=TOP)), ("t.parquet", parquet.getvalue()):
        assert read(content, name, Notation(decimal=decimal)).X.tolist() == [[1.234, 2.5]]


def test_error_cells(read):
    assert np.isnan(read(workbook(data=TOP | {"A2": "#N/A"}), "t.xlsx").X[0, 0])
    with pytest.raises(TableError, match="line 2, column 'a': '#DIV/0!' is not a number"):
        read(workbook(data=TOP | {"A2": "#DIV/0!"}), "t.xlsx")


def test_hidden_sheets_and_far_cells_cost_nothing(read):
    content = workbook(hidden=TOP | {"A2": 9}, notes={"A1": "x", "XFD1048576": "stray"}, data=TOP)
    tracemalloc.start()
    table, peak = read(content, "t.xlsx"), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (table.X.tolist(), peak < 50e6) == ([[1.234, 2.5]], True)


def test_blank_and_short_lines_of_a_wide_table_are_not_filled_out_at_once(tmp_path):
    header = ",".join(f"x{index}" for index in range(2000))
    (tmp_path / "t.csv").write_text(header + "\n" * 100_000 + "1\n" * 3000)
    with cells.open_cells(tmp_path / "t.csv", ["x0"]) as table:
        sizes = [len(block.cells) for block in table.blocks]
    assert (sum(sizes), max(sizes) < 3e6) == (2000 * 3000, True)


@pytest.mark.parametrize("kind", [pa.binary(), pa.large_binary(), pa.binary(2)], ids=str)
def test_an_ignored_column_may_hold_anything(read, kind):
    columns = {"a": [1.0], "raw": pa.array([b"\xff\xfe"], kind), "nested": [[1, 2]], "label": ["x"]}
    pq.write_table(pa.table(columns), file := io.BytesIO())
    assert read(file.getvalue(), "t.parquet", ignore=("raw", "nested")).X.tolist() == [[1]]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    values=st.lists(st.integers(-(10**7), 10**7) | st.none(), min_size=1, max_size=8),
    label=st.text("ab ,;é猫", min_size=1).map(lambda text: f"a{text}a"),
    start=st.datetimes(pd.Timestamp("1990-01-01"), pd.Timestamp("2060-01-01")),
    form=st.sampled_from(["xlsx", "parquet", "csv.gz", "csv.bz2", "tsv", "txt"]),
)
def test_any_table_reads_the_same_in_every_format(tmp_path_factory, values, label, start, form):
    path = tmp_path_factory.getbasetemp() / f"any.{form}"
    times = pd.date_range(start.replace(microsecond=0), periods=len(values) + 1, freq="7h")
    frame = pd.DataFrame({"t": times, "a": np.array([500, *values], dtype=float) / 1000, "label": label})
    if form in ("xlsx", "parquet"):
        (frame.to_excel if form == "xlsx" else frame.to_parquet)(path, index=False)
    else:
        frame.to_csv(path, index=False, na_rep="NA", sep={"tsv": "\t", "txt": " "}.get(form, ","))
    table = read_table(path, Columns(time="t"))
    np.testing.assert_array_equal(table.X[:, 0], frame["a"])
    np.testing.assert_allclose(table.times, [time.timestamp() for time in times], rtol=0, atol=1e-3)
    assert set(table.labels) == {label}


@pytest.mark.parametrize("name", ["t.csv", "t.txt", "t.csv.gz", "t.parquet", "t.xlsx"])
def test_a_spoilt_file_raises_only_our_errors(read, name):
    text = b"t,a,b,label\n14/03/25 1:00 PM,1.5,<2,x\n15 Mar 2025 24:00+01,-3e2,,y\n"
    whole = {"t.csv": text, "t.txt": text.replace(b",", b" "), "t.xlsx": SAME["t.XLSX"]}.get(name) or SAME[
        name
    ]
    rng, refused = np.random.default_rng(0), 0
    timed = {"time": "t"} if whole[:1] == b"t" else {}
    for _ in range(60):
        spoilt = bytearray(whole)
        for place in rng.integers(len(whole), size=rng.integers(1, 4)):
            spoilt[place] = rng.choice([*b'0123456789:/.,-" \n\r\t;e', 0, 0x81, 0xC3, 0xFF])
        try:
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                read(bytes(spoilt), name, Notation(censored="half", timezone="Europe/Berlin"), **timed)
        except TableError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("content", "code", "expected"),
    [
        ("a\tb\tlabel\n-99,9\t9\tx\n1,5\t-99\ty\n", "-99,9", [[np.nan, 9], [1.5, -99]]),
        ("a,b,label\n-99,9,x\n1.5,2,y\n", "-99,9", [[np.nan, np.nan], [1.5, 2]]),
        ("a;b;label\n-9999;9999;x\n1,5;2;y\n", "-9999,9999", [[np.nan, np.nan], [1.5, 2]]),
    ],
)
def test_a_comma_in_a_missing_code_follows_the_file(read, content, code, expected):
    np.testing.assert_array_equal(read(content, notation=Notation(missing=(code,))).X, expected)


@pytest.mark.parametrize("row", ["#REF!,#NUM!,", "\N{LESS-THAN OR EQUAL TO}LOD,,", "1,2,#REF!"])
def test_failed_cells_are_neither_units_nor_classes(read, row):
    with pytest.raises(TableError, match="line 2"):
        read(f"a,b,label\n{row}\n1,2,x\n")


def test_an_error_cell_may_stand_for_no_label(read):
    table = read("a,label\n1,#REF!\n2,x\n", notation=Notation(missing=("#REF!",)))
    assert table.labels.tolist() == [None, "x"]


def test_a_hole_in_aligned_columns_does_not_shift_the_rest(read):
    top = "    a     b  label\n  1.5   2.5      1\n"
    assert read(top + "  3.5   4.5\n").labels.tolist() == [1, None]
    with pytest.raises(TableError, match=r"line 3.*empty cell"):
        read(top + "        4.5      0\n")
