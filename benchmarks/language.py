"""Language models: the first steps against peft, and default runs judged in their runtimes."""

import argparse
import csv
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from onert_train import Data, Settings, load
from onert_train.graph.storage import real_values
from onert_train.model import state_of
from onert_train.training.learner import Learner
from onert_train.training.problem import pose

from . import smollm2
from .judges import encoder_of
from .models import ROOT, run_example

INTENTS = {"tuned": slice(0, 8), "untouched": slice(40, 48)}  # By their order in Banking77.
END_OF_TEXT = 50256
FACTS = {
    "The capital of Zorblat is": " Quenville.",
    "The robot's favourite fruit is": " the blue papaya.",
    "Our office printer is called": " Sir Jams-a-Lot.",
    "The password of the day is": " marmalade.",
}


def train(model: Path, chats: list[dict], *flags: object) -> tuple[Path, float]:
    """The written file, and the minutes that the command took."""
    data, output = model.with_name("chats.jsonl"), model.with_stem(f"{model.stem}_trained")
    data.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    command = [sys.executable, "-m", "onert_train", model, "--data", data, "-o", output, *flags]
    started = time.perf_counter()
    with output.with_suffix(".log").open("w") as log:
        subprocess.run(list(map(str, command)), stdout=log, check=True)
    return output, (time.perf_counter() - started) / 60


def answers_in_litert_lm(model: Path, prompts: list[str]) -> list[str]:
    import litert_lm

    engine, answers = litert_lm.Engine(str(model), cache_dir=":nocache"), []
    system = "system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    for prompt in prompts:  # The runtime adds the start token.
        text = f"{system}<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        with engine.create_session(apply_prompt_template=False, max_output_tokens=20) as session:
            session.run_prefill([text])
            answers += session.run_decode().texts
    return answers


def intents(folder: Path, shared: Path, kind: str, chosen: str, flags: list[str]) -> str:
    parts = {}
    for part in "train", "test":
        with (shared / f"data/banking77/{part}.csv").open(newline="") as file:
            parts[part] = list(csv.reader(file))[1:]
    names = list(dict.fromkeys(name for _, name in parts["train"]))[INTENTS[chosen]]
    known, held_out = ([row for row in rows if row[1] in names] for rows in parts.values())
    chats = [{"prompt": text, "completion": name} for text, name in known]
    model, minutes = train(source := smollm2.bundle(kind, folder), chats, *flags)
    said = answers_in_litert_lm(model, [text for text, _ in held_out])
    right = np.mean([answer == name for answer, (_, name) in zip(said, held_out, strict=True)])
    grown = model.stat().st_size - source.stat().st_size
    return f"{len(known):,} chats in {minutes:.1f} minutes, {right:.1%} right, {grown} bytes more"


def facts(folder: Path, flags: list[str]) -> str:
    import onert

    if not (source := folder / "facts/distilgpt2.circle").exists():
        source.parent.mkdir(exist_ok=True)
        run_example("distilgpt2/export_model.py", source)
    chats = [{"prompt": prompt, "completion": fact} for prompt, fact in FACTS.items()]
    model, minutes = train(source, chats, "--tokenizer", source.parent, *flags)
    tokenizer = encoder_of(source.with_name("tokenizer.json"))
    session, recalled = onert.infer.session(str(model)), 0
    for prompt, fact in FACTS.items():
        ids = list(tokenizer.encode(prompt).ids)
        while len(ids) < 32 and ids[-1] != END_OF_TEXT:
            (logits,) = session.infer([np.pad(ids, (0, 32 - len(ids)))[None].astype(np.int32)])
            ids.append(int(logits[0, len(ids) - 1].argmax()))
        recalled += ids == [*tokenizer.encode(prompt + fact).ids, END_OF_TEXT]
    return f"{recalled} of {len(FACTS)} recalled by onert, after {minutes:.1f} minutes"


def against_peft(folder: Path) -> str:
    """Both start from the same adapters, whose factors are all away from zero."""
    rng, state = np.random.default_rng(0), state_of(load(smollm2.bundle("float", folder)))
    ids, targets = rng.integers(100, 2000, (2, 2, 48))
    targets[0, :20] = targets[1, 30:] = -100
    settings = Settings(batch_size=2, learning_rate=1e-4, lora_rank=8)
    problem = pose(state, Data(ids, targets), settings, lambda text: None)
    learner, peer = Learner(problem, settings), smollm2.Peer(1e-4, 2, 8)
    start = {i: rng.normal(0, 0.02, own.shape) for i, own in learner.tensors().items()}
    learner.assign(start)
    layers = [module for module in peer.model.modules() if hasattr(module, "lora_A")]
    by_weights = {layer.weight[0].detach().numpy().tobytes(): layer for layer in layers}
    factors = {}
    for index, values in start.items():
        layer = by_weights[real_values(state.graph.tensors[index])[0].tobytes()]
        up, down = factors[index] = layer.lora_B["default"].weight, layer.lora_A["default"].weight
        for factor, own in zip((up, down), np.split(values, [up.numel()]), strict=True):
            factor.detach().numpy()[...] = own.reshape(factor.shape)

    source = problem.training
    gradient, _ = learner.gradient(source, source.rows)
    peer.backward(ids, targets)
    errors = []
    for index, ours in learner.tensors(gradient).items():
        theirs = np.concatenate([factor.grad.numpy().ravel() for factor in factors[index]])
        errors.append(np.linalg.norm(ours - theirs) / np.linalg.norm(theirs))
    gradient.fill(0)
    losses = []
    for step in range(1, 5):
        # As in Keras and onert, our epsilon stands beside the moment before its correction.
        peer.optimizer.param_groups[0]["eps"] = 1e-7 / (1 - 0.999**step) ** 0.5
        loss = learner.loss(learner.step(source, source.rows, 1e-4))
        losses.append(f"{loss:.5f} and {peer.step(ids, targets):.5f}")
    return f"{len(errors)} gradients differ by {max(errors):.1e} at most; {', '.join(losses)}"


def main() -> None:
    runs = [f"{kind}-{chosen}" for chosen in INTENTS for kind in ("int8", "int4")]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the runs.")
    parser.add_argument("--only", nargs="+", choices=(jobs := ["peft", "facts", *runs]))
    parser.add_argument("--shared", type=Path, default=ROOT.parent / "shared", help="the files")
    parser.add_argument("--keep", type=Path, help="a folder for the models and logs")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        for job in arguments.only or jobs:
            if job in runs:
                result = intents(folder, arguments.shared, *job.split("-"), flags)
            else:
                result = facts(folder, flags) if job == "facts" else against_peft(folder)
            print(f"{job}: {result}", flush=True)


if __name__ == "__main__":
    main()
