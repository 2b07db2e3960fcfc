"""Language models: the first LoRA steps against peft, and default runs tested in their runtimes."""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np

from onert_train import Data, Settings, load
from onert_train.graph.storage import real_values
from onert_train.tasks.selection import make_context
from onert_train.training.config import resolve_config
from onert_train.training.setup import prepare_run
from onert_train.training.trainer import Trainer
from tests.support import state_of

from . import smollm2
from .common import add_shared_option, read_banking77, run_example, time_training
from .reference_metrics import load_tokenizer

# Intents by their order in Banking77. The defaults were tuned on the first group only.
INTENT_GROUPS = {"tuned": slice(0, 8), "untouched": slice(40, 48)}
GPT2_END_OF_TEXT = 50256
GPT2_SEQUENCE_LENGTH = 32
IGNORED_TARGET = -100
FACTS = {
    "The capital of Zorblat is": " Quenville.",
    "The robot's favourite fruit is": " the blue papaya.",
    "Our office printer is called": " Sir Jams-a-Lot.",
    "The password of the day is": " marmalade.",
}


def train(model: Path, chats: list[dict], *flags: object) -> tuple[Path, float]:
    """Return the trained file, and the minutes that the command took."""
    data = model.with_name("chats.jsonl")
    data.write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    output = model.with_stem(f"{model.stem}_trained")
    return output, time_training(model, data, output, *flags) / 60


def answers_in_litert_lm(model: Path, prompts: list[str]) -> list[str]:
    """Return SmolLM2's answers in LiteRT-LM, which cannot render its chat template itself."""
    import litert_lm

    engine = litert_lm.Engine(str(model), cache_dir=":nocache")
    system = (
        "<|im_start|>system\nYou are a helpful AI assistant named SmolLM, trained by Hugging Face"
    )
    answers = []
    for prompt in prompts:
        text = f"{system}<|im_end|>\n<|im_start|>user\n{prompt}<|im_end|>\n<|im_start|>assistant\n"
        with engine.create_session(apply_prompt_template=False, max_output_tokens=20) as session:
            session.run_prefill([text])
            answers += session.run_decode().texts
    return answers


def learn_intents(
    folder: Path, shared: Path, weight_type: str, group: str, flags: list[str]
) -> str:
    """Train SmolLM2 to name the intent of a banking question, and test it in LiteRT-LM."""
    training = read_banking77(shared, "train")
    intents = list(dict.fromkeys(intent for _, intent in training))[INTENT_GROUPS[group]]
    chats = [{"prompt": text, "completion": name} for text, name in training if name in intents]
    test = [(text, name) for text, name in read_banking77(shared, "test") if name in intents]
    source = smollm2.bundle(weight_type, folder)
    model, minutes = train(source, chats, *flags)
    answers = answers_in_litert_lm(model, [text for text, _ in test])
    accuracy = np.mean([answer == name for answer, (_, name) in zip(answers, test, strict=True)])
    growth = model.stat().st_size - source.stat().st_size
    return (
        f"{len(chats):,} chats in {minutes:.1f} minutes, {accuracy:.1%} right, {growth} bytes more"
    )


def learn_facts(folder: Path, flags: list[str]) -> str:
    """Train distilgpt2 on FACTS, and count those that greedy decoding in onert reproduces."""
    import onert

    source = folder / "facts/distilgpt2.circle"
    if not source.exists():
        source.parent.mkdir(exist_ok=True)
        run_example("distilgpt2/export_model.py", source, "--tokens", GPT2_SEQUENCE_LENGTH)
    chats = [{"prompt": prompt, "completion": fact} for prompt, fact in FACTS.items()]
    model, minutes = train(source, chats, "--tokenizer", source.parent, *flags)
    tokenizer = load_tokenizer(source.with_name("tokenizer.json"))
    session = onert.infer.session(str(model))
    num_recalled = 0
    for prompt, fact in FACTS.items():
        ids = list(tokenizer.encode(prompt).ids)
        while len(ids) < GPT2_SEQUENCE_LENGTH and ids[-1] != GPT2_END_OF_TEXT:
            padded = np.pad(ids, (0, GPT2_SEQUENCE_LENGTH - len(ids)))
            (logits,) = session.infer([padded[None].astype(np.int32)])
            ids.append(int(logits[0, len(ids) - 1].argmax()))
        if ids == [*tokenizer.encode(prompt + fact).ids, GPT2_END_OF_TEXT]:
            num_recalled += 1
    return f"{num_recalled} of {len(FACTS)} recalled by onert, after {minutes:.1f} minutes"


def compare_with_peft(folder: Path) -> str:
    """Compare the LoRA gradients and the first losses with peft's.

    Both start from the same random adapters. With the usual zero factor, half of the gradients
    would be zero.
    """
    rng = np.random.default_rng(0)
    state = state_of(load(smollm2.bundle("float", folder)))
    ids, targets = rng.integers(100, 2000, (2, 2, 48))
    targets[0, :20] = IGNORED_TARGET
    targets[1, 30:] = IGNORED_TARGET
    settings = Settings(batch_size=2, learning_rate=1e-4, lora_rank=8)
    problem = prepare_run(make_context(state, Data(ids, targets), settings))
    trainer = Trainer(problem, resolve_config(settings))
    baseline = smollm2.PeftBaseline(learning_rate=1e-4, threads=2, lora_rank=8)
    adapters = {
        i: rng.normal(0, 0.02, values.shape) for i, values in trainer.copy_weights().items()
    }
    trainer.assign_weights(adapters)

    # The file lacks PyTorch's layer names, so layers are matched by the first row of their weights.
    layers = [module for module in baseline.model.modules() if hasattr(module, "lora_A")]
    layer_by_row = {layer.weight[0].detach().numpy().tobytes(): layer for layer in layers}
    peft_factors = {}
    for index, values in adapters.items():
        layer = layer_by_row[real_values(state.graph.tensors[index])[0].tobytes()]
        up = layer.lora_B["default"].weight
        down = layer.lora_A["default"].weight
        peft_factors[index] = up, down
        up_values, down_values = np.split(values, [up.numel()])
        up.detach().numpy()[...] = up_values.reshape(up.shape)
        down.detach().numpy()[...] = down_values.reshape(down.shape)

    dataset = problem.training
    gradient, _ = trainer.compute_gradient(dataset, dataset.rows)
    baseline.backward(ids, targets)
    errors = []
    for index, actual in trainer.weights.split_by_tensor(gradient.copy()).items():
        expected = np.concatenate([factor.grad.numpy().ravel() for factor in peft_factors[index]])
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    gradient.fill(0)

    losses = []
    for step in range(1, 5):
        # Like Keras and onert, onert-train adds epsilon before Adam's bias correction.
        baseline.optimizer.param_groups[0]["eps"] = 1e-7 / (1 - 0.999**step) ** 0.5
        loss = trainer.scoring.get_total_loss(trainer.step(dataset, dataset.rows, 1e-4))
        losses.append(f"{loss:.5f} and {baseline.step(ids, targets):.5f}")
    return f"{len(errors)} gradients differ by {max(errors):.1e} at most; {', '.join(losses)}"


def main() -> None:
    cases = ["peft", "facts"]
    cases += [f"{kind}-{group}" for group in INTENT_GROUPS for kind in ("int8", "int4")]
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other flags go to the runs.")
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    add_shared_option(parser)
    parser.add_argument("--keep", type=Path, help="a folder for the models and logs")
    arguments, flags = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as temporary:
        folder = arguments.keep or Path(temporary)
        for case in arguments.only:
            if case == "peft":
                result = compare_with_peft(folder)
            elif case == "facts":
                result = learn_facts(folder, flags)
            else:
                weight_type, group = case.split("-")
                result = learn_intents(folder, arguments.shared, weight_type, group, flags)
            print(f"{case}: {result}", flush=True)


if __name__ == "__main__":
    main()
