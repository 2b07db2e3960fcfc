import pytest

from onert_train import DataError
from onert_train.data.tables import read_table

PLAIN = "1,0.5,-2\n0,1.25,3e2\n2,7,0.125\n"
COMMAS = PLAIN.replace(",", ";").replace(".", ",")


def read(tmp_path, text, column=0, encoding="utf-8"):
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))
    return [part.array.tolist() for part in read_table(tmp_path / "t.csv", column)]


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\N{ZERO WIDTH NO-BREAK SPACE}" + PLAIN,
        *(PLAIN.replace("\n", end) for end in ("\r\n", "\r", "\n\n", ",\n", "\n,,\n")),
        *(PLAIN.replace(",", delimiter) for delimiter in (";", "\t", "|", " ", " , ")),
        COMMAS,
        '1,"0,5",-2\n0,"1,25",3e2\n2,7,"0,125"\n',
        "kind,a,b\n" + PLAIN,
        "Measurements of 2026\n\nkind,a,b\n" + PLAIN,
        "Export;;\n;;\nkind;a;b\n" + COMMAS,
        "Rows:,3\n" + PLAIN,
        "sep=;\n" + COMMAS,
        PLAIN.replace("-", "\N{MINUS SIGN}"),
    ],
)
def test_forms_that_mean_the_same(tmp_path, text):
    assert read(tmp_path, text) == [[[0.5, -2], [1.25, 300], [7, 0.125]], [1, 0, 2]]


def test_the_label_column_by_name_or_from_the_end(tmp_path):
    for column in "Label", -1, "2", None:
        assert read(tmp_path, "a,b,label\n1,2,é\n3,4,b\n", column, "utf-16") == [
            [[1, 2], [3, 4]],
            ["é", "b"],
        ]
    assert read(tmp_path, "label,0,1\ncat,1,2\n", "label") == [[[1, 2]], ["cat"]]
    assert read(tmp_path, "cat,1\ndog,2\n") == [[[1], [2]], ["cat", "dog"]]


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
def test_what_could_be_misread_is_refused(tmp_path, text, message):
    with pytest.raises(DataError, match=message):
        read(tmp_path, text)


def test_a_bad_label_is_found_by_its_line(cli, project):
    (project / "t.csv").write_text(
        "a,b,c,d,e,f,label\n\n" + "1,2,3,4,5,6,1\n" * 3 + "1,2,3,4,5,6,7\n"
    )
    assert "t.csv, line 6 holds 7" in cli("m.tflite", "--data", "t.csv", status=1).err
    assert (
        "no single column 'g'"
        in cli("m.tflite", "--data", "t.csv", "--label-column", "g", status=1).err
    )
