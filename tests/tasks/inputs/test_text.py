"""Texts become the token ids that the model's app would give it."""

import pytest

from onert_train import Data, DataError, Settings, load
from onert_train.circle import metadata_schema
from tests.builders.task_datasets import REVIEW_TOKENS, write_file, write_text_dataset
from tests.builders.task_models import make_named_table, make_text_classifier
from tests.data.text.test_tokenizer import TEXTS, model_with_tokenizer, read_model_inputs
from tests.support import Recorder


def test_a_bert_vocabulary_in_the_metadata_lower_cases_only_ascii_as_mediapipe_does():
    tokens = [*REVIEW_TOKENS, "über", "uber", "Über"]
    files = {"v": "\n".join(tokens).encode()}
    model = model_with_tokenizer(metadata_schema.BERT, {0: [make_named_table("v")]}, files)
    (ids,) = read_model_inputs(model, Data(["ÜBER über The film!"], [0]))
    assert " ".join(tokens[i] for i in ids[0]) == "[CLS] Über über the film ! [SEP] [PAD]"


def test_texts_of_unknown_tokens_are_refused_for_training_but_still_predicted(tmp_path):
    write_text_dataset(tmp_path)
    data = Data(["хорошо", "очень плохо"], [0, 1], tokenizer=tmp_path / "vocab.txt")
    with pytest.raises(DataError, match=r"100% of the words .* are unknown"):
        make_text_classifier().fit(data)
    assert len(make_text_classifier().predict(data, None, recorder := Recorder())[0]) == 2
    assert recorder.said("are unknown")


def test_a_saved_model_remembers_its_tokenizer_and_length(tmp_path):
    path = write_text_dataset(tmp_path)
    data = Data.open(path, tokenizer=tmp_path / "vocab.txt", sequence_length=5)
    model = make_text_classifier()
    model.fit(data, Settings(num_classes="auto", epochs=0))
    ids, mask, _ = read_model_inputs(load(model.to_bytes()), Data.open(path))
    assert ids[0].tolist() == [2, 4, 13, 6, 3, 0, 0, 0]
    assert mask[0].tolist() == [1] * 5 + [0] * 3


def test_predict_classifies_the_rows_of_several_tables(cli, tmp_path):
    write_text_dataset(tmp_path)
    make_text_classifier().save("m.tflite")
    write_file(tmp_path / "a.csv", f"text\n{TEXTS[0]}\n{TEXTS[1]}\n")
    write_file(tmp_path / "b.csv", f"label,text\nup,{TEXTS[2]}\n")
    options = ["--tokenizer", "vocab.txt"]
    cli("predict", "m.tflite", "a.csv", "b.csv", *options, "-o", "rows.csv")
    cli("predict", "m.tflite", *TEXTS[:3], *options, "-o", "texts.csv")
    assert (tmp_path / "rows.csv").read_text() == (tmp_path / "texts.csv").read_text()
