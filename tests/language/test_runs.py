"""Bundles, whole runs and generating."""

import json
import re
import subprocess
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DataError, ModelError, Settings, SettingsError, WriteError, load
from onert_train.tasks.language.generating import Sampling
from tests.language import models
from tests.language.models import (
    FACTS,
    TOKENS,
    bundle,
    chats,
    ids_of,
    stepwise,
    token_by_token,
    whole_sequence,
    write_bundle,
    write_chats,
)
from tests.support import COMMAND, Recorder, require, run_litert

RUN = Settings(epochs=2, batch_size=2, learning_rate=0.01)


@pytest.fixture
def folder(tmp_path):
    write_bundle(tmp_path / "m.litertlm", stepwise(bits=8))
    write_chats(tmp_path / "c.jsonl")
    return tmp_path


def test_one_command_teaches_and_another_asks(folder, cli):
    flags = "--data", "c.jsonl", "--learning-rate", 0.02, "--save-adapter", "a.safetensors"
    out = cli("m.litertlm", *flags, "-o", "mine.litertlm", "--report", "r.json").out
    assert "--lora-rank 8" in out and "Perplexity" in out
    wanted, after = (
        re.findall(rf"^{title}  +(.*?) *$", out, re.M) for title in ("Wanted", "After")
    )
    assert after == wanted and len(after) == 3
    assert json.loads((folder / "r.json").read_text())["after"]["metrics"]["perplexity"] < 1.3
    asked = "--prompt", "what colour is the grass ?"
    assert cli("generate", "mine.litertlm", *asked).out == "green\n"
    assert cli("generate", "m.litertlm", *asked, "--adapter", "a.safetensors").out == "green\n"
    assert "cut off" in cli("generate", "m.litertlm", *asked, "--max-tokens", 2).err
    cli("merge", "m.litertlm", "a.safetensors", "-o", "merged.litertlm")
    assert (folder / "merged.litertlm").read_bytes() == (folder / "mine.litertlm").read_bytes()


def test_the_other_commands_take_a_bundle(folder, cli):
    assert "smoke run" in cli("m.litertlm").out
    assert "adapter" in cli("dump", "m.litertlm", "--format", "table", "--backward").out
    assert "perplexity" in cli("eval", "m.litertlm", "--data", "c.jsonl").out
    cli("check", "m.litertlm")


def test_a_whole_sequence_file_learns_facts_that_litert_recalls(folder):
    model, path = load(whole_sequence(bits=8)), folder / "m.litertlm"
    model.fit(Data.open(folder / "c.jsonl", tokenizer=path), Settings(learning_rate=0.02))
    for chat in chats():
        ids = ids_of(f"<s> <user> {chat['prompt']} <end> <model>")
        (logits,) = run_litert(model.to_bytes(), [np.array([ids + [0] * (16 - len(ids))])])
        assert TOKENS[logits[0, 0, len(ids) - 1].argmax()] == chat["completion"].split()[0]
        assert model.generate(chat["prompt"], tokenizer=path) == chat["completion"]


def test_only_the_model_changes_in_its_bundle(folder):
    before, model = (folder / "m.litertlm").read_bytes(), load(folder / "m.litertlm")
    assert model.to_bytes() == before
    model.fit(folder / "c.jsonl", RUN)
    model.save(folder / "bare.tflite")
    assert model.to_bytes() == before.replace(
        stepwise(bits=8), (folder / "bare.tflite").read_bytes()
    )
    assert model.to_bytes() != before
    with pytest.raises(WriteError, match="is no bundle"):
        load(stepwise()).save(folder / "other.litertlm")


def test_sections_move_when_the_model_grows(folder):
    model = load(folder / "m.litertlm")
    said = model.generate("a b", max_tokens=4)
    model.dequantize()
    model.save(path := folder / "float.litertlm")
    require("litert_lm_builder").unpack_litertlm_file(str(path), str(folder / "parts"))
    (part,) = (folder / "parts").glob("*.tflite")
    assert len(part.read_bytes()) > 2 * len(stepwise(bits=8)) and load(part).weights()
    assert load(path).generate("a b", max_tokens=4) == said


def test_a_damaged_bundle_is_refused_or_harmless(folder):
    whole, rng = (folder / "m.litertlm").read_bytes(), np.random.default_rng(0)
    for size in 9, 40, 200, 20_000, len(whole) - 200:
        with pytest.raises(ModelError, match="damaged or cut short"):
            load(whole[:size])
    with pytest.raises(ModelError, match="has format 2"):
        load(whole[:8] + b"\2" + whole[9:])
    with pytest.raises(ModelError, match=r"its tokenizer is (damaged|cut short)"):
        load(whole[:-20] + bytes(20)).generate("a")
    end, refused = int.from_bytes(whole[24:32], "little"), 0
    for place in rng.integers(8, end, 60):
        try:
            load(whole[:place] + b"\xff" + whole[place + 1 :]).generate("a", max_tokens=1)
        except (ModelError, DataError):
            refused += 1
    assert refused > 5


def test_models_that_would_learn_wrongly_are_refused(folder):
    data = Data.open(folder / "c.jsonl", tokenizer=folder / "m.litertlm")
    with pytest.raises(ModelError, match="lets a token see those behind it"):
        load(whole_sequence(is_causal=False)).fit(data)
    with pytest.raises(ModelError, match="does not write its cache at the token's position"):
        load(stepwise(late_by=1)).fit(data)
    with pytest.raises(DataError, match="has no tokenizer; give --tokenizer"):
        load(stepwise()).fit(folder / "c.jsonl")
    with pytest.raises(SettingsError, match="--num-classes is not for a language model"):
        load(stepwise()).fit(data, Settings(num_classes=3))


@pytest.mark.parametrize("bits", [8, 4])
def test_a_run_resumes_to_the_same_bytes(bits, folder):
    (whole := bundle(folder, bits=bits)).fit(data := folder / "c.jsonl", RUN)
    settings = replace(RUN, checkpoint_dir=str(folder / "saved"))
    with pytest.raises(KeyboardInterrupt):
        bundle(folder, bits=bits).fit(data, settings, Recorder(stop_after=2))
    (resumed := bundle(folder, bits=bits)).fit(data, settings, notes := Recorder())
    assert notes.said("Resuming") and resumed.to_bytes() == whole.to_bytes()


def test_ranks_give_the_loss_of_one_process(folder):
    flags = ["--data=c.jsonl", "--epochs=2", "--batch-size=2", "--learning-rate=0.01"]
    command = [require("mpiexec", program=True), "-n", "2", *COMMAND, "m.litertlm", *flags]
    subprocess.run([*command, "--report=r.json", "--distributed"], cwd=folder, check=True)
    ours = load(folder / "m.litertlm").fit(folder / "c.jsonl", RUN).after.loss
    assert json.loads((folder / "r.json").read_text())["after"]["loss"] == pytest.approx(ours, 1e-3)


def test_a_stepper_takes_prompts_and_answers(folder):
    model, prompts = bundle(folder, bits=4), [chat["prompt"] for chat in chats()]
    stepper = model.stepper(Settings(learning_rate=0.01))
    for _ in range(50):
        stepper.step(prompts, list(FACTS.values()))
    assert [model.generate(prompt) for prompt in prompts] == list(FACTS.values())


@pytest.mark.parametrize("style", models.STYLES)
def test_greedy_answers_are_litert_s_until_the_context_is_full(style, folder):
    model, said = bundle(folder, style), {}
    for prompt in "a b c d e f " * 3, "a b c f", "a b c d e f " * 3:  # The cache is used again.
        ids, pieces = ids_of(f"<s> {prompt}"), list(model.generate(prompt, raw=True, stream=True))
        answer = ids_of("".join(pieces))
        best = token_by_token(stepwise(style), (ids + answer)[: models.CONTEXT]).argmax(1)
        assert best[len(ids) - 1 :][: len(answer)].tolist() == answer
        assert len(ids + answer) == models.CONTEXT + 1 or TOKENS[best[-1]] == "<end>"
        assert said.setdefault(prompt, pieces) == pieces and len(pieces) == len(answer)
    with pytest.raises(DataError, match="has 45 tokens, but the model takes 1 to 40"):
        model.generate("a " * 41)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [0, 1, 0, 0]),
        ({"temperature": 1}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.8}, [0, 4 / 9, 2 / 9, 3 / 9]),
    ],
)
def test_samples_have_their_probabilities(options, expected):
    logits, rng = np.log([0.1, 0.4, 0.2, 0.3]), np.random.default_rng(0)
    drawn = Counter(Sampling(**options).choose(logits, rng) for _ in range(3000))
    assert [drawn[token] / 3000 for token in range(4)] == pytest.approx(expected, abs=0.03)


def test_a_seed_repeats_an_answer(folder):
    model = bundle(folder)
    first, again, other = (model.generate("a", temperature=1, seed=n) for n in (1, 1, 2))
    assert first == again != other
