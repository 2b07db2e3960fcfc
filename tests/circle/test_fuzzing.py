"""Fuzzing with fixed seeds: a damaged file either trains or raises one of the package's errors."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Error, GraphBuilder, ModelError, Settings, load
from onert_train.circle.training_info import TrainingInfo, read_training_info, write_training_info
from tests.graph.op_table import ROWS
from tests.graph.ops.test_control_flow import MODELS
from tests.graph.ops.test_indexing import scatter_model
from tests.graph.subgraph_models import streaming_model, two_signatures, with_a_training_step
from tests.graph.test_ops import Case
from tests.support import cnn, dense
from tests.tasks.outputs.test_discrete import make_postprocess_detector
from tests.transforms.quantization.test_packed_weights import KINDS, packed_model
from tests.transforms.quantized_models import build_classifier


def corrupt_bytes(content, rng):
    """Return `content` with one to three 4-byte words changed, and now and then truncated."""
    content = bytearray(content)
    for _ in range(rng.integers(1, 4)):
        offset = int(rng.integers(len(content) // 4)) * 4
        mutation = rng.integers(4)
        if mutation == 0:
            content[offset + rng.integers(4)] = rng.integers(256)
        elif mutation == 1:
            content[offset] = (content[offset] + rng.integers(-3, 4)) % 256
        else:
            edge_value = int(rng.choice([0, 1, 2, 5, -1, -2, 2**31 - 1, -(2**31)]))
            content[offset : offset + 4] = edge_value.to_bytes(4, "little", signed=True)
    if rng.random() < 0.03:
        content = content[: rng.integers(len(content))]
    return bytes(content)


def count_refusals(files, backend):
    """Damage each file, train it, and return how many raised one of the package's errors."""
    rng = np.random.default_rng(0)
    settings = Settings(epochs=1, batch_size=2, backend=backend, memory_budget=256 << 20)
    num_refused = 0
    for content in files:
        try:
            model = load(corrupt_bytes(content, rng))
            last_signature = (None, *model.signatures)[-1]
            model.fit(None, replace(settings, signature=last_signature))
            model.to_bytes()
        except Error:
            num_refused += 1
    return num_refused


def test_damaged_subgraphs_variables_and_packed_weights(backend):
    models = [
        *(build_model() for build_model in MODELS.values()),
        streaming_model(),
        two_signatures(),
        with_a_training_step(),
        make_postprocess_detector(),
        scatter_model(),
        *map(packed_model, KINDS),
    ]
    files = [model.to_bytes() for model in models] * 40
    assert 0.3 < count_refusals(files, backend) / len(files) < 0.95


def test_damaged_models(backend):
    models = [
        *(Case(row, probed=True).model for row in ROWS),
        *[cnn(), build_classifier("int8"), build_classifier("float16")] * 20,
    ]
    files = [model.to_bytes() for model in models] * 3
    assert 0.3 < count_refusals(files, backend) / len(files) < 0.95


def test_damaged_training_metadata():
    rng = np.random.default_rng(0)
    content = write_training_info(
        TrainingInfo("adam", 0.1, 0.9, 0.99, 1e-7, "cce", "sum", 8, 0, (1, 2))
    )
    num_parsed = 0
    for _ in range(2000):
        with contextlib.suppress(ModelError):
            assert isinstance(read_training_info(corrupt_bytes(content, rng)), TrainingInfo)
            num_parsed += 1
    assert 0 < num_parsed < 2000


def test_a_model_that_needs_too_much_memory_is_refused_before_allocation():
    b = GraphBuilder()
    x = b.op("TILE", dense(b, b.input((1, 2)), 1), [1, 2**30])
    for _ in range(100):
        x = b.op("TANH", x)
    with pytest.raises(ModelError, match="MB of memory; the limit here is"):
        b.build(b.op("MEAN", x, [1], keep_dims=True)).fit()


def test_a_size_beyond_32_bits_in_the_options_is_refused():
    b = GraphBuilder()
    options = {"offset_dims": (1,), "collapsed_slice_dims": (0,), "start_index_map": (0,)}
    options |= {"slice_sizes": (1, 2**32 - 2), "index_vector_dim": 1}
    y = b.op("STABLEHLO_GATHER", b.input((3, 4)), [[0]], shape=(1, 4), **options)
    with pytest.raises(ModelError, match="do not fit 32 bits"):
        b.build(y, format="tflite")
