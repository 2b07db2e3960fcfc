"""Texts and chats take little more memory than their tokens, and the budget covers them."""

import json
import tracemalloc

import pytest

from onert_train import Data, Settings, load
from onert_train.tasks.selection import make_context
from onert_train.training.setup import prepare_run
from tests.builders.language_models import make_chats, write_bundle, write_chats
from tests.builders.task_datasets import make_reviews, write_text_dataset
from tests.builders.task_models import make_text_classifier
from tests.integration.test_memory_budget import train_within_budget
from tests.support import needs_linux, state_of


def write_reviews(path, count):
    """Write `count` reviews with long labels, in the format of the path's suffix."""
    reviews = make_reviews()
    records = [
        {"text": text, "label": label * 12} for text, label in reviews * (count // len(reviews))
    ]
    if path.suffix == ".csv":
        path.write_text("text,label\n" + "".join('"{text}",{label}\n'.format(**r) for r in records))
    else:
        path.write_text(json.dumps(records, indent=1))
    return path


def measure_reading(model, data, **settings):
    """Return the peak memory of reading and tokenizing the data, and the planner's estimate."""
    tracemalloc.start()
    try:
        setup = prepare_run(make_context(state_of(model), data, Settings(**settings)))
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return peak_bytes, sum(c.resident_bytes for c in {f.column for f in setup.training.inputs})


@pytest.mark.parametrize("name", ["a.csv", "a.json"])
def test_a_text_takes_memory_for_its_tokens_and_not_for_its_padding(tmp_path, name):
    write_text_dataset(tmp_path)
    model = make_text_classifier(length=512)

    def measure(count):
        data = Data.open(write_reviews(tmp_path / name, count), tokenizer=tmp_path / "vocab.txt")
        return measure_reading(model, data, num_classes="auto")

    measure(12)  # Imports the libraries.
    (small_peak, small_estimate), (peak, estimate) = measure(1200), measure(2400)
    assert (peak - small_peak) / 1200 < 300
    assert peak - small_peak < 1.5 * (estimate - small_estimate)


def test_a_chat_takes_little_memory(tmp_path):
    model = load(write_bundle(tmp_path / "m.litertlm"))

    def measure(count):
        path = write_chats(tmp_path / "a.jsonl", make_chats() * (count // 4))
        return measure_reading(model, Data.open(path))

    measure(4)  # Imports the libraries.
    (small_peak, small_estimate), (peak, estimate) = measure(200), measure(600)
    assert (peak - small_peak) / 400 < 600
    assert peak - small_peak < 1.5 * (estimate - small_estimate)


@needs_linux
def test_the_budget_covers_many_texts(tmp_path):
    write_text_dataset(tmp_path)
    make_text_classifier(length=512).save(tmp_path / "m.tflite")
    write_reviews(tmp_path / "a.csv", 12_000)
    options = ["--data", "a.csv", "--tokenizer", "vocab.txt", "--num-classes", "auto"]
    options += ["--batch-size", "1024", "--learning-rate", "0.01"]
    assert train_within_budget(tmp_path, 110, *options) == 110
