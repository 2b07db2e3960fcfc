"""Numeric tables are read as their author meant them, or the ambiguity is reported."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, load
from onert_train.data.base import FormatHints
from onert_train.data.tabular.numeric_table import read_table
from tests.builders.trained_classifiers import blob_model
from tests.support import blobs

PLAIN = "1,0.5,-2\n0,1.25,3e2\n2,7,0.125\n"
DECIMAL_COMMAS = PLAIN.replace(",", ";").replace(".", ",")
ROWS = [[0.5, 2.25, -1.0, 1], [1.5, 0.75, 3.0, 0], [2.5, 0.25, 1.0, 1], [0.25, 4.0, 1.5, 0]]


def read_columns(tmp_path, text, column=0, encoding="utf-8"):
    """Save the text as a file, and return its features and its labels."""
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return [
        result.array.tolist()
        for result in read_table(tmp_path / "t.csv", FormatHints(column)).train
    ]


def read_rows(tmp_path, text, column=None, encoding="utf-8"):
    """Save the text as a file, and return each sample's features followed by its label."""
    (tmp_path / "t.csv").write_text(text, encoding)
    return np.column_stack(
        [result.array for result in read_table(tmp_path / "t.csv", FormatHints(column)).train]
    ).tolist()


def format_csv(header, rows):
    return "".join(",".join(map(str, row)) + "\n" for row in ([header] if header else []) + rows)


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\N{ZERO WIDTH NO-BREAK SPACE}" + PLAIN,
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n")),
        *(PLAIN.replace(",", delimiter) for delimiter in (";", "\t", "|", " ", " , ")),
        DECIMAL_COMMAS,
        '1,"0,5",-2\n0,"1,25",3e2\n2,7,"0,125"\n',
        "kind,a,b\n" + PLAIN,
        "Measurements of 2026\n\nkind,a,b\n" + PLAIN,
        "Export;;\n;;\nkind;a;b\n" + DECIMAL_COMMAS,
        "Rows:,3\n" + PLAIN,
        "sep=;\n" + DECIMAL_COMMAS,
        PLAIN.replace("-", "\N{MINUS SIGN}"),
    ],
)
def test_csv_dialects_give_the_same_table(tmp_path, text):
    assert read_columns(tmp_path, text) == [[[0.5, -2], [1.25, 300], [7, 0.125]], [1, 0, 2]]


def test_the_label_column_is_found_by_name_or_position(tmp_path):
    for column in "Label", -1, "2", None:
        assert read_columns(tmp_path, "a,b,label\n1,2,é\n3,4,b\n", column, "utf-16") == [
            [[1, 2], [3, 4]],
            ["é", "b"],
        ]
    assert read_columns(tmp_path, "label,0,1\ncat,1,2\n", "label") == [[[1, 2]], ["cat"]]
    assert read_columns(tmp_path, "cat,1\ndog,2\n") == [[[1], [2]], ["cat", "dog"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN + "1,2\n", "line 4 has 2 columns"),
        ("1,2\n" + PLAIN, "line 1 has 2 columns"),
        (PLAIN + "1,2,3,4\n", "line 4 has 4 columns"),
        (PLAIN + "1,,3\n", "line 4 has an empty cell"),
        ("1,N/A,3\n" + PLAIN, "line 1 has 'N/A'"),
        (PLAIN + "Total,8,9\n", "line 4 has 'Total' as its label"),
        (PLAIN + ",8,9\n", "line 4 has '' as its label"),
        (PLAIN + "1,1_000,3\n", "'1_000'"),
        (PLAIN + '1,"1,234",3\n', "cannot be told apart"),
        ('1,"1,234",3\n0,5,6\n', "cannot be told apart"),
        ("1;1.234;3\n0;5;6\n", "cannot be told apart"),
        ("0,1,2\n" + PLAIN, "may be a header"),
        ("cat,1\ndog,2\nTotal,3\n", "line 3 is a 'Total' row"),
        ("label,0,1\n" + PLAIN, "no single column '0'"),
        ("a,b\n", "no row of numbers"),
        ("\n", "no rows"),
    ],
)
def test_ambiguous_or_damaged_tables_are_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read_columns(tmp_path, text)


def test_a_bad_label_is_reported_with_its_line(cli, project):
    (project / "t.csv").write_text(
        "a,b,c,d,e,f,label\n\n" + "1,2,3,4,5,6,1\n" * 3 + "1,2,3,4,5,6,7\n"
    )
    assert "t.csv, line 6 holds 7" in cli("m.tflite", "--data", "t.csv", status=1).err
    assert (
        "no single column 'g'"
        in cli("m.tflite", "--data", "t.csv", "--label-column", "g", status=1).err
    )


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ("F,label,e,d,c,b,a", None),
        ("x,label,e,d,c,b,a", "cannot be matched"),
        ("a,label,b,c,d,e,x", "cannot be matched"),
        ("u,label,v,w,x,y,z", "cannot be matched"),
    ],
)
def test_validation_columns_match_by_name(tmp_path, header, message):
    x, y = blobs()
    tables = {"a,b,c,d,e,f,label": np.c_[x, y], header: np.c_[x[:, 5], y, x[:, 4::-1]]}
    for name, (titles, values) in zip("tv", tables.items(), strict=True):
        np.savetxt(tmp_path / f"{name}.csv", values, delimiter=",", header=titles, comments="")
    data = Data.open(tmp_path / "t.csv", validation=Data.open(tmp_path / "v.csv"))
    if message:
        with pytest.raises(DataError, match=message):
            blob_model().fit(data)
    else:
        assert blob_model().fit(data).before.loss == pytest.approx(
            blob_model().evaluate(Data(x, y)).loss
        )


@pytest.mark.parametrize(
    ("header", "labels"),
    [
        ([0, 1, 2, 0], None),
        ([0, 1, 2, 3], None),
        ([400, 450, 500, "fruit"], "ab"),
        ([999.5, 987.1, 702.3, "kind"], "ab"),
    ],
)
def test_a_possible_header_of_numbers_is_refused(tmp_path, header, labels):
    rows = [[*row[:3], labels[row[3]] if labels else row[3]] for row in ROWS]
    with pytest.raises(DataError, match=r"line 1 .* may be a header"):
        read_rows(tmp_path, format_csv(header, rows), -1)
    assert len(read_rows(tmp_path, format_csv([*header[:3], "label"], rows))) == 4


def test_small_integer_samples_are_not_a_header(tmp_path):
    rows = [[0, 1, 1], [0, 0, 0], [1, 0, 1], [1, 1, 0]]
    assert read_rows(tmp_path, format_csv(None, rows), -1) == rows


@pytest.mark.parametrize(
    ("header", "index", "column"),
    [
        (["", "a", "b", "c", "label"], range(4), None),
        (["Unnamed: 0", "a", "b", "c", "label"], [7, 3, 9, 1], None),
        (['""', '"a"', '"b"', '"c"', '"y"'], ['"1"', '"2"', '"3"', '"4"'], "y"),
        (["a", "b", "c", "label"], ["Mazda", "Fiat", "Volvo", "Lotus"], None),
        (["", 0, 1, 2, 3], range(4), -1),
    ],
)
def test_an_index_column_is_not_a_feature(tmp_path, header, index, column):
    rows = [[name, *row] for name, row in zip(index, ROWS, strict=True)]
    assert read_rows(tmp_path, format_csv(header, rows), column) == ROWS


def test_an_extra_named_column_is_pointed_out(tmp_path):
    x, y = blobs()
    np.savetxt(
        tmp_path / "t.csv", np.c_[range(60), x, y], header="id a b c d e f label", comments=""
    )
    with pytest.raises(DataError, match="count as features: id, a"):
        blob_model().evaluate(Data.open(tmp_path / "t.csv"))


def test_excels_code_page_is_accepted_in_a_header_and_refused_in_a_label(tmp_path):
    header = ["°C", "µm", "c", "label"]
    assert read_rows(tmp_path, format_csv(header, ROWS), encoding="cp1252") == ROWS
    with pytest.raises(DataError, match=r"line 2 .* not UTF-8"):
        read_rows(tmp_path, format_csv(header, [[1, 2, 3, "café"]]), encoding="cp1252")


@pytest.mark.parametrize("name", ["target", "label", "class"])
def test_a_first_class_that_is_named_like_a_label_column_is_no_header(tmp_path, name):
    x, _ = blobs()
    labels = [name] * 15 + ["other"] * 45
    rows = [[*features, label] for features, label in zip(x.tolist(), labels, strict=True)]
    assert read_columns(tmp_path, format_csv(None, rows), -1)[1] == labels


def test_a_saved_model_remembers_its_columns(tmp_path):
    x, y = blobs()
    tables = {"a,b,c,d,e,f,label": np.c_[x, y], "label,f,e,d,c,b,a": np.c_[y, x[:, ::-1]]}
    for name, (titles, values) in zip("tv", tables.items(), strict=True):
        np.savetxt(tmp_path / f"{name}.csv", values, delimiter=",", header=titles, comments="")
    model = blob_model()
    model.fit(tmp_path / "t.csv", Settings(epochs=1, learning_rate=1e-4))
    model = load(model.to_bytes())
    assert model.evaluate(tmp_path / "v.csv").accuracy == 1
    expected = model.predict(x)[0]
    np.testing.assert_array_equal(model.predict(tmp_path / "v.csv")[0], expected)
    both = model.predict(Data.open([tmp_path / "v.csv", tmp_path / "t.csv"]))[0]
    np.testing.assert_allclose(both, np.r_[expected, expected], atol=1e-6)


@pytest.mark.parametrize("column", ["ID", 0, -5])
def test_an_ignored_column_is_not_a_feature(tmp_path, column):
    rows = [[f"no. {number}", *row] for number, row in enumerate(ROWS)]
    (tmp_path / "t.csv").write_text(format_csv(["id", "a", "b", "c", "label"], rows))
    with pytest.raises(DataError, match=r"line 2 has 'no. 0'.*--ignore-column"):
        read_table(tmp_path / "t.csv", FormatHints())
    features, _ = read_table(tmp_path / "t.csv", FormatHints(ignored_columns=[column])).train
    assert features.names == ["a", "b", "c"]


def test_a_column_of_file_names_beside_features_is_named_and_left_out(cli, project):
    x, y = blobs()
    rows = [[f"clip{i}.wav", *x[i].tolist(), y[i]] for i in range(len(x))]
    (project / "t.csv").write_text(format_csv(["file", *"abcdef", "label"], rows))
    assert "not used in t.csv: 'file'" in cli("eval", "m.tflite", "--data", "t.csv").out
