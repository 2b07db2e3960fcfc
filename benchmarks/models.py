"""The models that the benchmarks train."""

import subprocess
import sys
from pathlib import Path

import numpy as np

from onert_train import GraphBuilder

from . import smollm2

ROOT = Path(__file__).resolve().parents[1]
VOCABULARY = 1000


def transformer(
    path: Path, layers: int = 2, tokens: int = 64, width: int = 128, heads: int = 4
) -> None:
    rng, b = np.random.default_rng(0), GraphBuilder()

    def dense(x: int, units: int) -> int:
        weights = rng.normal(0, b.shape(x)[-1] ** -0.5, (units, b.shape(x)[-1]))
        return b.op("FULLY_CONNECTED", x, weights, np.zeros(units), keep_num_dims=True)

    def by_head(x: int) -> int:
        return b.op(
            "TRANSPOSE", b.op("RESHAPE", dense(x, width), [1, tokens, heads, -1]), [0, 2, 1, 3]
        )

    x = b.op("GATHER", rng.normal(size=(VOCABULARY, width)), b.input((1, tokens), np.int32))
    for _ in range(layers):
        y = b.op("RMS_NORM", x, np.ones(width), epsilon=1e-6)
        scores = b.op("BATCH_MATMUL", by_head(y), by_head(y), adjoint_rhs=True)
        y = b.op("BATCH_MATMUL", b.op("SOFTMAX", scores, beta=(width / heads) ** -0.5), by_head(y))
        y = b.op("RESHAPE", b.op("TRANSPOSE", y, [0, 2, 1, 3]), [1, tokens, width])
        x = b.op("ADD", x, dense(y, width))
        y = dense(b.op("RMS_NORM", x, np.ones(width), epsilon=1e-6), 4 * width)
        x = b.op("ADD", x, dense(b.op("GELU", y), width))
    b.build(b.op("SOFTMAX", dense(b.op("MEAN", x, [1]), 10))).save(path)


def run_example(script: str, *arguments: object) -> None:
    subprocess.run([sys.executable, ROOT / "examples" / script, *map(str, arguments)], check=True)


def find_model(name: str, models: Path, folder: Path) -> Path | None:
    """Builds it in `folder`, or looks for it among the converted and the public files."""
    path = folder / f"{name}.circle"
    if name.endswith(".tflite"):
        return next(models.glob(f"*/{name}"), None)
    if name.startswith("smollm2_"):
        return smollm2.bundle(name.removeprefix("smollm2_"), folder)
    if path.exists():
        return path
    if name == "transformer":
        transformer(path)
    elif name == "distilgpt2":
        run_example("distilgpt2/export_model.py", path, "--tokens", smollm2.TOKENS)
    elif name == "minilm":
        subprocess.run([sys.executable, "-m", "benchmarks.minilm", path], cwd=ROOT, check=True)
    else:
        run_example(f"{name}/build_model.py", path)
    return path
