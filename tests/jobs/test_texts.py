"""Texts in tables and JSON lines, with each kind of tokenizer."""

import json

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, load
from onert_train.circle import metadata_schema as m
from onert_train.circle.tree import Table, Vector
from onert_train.data.given import contents_of
from onert_train.data.source import Pick
from onert_train.model import state_of
from onert_train.training.problem import pose
from tests.jobs.material import WORDS, review_files, reviews, write
from tests.jobs.models import named, reader, with_metadata
from tests.support import Recorder, require, run_litert

require("tokenizers")
TEXTS, LABELS = map(list, zip(*reviews(), strict=True))
FIRST = [2, 4, 13, 6, 9, 15, 3, 0]  # "The film is good!"


def fed(model, data, notes=None):
    source = pose(state_of(model), data, Settings(), print).training
    source.inspect((notes or Recorder()).on_note)
    return [feed.read(Pick(source.rows)) for feed in source.inputs]


@pytest.fixture
def folder(tmp_path):
    review_files(tmp_path)
    return tmp_path


def lines(form, header=""):
    return header + "".join(form.format(text, label) + "\n" for text, label in reviews())


@pytest.mark.parametrize(
    ("name", "content", "columns"),
    [
        ("a.csv", lines("{};{}", "Reviews of 2020\n\nText;Category\n"), {}),
        ("a.tsv", lines("{1}\t{0}", "stars\tsentence\n"), {}),
        (
            "a.csv",
            lines('7,"{}",x,{}', "id,Body,user,Mood\n"),
            {"text_column": "body", "label_column": "mood"},
        ),
        ("a.csv", lines('"{}",{}', "body,kind\n"), {"text_column": 0, "label_column": 1}),
        ("a.csv", lines('0,"{}",{}', ",text,label\n"), {}),
        ("a.json", lines('{{"text": "{}", "label": ["{}"]}}'), {}),
        ("a.csv", lines('"{}",{}'), {"text_column": 0, "label_column": 1}),
        (
            "a.jsonl",
            "".join(json.dumps({"label": b, "text": a}) + "\n\n" for a, b in reviews()),
            {},
        ),
    ],
)
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_form_gives_the_same_texts(tmp_path, name, content, columns, encoding):
    (tmp_path / name).write_text(content, encoding, newline="\r\n")
    contents = contents_of(Data.open(tmp_path / name, tokenizer="vocab.txt", **columns))
    assert list(contents.inputs[0].column.texts) == TEXTS
    assert contents.targets[0].column.whole().tolist() == LABELS


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.csv", "text,label\nfine,up\nwell, not so,down\ngood,up", "line 3 has 3 columns"),
        ("a.csv", 'text,label\n"two\nlines",up\nbad,\n', "line 4 has '' as its label"),
        ("a.csv", "text,label\n,up\nbad,down", "line 2 has no text"),
        ("a.csv", "text,a,b\ngood,x,y", "--label-column"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": ', "line 2 is not a JSON object"),
        ("a.jsonl", '{"text": "a", "label": 1}\n{"text": "b"}', "line 2 has '' as its label"),
    ],
)
def test_a_bad_row_is_named(folder, name, content, words):
    with pytest.raises(DataError, match=words):
        fed(reader(), Data.open(write(folder / name, content), tokenizer=folder / "vocab.txt"))


@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "vocab.txt"])
@pytest.mark.parametrize(
    "names", [("input_word_ids", "input_mask", "input_type_ids"), ("args_0", "args_1", "args_2")]
)
def test_ids_mask_and_segments_find_their_inputs(folder, tokenizer, names):
    data = Data.open(folder / "reviews.csv", tokenizer=folder / tokenizer)
    segments, ids, mask = fed(reader(names, order=(2, 0, 1)), data, notes := Recorder())
    assert (ids[0].tolist(), mask[0].tolist(), segments.any()) == (FIRST, [1] * 7 + [0], False)
    assert ids[-1].tolist() == [2, 4, 13, 14, 7, 12, 1, 3] and notes.said("4 of 12 texts")


def in_metadata(kind, options, files, names=("ids",)):
    unit = Table(children={1: Table(children=options)}).set(0, "B", kind)
    return with_metadata(reader(names), Table(children={m.Subgraph.INPUT_UNITS: [unit]}), files)


def test_a_model_brings_its_own_vocabulary(folder):
    data, words = Data.open(folder / "reviews.csv"), (folder / "vocab.txt").read_bytes()
    assert fed(in_metadata(m.BERT, {0: [named("v")]}, {"v": words}), data)[0][0].tolist() == FIRST
    words = b"<PAD> 0\n<START> 1\n<UNKNOWN> 2\nthe 4\nfilm 5\ngood 7"
    model = in_metadata(m.REGEX, {0: Vector.text(r"[^\w']+"), 1: [named("v")]}, {"v": words})
    assert fed(model, data)[0][0].tolist() == [1, 2, 5, 2, 7, 0, 0, 0]


def test_sentence_pieces_are_the_librarys_own(folder):
    library, prefix = require("sentencepiece"), str(folder / "pieces")
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=prefix, vocab_size=30, minloglevel=2
    )
    (ids,) = fed(reader(["x"], 30, 30), Data(TEXTS, LABELS, tokenizer=f"{prefix}.model"))
    wanted = library.SentencePieceProcessor(f"{prefix}.model").encode(TEXTS[0])
    assert ids[0].tolist() == wanted + [0] * (30 - len(wanted))


def test_it_learns_and_litert_agrees(folder):
    model, tokenizer = reader(), folder / "tokenizer.json"
    settings = Settings(num_classes="auto", epochs=40, learning_rate=0.05)
    assert (
        model.fit(Data.open(folder / "reviews.csv", tokenizer=tokenizer), settings).after.accuracy
        == 1
    )
    found = load(model.to_bytes()).predict(Data(TEXTS[:1], tokenizer=tokenizer))
    inputs = [np.array([row]) for row in (FIRST, np.sign(FIRST), [0] * 8)]
    assert found[0] == pytest.approx(run_litert(model.to_bytes(), inputs)[0][0], abs=1e-6)
    assert model.predict(Data(["\ud83d" + TEXTS[0]], tokenizer=tokenizer))[0] == pytest.approx(
        found[0]
    )
    assert (found.samples, found.answers[0][0].label) == (TEXTS[:1], "up")


@pytest.mark.parametrize(
    ("model", "options", "words"),
    [
        (reader, {}, "give --tokenizer"),
        (
            lambda: reader(words=len(WORDS) + 4),
            {"tokenizer": "vocab.txt"},
            "40 tokens, but the model knows 20",
        ),
        (reader, {"tokenizer": "reviews.csv"}, "is no tokenizer.json"),
        (reader, {"tokenizer": "vocab.txt", "sequence_length": 9}, "takes 8 tokens"),
    ],
)
def test_a_tokenizer_that_does_not_fit_is_refused(folder, monkeypatch, model, options, words):
    monkeypatch.chdir(folder)
    with pytest.raises(DataError, match=words):
        fed(model(), Data.open("reviews.csv", **options))


def test_a_label_that_is_also_a_usual_column_name_is_a_label(tmp_path):
    path = write(tmp_path / "a.tsv", "why\tquery\nfine\tcomment\nhow\tquery\nbad\tcomment")
    assert len(contents_of(Data.open(path, text_column=0, label_column=1)).inputs[0].column) == 4
    path = write(tmp_path / "b.csv", "a,b,label\n1,2,comment\n3,4,query")
    assert contents_of(Data.open(path)).inputs[0].column.shape == (2, 2)


def test_a_vocabulary_may_have_unicodes_line_breaks_as_tokens(folder):
    words = [*WORDS[:5], "\u2028", "\x85", *WORDS[7:]]
    (folder / "odd.txt").write_bytes("\r\n".join(words).encode("utf-8-sig"))
    ids, *_ = fed(reader(), Data(["is good!"], [0], tokenizer=folder / "odd.txt"))
    assert ids[0, 2:5].tolist() == FIRST[4:7]


def test_a_single_column_may_hold_semicolons(tmp_path):
    data = Data.open(write(tmp_path / "a.csv", "text\none; two\nthree\nfour\n"), text_column="text")
    assert contents_of(data).inputs[0].column.texts == ["one; two", "three", "four"]
