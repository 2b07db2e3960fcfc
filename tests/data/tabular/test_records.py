"""Numeric tables, labelled texts and corpora read CSV and JSON in the same way."""

import json

import pytest

from onert_train import DataError
from onert_train.data.base import FormatHints
from onert_train.data.registry import open_path
from onert_train.data.tabular.json_records import iterate_json_records

RECORDS = [{"text": "good film", "label": "up"}, {"text": "bad film", "label": "down"}]


def read_as_classifier(path, **columns):
    texts, labels = open_path(path, FormatHints(expected="text", **columns)).train
    return list(zip(texts.texts, labels.read_all().tolist(), strict=True))


def read_as_language_model(path, **columns):
    (corpus,) = open_path(path, FormatHints(expected="corpus", **columns)).train
    return [(prompt["content"], answer["content"]) for prompt, answer in corpus.documents]


@pytest.mark.parametrize("read", [read_as_classifier, read_as_language_model])
@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.json", json.dumps(RECORDS, indent=2), {}),
        ("a.jsonl", "\n".join(map(json.dumps, RECORDS)).replace("text", " Text "), {}),
        ("a.txt", "\n".join(map(json.dumps, RECORDS)), {}),
        ("a.csv", "Exported,2026\ntext,label\ngood film,up\nbad film,down", {}),
        ("a.csv", "good film,up\nbad film,down", {"text_column": 0, "label_column": -1}),
    ],
)
def test_each_reader_accepts_the_same_files(tmp_path, read, name, content, columns):
    (tmp_path / name).write_text(content)
    pairs = read(tmp_path / name, **{"label_column": "label"} | columns)
    assert pairs == [("good film", "up"), ("bad film", "down")]


@pytest.mark.parametrize("read", [read_as_classifier, read_as_language_model])
def test_an_error_in_indented_json_is_reported_with_its_line(tmp_path, read):
    (tmp_path / "a.json").write_text(json.dumps(RECORDS, indent=2).replace('"down"', "down"))
    with pytest.raises(DataError, match="line 8 is not JSON"):
        read(tmp_path / "a.json", label_column="label")


def test_a_text_column_name_that_occurs_twice_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("body,body,label\ngood,fine,up\nbad,poor,down")
    with pytest.raises(DataError, match="no single column 'body'"):
        read_as_classifier(tmp_path / "a.csv", text_column="body")


@pytest.mark.parametrize("read", [read_as_classifier, read_as_language_model])
@pytest.mark.parametrize("later_row", ["neg,bad film", 'neg,"bad, bad film"', 'neg,a film of 5"'])
def test_an_open_quote_is_refused_with_its_line(tmp_path, read, later_row):
    lines = ["label,text", *(f"{label},film {i}" for i in range(50) for label in ("pos", "neg"))]
    lines[6] = 'pos,"good film'
    lines[60] = later_row
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(DataError, match="line 7 is not CSV text"):
        read(tmp_path / "a.csv", label_column="label")


@pytest.mark.parametrize("read", [read_as_classifier, read_as_language_model])
@pytest.mark.parametrize("header", ["Satz,Klasse\n", ""])
@pytest.mark.parametrize("position", [0, 5])
def test_a_class_with_one_row_is_a_sample_and_a_header_is_not(tmp_path, read, header, position):
    pairs = [(f"der Film ist {i} wert", ["gut", "mies"][i % 2]) for i in range(10)]
    pairs.insert(position, ("so etwas gibt es nur einmal", "selten"))
    (tmp_path / "a.csv").write_text(header + "\n".join(map(",".join, pairs)))
    assert read(tmp_path / "a.csv", text_column=0, label_column=1) == pairs


def test_a_first_row_that_may_be_a_header_or_a_sample_is_refused(tmp_path):
    (tmp_path / "a.csv").write_text("Satz,Klasse\ntop,gut\nfad,mies\nfein,gut\n")
    with pytest.raises(DataError, match=r"line 1 .* may be a header"):
        read_as_classifier(tmp_path / "a.csv", text_column=0)
    assert len(read_as_classifier(tmp_path / "a.csv", text_column="Satz")) == 3


def test_spaces_inside_quotes_are_kept(tmp_path):
    (tmp_path / "a.csv").write_text('prompt,completion\nThe sky is," blue"\n"Grass is ", green ')
    pairs = read_as_language_model(tmp_path / "a.csv")
    assert pairs == [("The sky is", " blue"), ("Grass is ", "green")]


@pytest.mark.parametrize("indent", [None, 0, 2])
@pytest.mark.parametrize("count", [0, 1, 900])
def test_a_json_list_is_read_in_pieces_as_it_is_at_once(tmp_path, indent, count):
    items = [[{"text": 'a],"' * (i % 7)}, 10**9 + i, "é" * 3 * i][i % 3] for i in range(count)]
    text = json.dumps(items, indent=indent)
    (tmp_path / "a.json").write_text(f"\n {text}\n")
    assert [record.value for record in iterate_json_records(tmp_path / "a.json")] == items
    for damaged in text[:-1], text[:-1] + ",]", text + "x":
        (tmp_path / "a.json").write_text(damaged)
        with pytest.raises(DataError, match="is not JSON"):
            list(iterate_json_records(tmp_path / "a.json"))


def test_json_lines_may_each_be_a_list(tmp_path):
    (tmp_path / "a.jsonl").write_text("[1, 2]\n\n[3]\n")
    records = list(iterate_json_records(tmp_path / "a.jsonl"))
    assert records == [(1, [1, 2], "line"), (3, [3], "line")]
