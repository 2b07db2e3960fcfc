"""Numeric tables, labelled texts and corpora read CSV and JSON in the same way."""

import json

import pytest

from onert_train import DataError
from onert_train.data.base import FormatHints
from onert_train.data.registry import open_path

RECORDS = [{"text": "good film", "label": "up"}, {"text": "bad film", "label": "down"}]


def read_as_classifier(path, **columns):
    texts, labels = open_path(path, FormatHints(expected="text", **columns)).train
    return list(zip(texts.texts, labels.read_all().tolist(), strict=True))


def read_as_language_model(path, **columns):
    (corpus,) = open_path(path, FormatHints(expected="corpus", **columns)).train
    return [(prompt["content"], answer["content"]) for prompt, answer in corpus.documents.values()]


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
