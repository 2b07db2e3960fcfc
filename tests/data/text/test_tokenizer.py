"""Each kind of tokenizer gives a text classifier the right inputs."""

import numpy as np
import pytest

from onert_train import Data, DataError, Settings, load
from onert_train.circle import metadata_schema as m
from onert_train.circle.flatbuffer import Table, Vector
from onert_train.data.feed import BatchIndex
from onert_train.messages import Notifier
from onert_train.tasks.selection import make_context
from onert_train.training.setup import prepare_run
from tests.builders.task_datasets import REVIEW_TOKENS, make_reviews, write_text_dataset
from tests.builders.task_models import (
    make_named_table,
    make_text_classifier,
    with_subgraph_metadata,
)
from tests.support import Recorder, require, run_litert, state_of

require("tokenizers")
TEXTS, LABELS = map(list, zip(*make_reviews(), strict=True))
FIRST_TEXT_IDS = [2, 4, 13, 6, 9, 15, 3, 0]  # "The film is good!"


@pytest.fixture
def folder(tmp_path):
    """A folder with reviews.csv, vocab.txt and tokenizer.json."""
    write_text_dataset(tmp_path)
    return tmp_path


def read_model_inputs(model, data, recorder=None):
    """Return the array that each of the model's inputs gets for the whole dataset."""
    source = prepare_run(make_context(state_of(model), data, Settings())).training
    source.inspect(Notifier((recorder or Recorder()).on_note))
    return [feed.read(BatchIndex(source.rows)) for feed in source.inputs]


def model_with_tokenizer(kind, options, files, names=("ids",)):
    unit = Table(children={1: Table(children=options)}).set(0, "B", kind)
    return with_subgraph_metadata(
        make_text_classifier(names),
        Table(children={m.SubgraphMetadataField.INPUT_UNITS: [unit]}),
        files,
    )


@pytest.mark.parametrize("tokenizer", ["tokenizer.json", "vocab.txt"])
@pytest.mark.parametrize(
    "names", [("input_word_ids", "input_mask", "input_type_ids"), ("args_0", "args_1", "args_2")]
)
def test_ids_mask_and_segments_find_their_inputs(folder, tokenizer, names):
    data = Data.open(folder / "reviews.csv", tokenizer=folder / tokenizer)
    segments, ids, mask = read_model_inputs(
        make_text_classifier(names, order=(2, 0, 1)), data, recorder := Recorder()
    )
    assert (ids[0].tolist(), mask[0].tolist(), segments.any()) == (
        FIRST_TEXT_IDS,
        [1] * 7 + [0],
        False,
    )
    assert ids[-1].tolist() == [2, 4, 13, 14, 7, 12, 1, 3] and recorder.said("4 of 12 texts")


def test_the_vocabulary_in_a_models_metadata_is_used(folder):
    data = Data.open(folder / "reviews.csv")
    words = (folder / "vocab.txt").read_bytes()
    assert (
        read_model_inputs(
            model_with_tokenizer(m.BERT, {0: [make_named_table("v")]}, {"v": words}), data
        )[0][0].tolist()
        == FIRST_TEXT_IDS
    )
    words = b"<PAD> 0\n<START> 1\n<UNKNOWN> 2\nthe 4\nfilm 5\ngood 7"
    model = model_with_tokenizer(
        m.REGEX, {0: Vector.from_text(r"[^\w']+"), 1: [make_named_table("v")]}, {"v": words}
    )
    assert read_model_inputs(model, data)[0][0].tolist() == [1, 2, 5, 2, 7, 0, 0, 0]


def test_sentencepiece_ids_match_the_library(folder):
    library = require("sentencepiece")
    prefix = str(folder / "pieces")
    library.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix=prefix, vocab_size=30, minloglevel=2
    )
    (ids,) = read_model_inputs(
        make_text_classifier(["x"], 30, 30), Data(TEXTS, LABELS, tokenizer=f"{prefix}.model")
    )
    expected = library.SentencePieceProcessor(f"{prefix}.model").encode(TEXTS[0])
    assert ids[0].tolist() == expected + [0] * (30 - len(expected))


def test_a_text_classifier_learns_and_litert_agrees(folder):
    model = make_text_classifier()
    tokenizer = folder / "tokenizer.json"
    settings = Settings(num_classes="auto", epochs=40, learning_rate=0.05)
    assert (
        model.fit(Data.open(folder / "reviews.csv", tokenizer=tokenizer), settings).after.accuracy
        == 1
    )
    prediction = load(model.to_bytes()).predict(Data(TEXTS[:1], tokenizer=tokenizer))
    inputs = [np.array([row]) for row in (FIRST_TEXT_IDS, np.sign(FIRST_TEXT_IDS), [0] * 8)]
    assert prediction[0] == pytest.approx(run_litert(model.to_bytes(), inputs)[0][0], abs=1e-6)
    assert model.predict(Data(["\ud83d" + TEXTS[0]], tokenizer=tokenizer))[0] == pytest.approx(
        prediction[0]
    )
    assert (prediction.samples, prediction.answers[0][0].label) == (TEXTS[:1], "up")


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        (make_text_classifier, {}, "give --tokenizer"),
        (
            lambda: make_text_classifier(vocab_size=len(REVIEW_TOKENS) + 4),
            {"tokenizer": "vocab.txt"},
            "40 tokens, but the model knows 20",
        ),
        (make_text_classifier, {"tokenizer": "reviews.csv"}, "is no tokenizer.json"),
        (make_text_classifier, {"tokenizer": "vocab.txt", "sequence_length": 9}, "takes 8 tokens"),
    ],
)
def test_a_tokenizer_that_does_not_fit_is_refused(folder, monkeypatch, model, options, message):
    monkeypatch.chdir(folder)
    with pytest.raises(DataError, match=message):
        read_model_inputs(model(), Data.open("reviews.csv", **options))


def test_a_vocabulary_may_have_unicode_line_breaks_as_tokens(folder):
    words = [*REVIEW_TOKENS[:5], "\u2028", "\x85", *REVIEW_TOKENS[7:]]
    (folder / "odd.txt").write_bytes("\r\n".join(words).encode("utf-8-sig"))
    ids, *_ = read_model_inputs(
        make_text_classifier(), Data(["is good!"], [0], tokenizer=folder / "odd.txt")
    )
    assert ids[0, 2:5].tolist() == FIRST_TEXT_IDS[4:7]
