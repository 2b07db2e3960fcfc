"""Whole fine-tuning runs of language models, from the command line and from Python."""

import json
import re
import subprocess
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DataError, ModelError, Settings, SettingsError, load
from tests.builders.language_models import (
    FACTS,
    TOKENS,
    load_tiny_bundle,
    make_chats,
    make_full_sequence_model,
    make_kv_cache_model,
    to_token_ids,
    write_chats,
)
from tests.support import COMMAND, SHARED, Recorder, needs_shared, require, run_litert

SETTINGS = Settings(epochs=2, batch_size=2, learning_rate=0.01)


def find_table_rows(out, title):
    return re.findall(rf"^{title}  +(.*?) *$", out, re.MULTILINE)


def test_command_line_fine_tunes_generates_and_merges(folder, cli):
    flags = "--data", "c.jsonl", "--learning-rate", 0.02, "--save-adapter", "a.safetensors"
    out = cli("m.litertlm", *flags, "-o", "new.litertlm", "--report", "r.json").out
    assert "--lora-rank 8" in out
    assert "Perplexity" in out
    answers = find_table_rows(out, "After")
    assert answers == find_table_rows(out, "Wanted")
    assert len(answers) == 3
    assert json.loads((folder / "r.json").read_text())["after"]["metrics"]["perplexity"] < 1.3

    prompt = "--prompt", "what colour is the grass ?"
    assert cli("generate", "new.litertlm", *prompt).out == "green\n"
    assert cli("generate", "m.litertlm", *prompt, "--adapter", "a.safetensors").out == "green\n"
    assert "cut off" in cli("generate", "m.litertlm", *prompt, "--max-tokens", 2).err

    cli("merge", "m.litertlm", "a.safetensors", "-o", "merged.litertlm")
    assert (folder / "merged.litertlm").read_bytes() == (folder / "new.litertlm").read_bytes()


def test_smoke_run_dump_eval_and_check_take_a_bundle(folder, cli):
    assert "smoke run" in cli("m.litertlm").out
    assert "adapter" in cli("dump", "m.litertlm", "--format", "table", "--backward").out
    assert "perplexity" in cli("eval", "m.litertlm", "--data", "c.jsonl").out
    cli("check", "m.litertlm")


def test_full_sequence_model_learns_facts_that_litert_recalls(folder):
    model = load(make_full_sequence_model(bits=8))
    tokenizer = folder / "m.litertlm"
    model.fit(Data.open(folder / "c.jsonl", tokenizer=tokenizer), Settings(learning_rate=0.02))
    for chat in make_chats():
        ids = to_token_ids(f"<s> <user> {chat['prompt']} <end> <model>")
        padded = np.array([ids + [0] * (16 - len(ids))])
        (logits,) = run_litert(model.to_bytes(), [padded])
        assert TOKENS[logits[0, 0, len(ids) - 1].argmax()] == chat["completion"].split()[0]
        assert model.generate(chat["prompt"], tokenizer=tokenizer) == chat["completion"]


def test_unsuitable_models_and_settings_are_refused(folder):
    data = Data.open(folder / "c.jsonl", tokenizer=folder / "m.litertlm")
    with pytest.raises(ModelError, match="lets a token see those behind it"):
        load(make_full_sequence_model(is_causal=False)).fit(data)
    with pytest.raises(ModelError, match="does not write its cache at the token's position"):
        load(make_kv_cache_model(cache_offset=1)).fit(data)
    with pytest.raises(DataError, match="has no tokenizer; give --tokenizer"):
        load(make_kv_cache_model()).fit(folder / "c.jsonl")
    with pytest.raises(SettingsError, match="--num-classes is not for a language model"):
        load(make_kv_cache_model()).fit(data, Settings(num_classes=3))


@pytest.mark.parametrize("bits", [8, 4])
def test_resumed_run_writes_the_same_bytes(bits, folder):
    data = folder / "c.jsonl"
    uninterrupted = load_tiny_bundle(folder, bits=bits)
    uninterrupted.fit(data, SETTINGS)

    settings = replace(SETTINGS, checkpoint_dir=str(folder / "saved"))
    with pytest.raises(KeyboardInterrupt):
        load_tiny_bundle(folder, bits=bits).fit(data, settings, Recorder(stop_after=2))
    resumed = load_tiny_bundle(folder, bits=bits)
    recorder = Recorder()
    resumed.fit(data, settings, recorder)
    assert recorder.said("Resuming")
    assert resumed.to_bytes() == uninterrupted.to_bytes()


def test_two_ranks_give_the_loss_of_one_process(folder):
    flags = ["--data=c.jsonl", "--epochs=2", "--batch-size=2", "--learning-rate=0.01"]
    command = [require("mpiexec", program=True), "-n", "2", *COMMAND, "m.litertlm", *flags]
    subprocess.run([*command, "--report=r.json", "--distributed"], cwd=folder, check=True)
    report = json.loads((folder / "r.json").read_text())
    history = load(folder / "m.litertlm").fit(folder / "c.jsonl", SETTINGS)
    assert report["after"]["loss"] == pytest.approx(history.after.loss, rel=1e-3)


def test_stepper_takes_prompts_and_completions(folder):
    model = load_tiny_bundle(folder, bits=4)
    prompts = [chat["prompt"] for chat in make_chats()]
    completions = list(FACTS.values())
    stepper = model.stepper(Settings(learning_rate=0.01))
    for _ in range(50):
        stepper.step(prompts, completions)
    assert [model.generate(prompt) for prompt in prompts] == completions


@needs_shared
def test_exported_bundle_trains_and_litert_lm_gives_the_same_answer(tmp_path):
    litert_lm = require("litert_lm")
    source = SHARED / "models/language/tiny_llama_int8.litertlm"
    (chat,) = make_chats({"coal": "black as night"})
    model = load(source)
    history = model.fit(write_chats(tmp_path / "c.jsonl", [chat]), Settings(epochs=150))
    path = tmp_path / "new.litertlm"
    model.save(path)
    assert history.after.loss < history.before.loss - 3
    assert path.stat().st_size == source.stat().st_size

    rendered_prompt = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
        f"<|im_end|>\n<|im_start|>user\n{chat['prompt']}<|im_end|>\n<|im_start|>assistant\n"
    )
    engine = litert_lm.Engine(str(path), cache_dir=":nocache")
    with engine.create_session(apply_prompt_template=False, max_output_tokens=5) as session:
        session.run_prefill([rendered_prompt])
        (litert_answer,) = session.run_decode().texts
    # This model cannot learn to stop: the stop token's row of its output layer is zero.
    assert model.generate(chat["prompt"], max_tokens=3) == chat["completion"]
    assert litert_answer.startswith(chat["completion"])


def test_answers_are_checked_in_eval_and_given_for_a_file_of_prompts(folder, cli):
    cli("m.litertlm", "--data", "c.jsonl", "--learning-rate", 0.02, "-o", "new.litertlm")
    grass = "what colour is the grass ?"
    write_chats(
        folder / "test.jsonl", [{"prompt": grass, "completion": c} for c in ("green", "blue")]
    )
    evaluation = load(folder / "new.litertlm").evaluate(folder / "test.jsonl", mistakes=True)
    assert evaluation.metrics["exact_match"] == 0.5
    (mistake,) = evaluation.mistakes
    assert (mistake.row, mistake.text, mistake.expected, mistake.found) == (
        1,
        grass,
        "blue",
        "green",
    )

    (folder / "prompts.txt").write_text(f"{grass}\r\n\r\n{grass}\r\n")
    (folder / "prompts.csv").write_text(f"id,Prompt\n1,{grass}\n2,{grass}\n")
    for source in ["prompts.txt"], ["prompts.csv"], ["test.jsonl"], [grass, grass]:
        cli("predict", "new.litertlm", *source, "-o", "answers.csv")
        assert (folder / "answers.csv").read_text() == "sample,answer\n" + f"{grass},green\n" * 2
    assert "texts" in cli("predict", "new.litertlm", grass, "-o", "a.npy", status=1).err
