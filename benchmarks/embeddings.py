"""Trains embeddings on half of the classes, and measures recall@1 on the others in LiteRT.

PyTorch trains the same starting weights on the same data, for comparison. Neither side sees the
other half before it has finished.
"""

import argparse
import csv
import shutil
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import torch
from ai_edge_litert.interpreter import Interpreter
from PIL import Image

import onert_train

from . import image_sets
from .common import add_shared_option, read_banking77, time_training
from .minilm import MODEL_ID
from .pytorch_recipes import IMAGE_MODEL_ID

MAX_TOKENS = 48
IMAGE_SIZE = 160
EPOCHS = 5  # Of PyTorch on images.
IMAGE_SETS = {
    "packages": lambda shared, folder: image_sets.copy_groceries(shared, folder, "packages"),
    "fruit": lambda shared, folder: image_sets.copy_groceries(shared, folder, "fruit"),
    "fashion": image_sets.write_fashion,
}


def contrastive_loss(vectors: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    units = torch.nn.functional.normalize(vectors)
    is_self = torch.eye(len(units), dtype=torch.bool)
    log_p = (units @ units.T / 0.05).masked_fill(is_self, -1e9).log_softmax(1)
    is_positive = (labels[:, None] == labels) & ~is_self
    counts = is_positive.sum(1)
    return -((log_p * is_positive).sum(1)[counts > 0] / counts[counts > 0]).mean()


def compare_gradients() -> None:
    """Print how far one step of SGD at a learning rate of 1 is from PyTorch's gradient."""
    rng = np.random.default_rng(0)
    x, labels = rng.normal(size=(1000, 256)).astype(np.float32), np.arange(1000) // 4
    weights = [np.float32(rng.normal(0, 0.02, shape)) for shape in [(4096, 256), (16, 4096)]]
    first, second = (torch.tensor(w, dtype=torch.float64, requires_grad=True) for w in weights)
    vectors = (torch.tensor(x).double() @ first.T).tanh() @ second.T
    contrastive_loss(vectors, torch.tensor(labels)).backward()
    for threads in 1, 2, 7:
        b = onert_train.GraphBuilder()
        hidden = b.op("TANH", b.op("FULLY_CONNECTED", b.input((1, 256)), weights[0]))
        model = b.build(b.op("FULLY_CONNECTED", hidden, weights[1]))
        settings = onert_train.Settings(task="embed", optimizer="sgd", learning_rate=1, epochs=1)
        history = model.fit(onert_train.Data(x, labels), settings, batch_size=1000, threads=threads)
        trained = zip(weights, model.weights().values(), (first.grad, second.grad), strict=True)
        error = max(abs(old - new - g.numpy()).max() / g.abs().max() for old, new, g in trained)
        print(f"{threads} threads, micro-batch {history.info.micro_batch}: error {error:.1e}")


def run_litert(path: Path, *inputs: np.ndarray) -> np.ndarray:
    interpreter = Interpreter(str(path), num_threads=2)
    interpreter.allocate_tensors()
    vectors = []
    for sample in zip(*inputs, strict=True):
        for detail, values in zip(interpreter.get_input_details(), sample, strict=True):
            interpreter.set_tensor(detail["index"], values[None].astype(detail["dtype"]))
        interpreter.invoke()
        vectors.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"])[0])
    return np.array(vectors)


def compute_recall(vectors: np.ndarray, labels: Sequence[str], groups: Sequence[object]) -> float:
    """Return recall@1, where a sample's neighbour must be from another group than its own."""
    units = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    similarities = np.where(np.equal.outer(groups, groups), -2, units @ units.T)
    return float(np.mean(np.array(labels)[similarities.argmax(1)] == labels))


def print_row(name: str, before: float, *results: tuple[float, float]) -> None:
    cells = [f"{recall:.1%} in {seconds:.0f} s" for recall, seconds in results]
    print(f"| {name} | {before:.1%} | {' | '.join(cells)} |", flush=True)


def train_sentence_transformer(model, pairs: np.ndarray) -> None:
    """Train with the library's loss for pairs, and its usual learning rate and schedule."""
    from sentence_transformers import losses

    loss = losses.MultipleNegativesRankingLoss(model)
    rng = np.random.default_rng(0)
    batches = [
        b for _ in range(2) for b in np.array_split(rng.permutation(pairs), len(pairs) // 32)
    ]
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5)
    steps = len(batches)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer, lambda step: min((step + 1) / (0.1 * steps), (steps - step) / (0.9 * steps))
    )
    model.train()
    for batch in batches:
        optimizer.zero_grad()
        loss([model.tokenize(column.tolist()) for column in batch.T], None).backward()
        optimizer.step()
        schedule.step()


def run_texts(shared: Path, folder: Path, half: int) -> None:
    from sentence_transformers import SentenceTransformer

    rows = read_banking77(shared, "train")
    seen = sorted({intent for _, intent in rows})[half::2]
    rng = np.random.default_rng(0)
    by_intent = [rng.permutation([text for text, i in rows if i == intent]) for intent in seen]
    pairs = np.concatenate([texts[: len(texts) // 2 * 2].reshape(-1, 2) for texts in by_intent])
    with (folder / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("anchor", "positive"), *pairs])
    unseen = [row for row in read_banking77(shared, "test") if row[1] not in seen]
    texts, labels = map(list, zip(*unseen, strict=True))

    torch.manual_seed(0)
    reference = SentenceTransformer(MODEL_ID, device="cpu")
    reference.max_seq_length = MAX_TOKENS
    tokens = reference.tokenizer(
        texts, padding="max_length", truncation=True, max_length=MAX_TOKENS
    )
    inputs = np.array(tokens["input_ids"]), np.array(tokens["attention_mask"])
    start, output = folder / "start.tflite", folder / "mine.tflite"
    onert_train.new("minilm", input_size=MAX_TOKENS).save(start)
    seconds = time_training(start, folder / "pairs.csv", output)
    began = time.perf_counter()
    train_sentence_transformer(reference, pairs)
    torch_seconds = time.perf_counter() - began
    before, after, torch_recall = (
        compute_recall(vectors, labels, range(len(texts)))
        for vectors in (
            run_litert(start, *inputs),
            run_litert(output, *inputs),
            reference.encode(texts),
        )
    )
    print_row(f"Banking77, half {half}", before, (after, seconds), (torch_recall, torch_seconds))


def read_images(paths: Sequence[Path]) -> np.ndarray:
    import timm

    images = [Image.open(p).convert("RGB").resize((IMAGE_SIZE,) * 2, Image.BILINEAR) for p in paths]
    pixels = np.array(images) / 255
    return np.float32((pixels - timm.data.IMAGENET_DEFAULT_MEAN) / timm.data.IMAGENET_DEFAULT_STD)


def train_timm(paths: Sequence[Path]) -> Callable[[np.ndarray], np.ndarray]:
    """Train all layers with the same loss and frozen BatchNorm statistics. Return the embedder."""
    import timm

    torch.manual_seed(0)
    model = timm.create_model(IMAGE_MODEL_ID, pretrained=True, num_classes=0).eval()
    images = torch.tensor(read_images(paths)).permute(0, 3, 1, 2)
    labels = torch.tensor(np.unique([p.parent.name for p in paths], return_inverse=True)[1])
    batches = [
        batch for _ in range(EPOCHS) for batch in torch.randperm(len(paths)).chunk(len(paths) // 64)
    ]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, total_steps=len(batches))
    for batch in batches:
        optimizer.zero_grad()
        contrastive_loss(model(images[batch]), labels[batch]).backward()
        optimizer.step()
        schedule.step()

    @torch.no_grad()
    def embed(x: np.ndarray) -> np.ndarray:
        return torch.cat(list(map(model, torch.tensor(x).permute(0, 3, 1, 2).split(32)))).numpy()

    return embed


def run_images(name: str, shared: Path, folder: Path) -> None:
    IMAGE_SETS[name](shared, folder / "all")
    paths = sorted(path for path in folder.glob("all/*/*/*") if path.is_file())
    seen = sorted({path.parent.name for path in paths})[::2]
    training = [path for path in paths if path.parent.name in seen]
    for number, path in enumerate(training):
        (folder / "seen" / path.parent.name).mkdir(parents=True, exist_ok=True)
        shutil.copy(path, folder / "seen" / path.parent.name / f"{number}{path.suffix}")
    unseen = [path for path in paths if path.parent.name not in seen]
    images = read_images(unseen)

    def measure(vectors: np.ndarray) -> float:
        # The photos of one split are often of the same shelf, so neighbours come from the other.
        splits = [path.parts[-3] == "train" for path in unseen]
        return compute_recall(vectors, [path.parent.name for path in unseen], splits)

    start, features, output = (folder / f"{stem}.tflite" for stem in ("start", "features", "mine"))
    onert_train.new("mobilenetv2", input_size=IMAGE_SIZE).save(start)
    time_training(start, folder / "seen", features, "--task", "embed", "--epochs", 0)
    seconds = time_training(start, folder / "seen", output, "--task", "embed")
    began = time.perf_counter()
    embed = train_timm(training)
    torch_seconds = time.perf_counter() - began
    before, after = (measure(run_litert(path, images)) for path in (features, output))
    print_row(name, before, (after, seconds), (measure(embed(images)), torch_seconds))


def main() -> None:
    cases = ["gradient", *IMAGE_SETS, "banking77"]
    parser = argparse.ArgumentParser(description=__doc__)
    add_shared_option(parser)
    parser.add_argument("--only", nargs="+", choices=cases, default=cases)
    parser.add_argument("--half", type=int, choices=(0, 1), default=1, help="of the intents")
    options = parser.parse_args()
    print("| Data | Before | onert-train | PyTorch |")
    for case in options.only:
        with tempfile.TemporaryDirectory() as folder:
            if case == "gradient":
                compare_gradients()
            elif case == "banking77":
                run_texts(options.shared, Path(folder), options.half)
            else:
                run_images(case, options.shared, Path(folder))


if __name__ == "__main__":
    main()
