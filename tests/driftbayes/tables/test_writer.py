import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from driftbayes.tables import TableError, check_output, prediction_frame, write_table

CLASSES = ["=1+1", "@a", "-1", "-", 'a,"b"']
LINES = prediction_frame(np.eye(5), CLASSES, row=np.arange(5), id=None)


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.tsv", "\t"), ("a.csv.gz", ",")])
def test_formulas_are_inert_in_text_and_numbers_are_untouched(tmp_path, name, separator):
    write_table(LINES, tmp_path / name)
    table = pd.read_csv(tmp_path / name, sep=separator)
    assert table.columns.tolist() == ["row", "predicted", *(f"p_{label}" for label in CLASSES)]
    assert table["predicted"].tolist() == ["'=1+1", "'@a", "-1", "-", 'a,"b"']
    np.testing.assert_array_equal(table.iloc[:, 2:], np.eye(5))


def test_typed_formats_keep_text_as_it_is(tmp_path):
    write_table(LINES, tmp_path / "a.xlsx")
    write_table(LINES, tmp_path / "a.parquet")
    assert pd.read_excel(tmp_path / "a.xlsx", engine="calamine")["predicted"].tolist() == CLASSES
    assert pd.read_parquet(tmp_path / "a.parquet")["predicted"].tolist() == CLASSES


def test_a_failure_part_way_leaves_the_old_file_and_nothing_else(tmp_path):
    def tables():
        yield pa.table({"a": [1]})
        raise TableError("bad")

    (tmp_path / "a.csv").write_text("old")
    with pytest.raises(TableError):
        write_table(tables(), tmp_path / "a.csv")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize(
    ("name", "message"), [(".", "a folder"), ("no/a.csv", "not exist"), ("in.csv", "two purp")]
)
def test_hopeless_outputs_are_refused_beforehand(tmp_path, name, message):
    with pytest.raises(TableError, match=message):
        check_output(tmp_path / name, tmp_path / "in.csv")
