"""Texts and their labels in CSV files and JSON lines."""

import json

import pytest

from onert_train import Data, DataError, Settings, load
from tests.builders.task_datasets import make_reviews, write_file, write_text_dataset
from tests.builders.task_models import make_text_classifier
from tests.data.text.test_tokenizer import LABELS, TEXTS, read_model_inputs


def format_reviews(row_format, header=""):
    return header + "".join(row_format.format(text, label) + "\n" for text, label in make_reviews())


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", format_reviews("{};{}", "Reviews of 2020\n\nText;Category\n"), {}),
        ("a.tsv", format_reviews("{1}\t{0}", "stars\tsentence\n"), {}),
        (
            "a.csv",
            format_reviews('7,"{}",x,{}', "id,Body,user,Mood\n"),
            {"text_column": "body", "label_column": "mood"},
        ),
        ("a.csv", format_reviews('"{}",{}', "body,kind\n"), {"text_column": 0, "label_column": 1}),
        ("a.csv", format_reviews('0,"{}",{}', ",text,label\n"), {}),
        ("a.json", format_reviews('{{"text": "{}", "label": ["{}"]}}'), {}),
        ("a.csv", format_reviews('"{}",{}'), {"text_column": 0, "label_column": 1}),
        (
            "a.jsonl",
            "".join(json.dumps({"label": b, "text": a}) + "\n\n" for a, b in make_reviews()),
            {},
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_file_format_gives_the_same_texts(tmp_path, name, content, columns, encoding):
    (tmp_path / name).write_text(content, encoding, newline="\r\n")
    contents = Data.open(tmp_path / name, tokenizer="vocab.txt", **columns).load()
    assert list(contents.inputs[0].column.texts) == TEXTS
    assert contents.targets[0].column.read_all().tolist() == LABELS


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "text,label\nfine,up\nwell, not so,down\ngood,up", "line 3 has 3 columns"),
        ("a.csv", 'text,label\n"two\nlines",up\nbad,\n', "line 4 has '' as its label"),
        ("a.csv", "text,label\n,up\nbad,down", "line 2 has no text"),
        ("a.csv", "text,a,b\ngood,x,y", "--label-column"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', "line 2 is not JSON"),
        ("a.jsonl", '{"text": "a", "label": 1}\n[1]', "line 2 is not a JSON object"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2 has '' as its label"),
    ],
)
def test_a_bad_row_is_reported_with_its_line(tmp_path, name, content, message):
    write_text_dataset(tmp_path)
    with pytest.raises(DataError, match=message):
        read_model_inputs(
            make_text_classifier(),
            Data.open(write_file(tmp_path / name, content), tokenizer=tmp_path / "vocab.txt"),
        )


def test_a_label_that_is_also_a_usual_column_name_is_a_label(tmp_path):
    path = write_file(tmp_path / "a.tsv", "why\tquery\nfine\tcomment\nhow\tquery\nbad\tcomment")
    assert len(Data.open(path, text_column=0, label_column=1).load().inputs[0].column) == 4
    path = write_file(tmp_path / "b.csv", "a,b,label\n1,2,comment\n3,4,query")
    assert Data.open(path).load().inputs[0].column.shape == (2, 2)


def test_a_single_column_may_hold_semicolons(tmp_path):
    data = Data.open(
        write_file(tmp_path / "a.csv", "text\none; two\nthree\nfour\n"), text_column="text"
    )
    assert list(data.load().inputs[0].column.texts) == ["one; two", "three", "four"]


@pytest.mark.parametrize(
    "names", [("-1", "1"), ("2019", "2020"), ("NA", "EU"), ("café", "tea"), ("1", "-1")]
)
def test_any_two_labels_are_two_classes(tmp_path, names):
    write_text_dataset(tmp_path)
    labels = [names[label == "up"] for label in LABELS]
    spelled = [*labels[:-1], labels[-1].replace("é", "e\N{COMBINING ACUTE ACCENT}")]
    rows = "".join(f'"{text}",{label}\n' for text, label in zip(TEXTS, spelled, strict=True))
    (tmp_path / "a.csv").write_text(f"text,label\n{rows}", "utf-8")
    model = make_text_classifier()
    data = Data.open(tmp_path / "a.csv", tokenizer=tmp_path / "vocab.txt")
    model.fit(data, Settings(num_classes="auto", epochs=30, learning_rate=0.1))
    model = load(model.to_bytes())
    assert model.evaluate(tmp_path / "a.csv").accuracy == 1
    assert [answers[0].label for answers in model.predict(Data(TEXTS)).answers] == labels


def test_a_json_list_of_strings_is_a_list_of_texts(tmp_path):
    data = Data.open(write_file(tmp_path / "a.json", json.dumps(TEXTS)), tokenizer="vocab.txt")
    assert list(data.load().inputs[0].column.texts) == TEXTS


@pytest.mark.parametrize(("header", "ignored"), [("file,body,mood", ()), ("n,body,mood", "n")])
def test_file_names_and_ignored_columns_are_not_the_labels(tmp_path, header, ignored):
    first_cell = "7" if ignored else "a.jpg"
    path = write_file(tmp_path / "a.csv", format_reviews(first_cell + ',"{}",{}', f"{header}\n"))
    contents = Data.open(path, text_column="body", ignore_column=ignored).load("text")
    assert contents.targets[0].column.read_all().tolist() == LABELS
