"""What instruments and scripts put into a file besides its rows is never dropped or changed in silence."""

import csv
import io
import re
import zipfile
from decimal import Decimal

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xlsxwriter
import xlwt
from hypothesis import given, settings
from hypothesis import strategies as st

from driftbayes.tables import Columns, Notation, TableError, cells, read_table, write_table

VALUES = np.random.default_rng(0).normal(10, 3, (30, 2)).round(3)
TABLE = pd.DataFrame(VALUES, columns=["a", "b"]).assign(label=["x", "y", None] * 10)
TIMED = TABLE.assign(t=pd.date_range("2025-03-01", periods=30, freq="h"))[["t", "a", "b", "label"]]
NAMED = TABLE.assign(sample=[f"S{row}" for row in range(30)])[["sample", "a", "b", "label"]]


@pytest.fixture
def read(tmp_path):
    def read(content, name="t.csv", missing=(), **columns):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_table(tmp_path / name, Columns(**columns), Notation(missing=missing))

    return read


COMMENTS = ["#", "# ", "#calibrated", '# said, "hello', "# one, two, three, four, five", "// lamp changed"]


@settings(derandomize=True, max_examples=40, deadline=None)
@given(
    comments=st.dictionaries(st.integers(0, 31), st.sampled_from(COMMENTS), max_size=5),
    separator=st.sampled_from(",;\t"),
    block_bytes=st.sampled_from([40, 200, 1 << 20]),
)
def test_comments_may_stand_anywhere(tmp_path_factory, comments, separator, block_bytes):
    lines = NAMED.assign(sample=["#1", "#A", "# 3"] * 10).to_csv(index=False, sep=separator).splitlines()
    for place in sorted(comments, reverse=True):
        lines.insert(place, comments[place])
    (path := tmp_path_factory.getbasetemp() / "comments.csv").write_text("\n".join(lines))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cells, "_BLOCK_BYTES", block_bytes)
        table = read_table(path, Columns(id="sample"))
    np.testing.assert_array_equal(table.X, VALUES)
    assert [lines[line - 1].split(separator)[0] for line in table.lines] == table.ids.tolist()


def test_a_hash_within_quotes_or_before_a_header_is_no_comment(read):
    table = read('# t,"temp\r\n(C)",label\n1,2,"x\n# y"\n#N/A,3,z\n', features=("t", "temp (C)"))
    np.testing.assert_array_equal(table.X, [[1, 2], [np.nan, 3]])
    assert table.labels.tolist() == ["x\n# y", "z"]


@pytest.mark.parametrize(
    "closing",
    [
        "END DATA",
        "*** End of report ***",
        "(30 rows)",
        "Exported 2025-03-04,,,",
        "------",
        "\x1a",
        "Operator: JS,,,",
    ],
)
@pytest.mark.parametrize(("table", "role"), [(TABLE, {}), (TIMED, {"time": "t"}), (NAMED, {"id": "sample"})])
def test_a_closing_line_is_passed_over_aloud(read, table, role, closing):
    with pytest.warns(UserWarning, match="line 32 has only the remark"):
        np.testing.assert_array_equal(read(table.to_csv(index=False) + closing, **role).X, VALUES)


@pytest.mark.parametrize("cut", ["2025-03-02 06:", "Sun Mar 2 2025", "S30", "ERR"])
def test_a_line_that_is_cut_short_is_no_closing_line(read, cut):
    for table, role in (TIMED, {"time": "t"}), (NAMED, {"id": "sample"}):
        with pytest.raises(TableError, match="line 32"):
            read(table.to_csv(index=False) + cut, **role)


def test_a_sample_without_readings_keeps_its_row(read):
    assert read(NAMED.to_csv(index=False) + "Row 7,,,\nend cap left,,,\n", id="sample").lines[-2] == 32


@pytest.mark.parametrize("formats", ["20d,14n,14n,10s", "A19,F8.3,E10.3,A4"])
def test_a_row_of_column_formats(read, formats):
    with pytest.warns(UserWarning, match="line 2 has no numbers"):
        table = read(TIMED.to_csv(index=False).replace("\n", f"\n{formats}\n", 1), time="t")
    np.testing.assert_array_equal(table.X, VALUES)


@pytest.mark.parametrize("block_bytes", [64, 1 << 20])
@pytest.mark.parametrize("name", ["Total", "", "Yhteensä"])
def test_a_row_of_totals_is_refused_by_its_name_or_its_sums(read, monkeypatch, name, block_bytes):
    monkeypatch.setattr(cells, "_BLOCK_BYTES", block_bytes)
    a, b = VALUES.sum(axis=0).round(1)
    with pytest.raises(TableError, match=r"line 32.*Remove it"):
        read(NAMED.to_csv(index=False) + f"{name},{a},{b},\n", id="sample")


def test_a_summary_that_could_be_no_sample_is_passed_over_aloud(read):
    with pytest.warns(UserWarning, match="line 32 is taken for a summary, 'Mean'"):
        assert len(read(TIMED.to_csv(index=False) + "Mean,10,10,\n", time="t")) == 30


@pytest.mark.parametrize("name", ["Min", "Max.", "SD", "Std. Dev.", "Count", "Day total", "Mean (n=30)"])
def test_a_statistic_among_the_identifiers_is_refused(read, name):
    for role in {"id": "sample"}, {"ignore": ("sample",)}:
        with pytest.raises(TableError, match=r"line 32.*looks like a summary"):
            read(NAMED.to_csv(index=False) + f"{name},1,2,\n" * 2, **role)


@pytest.mark.parametrize("block_bytes", [20, 1 << 20])
@pytest.mark.parametrize("footer", ["sum mean", "mean sum", "sum std max"])
def test_a_total_is_found_among_other_unnamed_statistics(read, monkeypatch, footer, block_bytes):
    monkeypatch.setattr(cells, "_BLOCK_BYTES", block_bytes)
    rows = TABLE[["a", "b"]].agg(footer.split()).round(2)
    with pytest.raises(TableError, match=f"line {32 + footer.split().index('sum')}: this is the total"):
        read(pd.concat([TABLE, rows]).to_csv(index=False))


def test_a_statistic_among_the_labels_is_refused_but_a_class_is_not(read):
    text, (a, b) = TABLE.to_csv(index=False), VALUES.mean(axis=0).round(2)
    for footer in f"{a},{b},Mean\n", f"{a},{b},Average\n", "1,2,Min\n17,18,Max\n":
        with pytest.raises(TableError, match=r"line 32.*looks like a summary"):
            read(text + footer)
    assert len(read(text + "3,15,Average\n")) == len(read(text.replace("x", "Max") + "3,15,Max\n")) == 31


def test_a_sample_may_be_named_like_a_remark(read):
    assert len(read(NAMED.to_csv(index=False).replace("S", "Lot: ") + "Lot: 30,,,\n", id="sample")) == 31


@pytest.mark.parametrize("place", [0, 2, 4])
@pytest.mark.parametrize("second", [11, 20])
def test_ditto_marks_swallow_no_rows(read, place, second):
    table = NAMED.copy()
    table.insert(place, "note", ["@" if row in (10, second) else "" for row in range(30)])
    text, roles = table.to_csv(index=False), {"id": "sample", "ignore": ("note",)}
    with pytest.raises(TableError, match=f"lines 12 to {second + 2}: .* ditto"):
        read(text.replace("@", '"'), **roles)
    assert len(read(text.replace("@", '"hot,\nwet, dark\nand late"'), **roles)) == 30


@pytest.mark.parametrize("block_bytes", [40, 1 << 20])
def test_padding_with_nuls_is_named(read, monkeypatch, block_bytes):
    monkeypatch.setattr(cells, "_BLOCK_BYTES", block_bytes)
    with pytest.raises(TableError, match="line 32: there are NUL bytes"):
        read(TABLE.to_csv(index=False) + "\0" * 50)
    with pytest.raises(TableError, match="--encoding"):
        read(TABLE.to_csv(index=False).encode("utf-16-le"))


def test_words_for_a_summary_may_be_ordinary_values(read):
    content = NAMED.assign(sample=["Total", "Dissolved"] * 15).to_csv(index=False)
    assert len(read(content, ignore=("sample",))) == len(read(content, categorical=("sample",))) == 30
    assert len(read(NAMED.replace("S0", "Total").to_csv(index=False), id="sample")) == 30  # it has a label


def weather():
    rng = np.random.default_rng(1)
    table = pd.DataFrame({"hPa": rng.integers(995, 1004, 90), "T, air": rng.normal(5, 3, 90).round(1)})
    table.loc[::9, "T, air"] = np.nan
    return table.to_numpy(), table.assign(label="x").to_csv(index=False, na_rep="999")


@pytest.mark.parametrize("codes", [("T, air=999",), ("t,_AIR=-1,999",), ("999", "T, air=999")])
def test_a_code_for_one_column(read, codes):
    X, content = weather()
    np.testing.assert_array_equal(read(content, missing=codes).X, X)


def test_codes_for_several_columns_in_one_entry(read):
    table = read("a,b,label\n0,0,0\nerr,1,1\n1,2,2\n", missing=("a=0,ERR,b=1,label=0",))
    np.testing.assert_array_equal(table.X, [[np.nan, 0], [np.nan, np.nan], [1, 2]])
    assert table.labels.tolist() == [None, 1, 2]
    with pytest.raises(TableError, match="has no column 'c'"):
        read("a,b,label\n1,2,x\n", missing=("c=0",))


def test_a_bare_code_never_blanks_ordinary_values(read):
    X, content = weather()
    with pytest.warns(UserWarning, match="column 'hPa'.*is kept"):
        np.testing.assert_array_equal(read(content, missing=("999",)).X, X)
    with pytest.raises(TableError, match=r"column 'births'.*COLUMN=0"):
        read("births,glucose,label\n0,90,x\n1,0,y\n4,120,x\n", missing=("0",))


@pytest.mark.parametrize(
    "spans",
    [
        ["08:00-09:00", "11:30-12:30"],
        ["8:00-9:00", "9:00-10:00", "10:00-11:00"],
        ["22:00-06:00"],
        ["0800-0900"],
        ["08:00:00-09:00:00"],
        ["08:00 - 09:00"],
        ["8:00 AM-9:00 AM"],
    ],
)
def test_a_span_of_hours_is_not_an_offset(read, spans):
    with pytest.raises(TableError, match=r"line 2.*span.*Keep only its start"):
        read("t,a,label\n" + "".join(f"2025-03-01 {span},1,x\n" for span in spans), time="t")


@pytest.mark.parametrize("form", ["%Y-%m-%d %H:%M%:z", "%Y-%m-%d %H:%M:%S%:z", "%Y-%m-%dT%H:%M%z"])
def test_offsets_west_of_greenwich_are_no_spans(read, form):
    times = pd.date_range("2025-03-09", periods=6, freq="h", tz="America/New_York")
    content = "t,a,label\n" + "".join(f"{time.to_pydatetime():{form}},1,x\n" for time in times)
    assert read(content, time="t").times.tolist() == [time.timestamp() for time in times]


def by_openpyxl(rows):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


def by_xlsxwriter(rows):
    with xlsxwriter.Workbook(file := io.BytesIO()) as book:
        sheet = book.add_worksheet()
        for line, row in enumerate(rows):
            sheet.write_row(line, 0, row)
    return file.getvalue()


@pytest.mark.parametrize("write", [by_openpyxl, by_xlsxwriter])
@pytest.mark.parametrize(("row", "column"), [(["=1+1", "=2+2"], "a"), ([1, 2, '=IF(A3>0,"x","y")'], "label")])
def test_a_formula_without_a_result_is_refused(read, write, row, column):
    content = write([["a", "b", "label"], [0, None, "x"], row])
    with pytest.raises(TableError, match=f"line 3, column '{column}': the formula has no result"):
        read(content, "t.xlsx")


def test_the_saved_results_of_formulas_are_read(read):
    results = iter([b"><f>1-1</f><v>0</v>", b' t="str"><f>""</f><v></v>'])
    source = zipfile.ZipFile(io.BytesIO(by_xlsxwriter([["a", "b", "label"], ["=1", "=2", "x"]])))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as saved:
        for name in source.namelist():
            content = source.read(name).replace(b' fullCalcOnLoad="1"', b"")
            saved.writestr(name, re.sub(rb"><f>\d</f><v>0</v>", lambda _: next(results), content))
    np.testing.assert_array_equal(read(file.getvalue(), "t.xlsx").X, [[0, np.nan]])


def test_a_workbooks_escapes_are_undone_and_text_like_them_is_kept(read):
    ids = ["tile_x0012_y3", "a\rb", "_x005F_"]
    content = by_xlsxwriter([["id", "a", "label"], *([one, 1.5, "ok\r"] for one in ids)])
    table = read(content, "t.xlsx", id="id")
    assert (table.ids.tolist(), set(table.labels)) == (ids, {"ok"})


def test_error_cells_of_an_xls(read):
    book = xlwt.Workbook()
    book.add_sheet("empty")
    sheet = book.add_sheet("data")
    for column, (name, value) in enumerate({"a": 0.1 + 0.2, "b": 2, "label": "x"}.items(), 1):
        sheet.write(2, column, name)
        sheet.write(3, column, value)
    sheet.row(4).set_cell_error(1, "#N/A!")
    sheet.row(4).set_cell_error(2, "#DIV/0!")
    book.save(file := io.BytesIO())
    with pytest.raises(TableError, match="line 5, column 'b': '#DIV/0!' is not a number"):
        read(file.getvalue(), "t.xls")
    table = read(file.getvalue(), "t.xls", missing=("#DIV/0!",))
    np.testing.assert_array_equal(table.X, [[0.1 + 0.2, 2], [np.nan, np.nan]])


def test_error_cells_of_an_ods(read):
    cell = '<table:table-cell office:value-type="string"{}><text:p>{}</text:p></table:table-cell>'.format
    failed = cell(' office:string-value="" calcext:value-type="error"', "Err:502")
    rows = cell("", "a") + cell("", "label"), failed + cell("", "x")
    body = "".join(f"<table:table-row>{row}</table:table-row>" for row in rows)
    with zipfile.ZipFile(file := io.BytesIO(), "w") as book:
        book.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        book.writestr("META-INF/manifest.xml", "<manifest:manifest/>")
        book.writestr("content.xml", f'<table:table table:name="data">{body}</table:table>')
    with pytest.raises(TableError, match="line 2, column 'a': 'Err:502' is not a number"):
        read(file.getvalue(), "t.ods")


@pytest.mark.parametrize("role", [{"id": "c"}, {"categorical": ("c",)}])
def test_an_error_cell_is_neither_an_identifier_nor_a_category(read, role):
    with pytest.raises(TableError, match="column 'c': '#REF!' is a spreadsheet's error"):
        read("c,a,label\n#REF!,1,x\n", **role)


def test_text_under_the_name_of_a_workbook(read):
    np.testing.assert_array_equal(read(TABLE.to_csv(index=False, sep="\t"), "t.xls").X, VALUES)


def parquet(**columns):
    pq.write_table(pa.table({"a": [1.5, 2.5], "label": ["x", "y"]} | columns), file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize("unit", ["s", "ms", "us", "ns"])
def test_a_duration_is_a_time_in_any_unit_and_never_a_bare_number(read, unit):
    content = parquet(day=["2025-03-01"] * 2, clock=pa.array(pd.to_timedelta(["1h", "90min"]).as_unit(unit)))
    times = read(content, "t.parquet", time="day,clock").times
    assert (times - pd.Timestamp("2025-03-01").timestamp()).tolist() == [3600, 5400]
    with pytest.raises(TableError, match=r"column 'clock'.*such as seconds"):
        read(content, "t.parquet", ignore=("day",))


@pytest.mark.parametrize("kind", [pa.float64(), pa.decimal128(38, 10), pa.decimal128(20, 0)], ids=str)
def test_whole_numbers_keep_their_digits_in_any_type(read, kind):
    column = pa.array([Decimal(0), Decimal(12345678901234)]).cast(kind)
    table = read(parquet(serial=column, label=column, a=column), "t.parquet", id="serial")
    assert table.ids.tolist() == ["0", "12345678901234"]
    assert table.labels.tolist() == table.X[:, 0].tolist() == [0, 12345678901234]


@pytest.mark.parametrize("cell", ["12.5 mg", "45%", "about 3", "2025-03-01"])
def test_a_cell_that_holds_a_value_is_not_offered_to_missing(read, cell):
    with pytest.raises(TableError, match="line 3") as refusal:
        read(f"a,b,label\n1,2,x\n{cell},3,y\n")
    assert "--missing" not in str(refusal.value)


@settings(derandomize=True, max_examples=50, deadline=None)
@given(texts=st.lists(st.text('a,"\r\n\t é', max_size=5), min_size=1, max_size=4), tabs=st.booleans())
def test_any_text_is_written_as_the_csv_module_reads_it(tmp_path_factory, texts, tabs):
    path = tmp_path_factory.getbasetemp() / ("out.tsv" if tabs else "out.csv")
    rows = [[f"a{text}", "1"] for text in texts]
    write_table(pd.DataFrame(rows, columns=rows[0]), path)
    with path.open(newline="", encoding="utf-8") as file:
        assert list(csv.reader(file, delimiter="\t" if tabs else ",", strict=True)) == [rows[0], *rows]
