"""Shared test helpers: small models and datasets, reference runtimes, and access to the trainer."""

import importlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, Observer, Settings
from onert_train.compiler.passes import Passes
from onert_train.graph.storage import real_values
from onert_train.tasks.selection import make_context
from onert_train.training.config import resolve_config
from onert_train.training.setup import prepare_run
from onert_train.training.trainer import Trainer

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-m", "onert_train"]
needs_shared = pytest.mark.usefixtures("shared_folder")
IS_POSIX = os.name == "posix"
needs_posix = pytest.mark.skipif(not IS_POSIX, reason="it needs POSIX")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
NO_PASSES = Passes(**dict.fromkeys(vars(Passes()), False))
# The same condition as on the dependency in pyproject.toml.
ONERT_HAS_A_WHEEL = (
    sys.platform == "linux" and platform.machine() == "x86_64" and sys.version_info < (3, 13)
)


def require(name, program=False):
    """Return a module, or a program's path. If it is missing, skip the test, or in CI fail it."""
    __tracebackhide__ = True
    if program:
        if path := shutil.which(name, path=sysconfig.get_path("scripts")) or shutil.which(name):
            return path
        reason = f"{name} is not on the PATH"
    else:
        try:
            return importlib.import_module(name)
        except ModuleNotFoundError as error:
            reason = f"{name} is not installed: {error}"
    if os.environ.get("CI") and (name != "onert" or ONERT_HAS_A_WHEEL):
        pytest.fail(f"{reason}; CI must have it", pytrace=False)
    pytest.skip(reason, allow_module_level=True)


def shared_model(name):
    """Return the path of the file with this stem in the shared models folder."""
    return next(SHARED.glob(f"models/*/{name}.*"))


def normal(*shape, seed=None):
    """Return standard normal float32 values. Without a seed, the shape is the seed."""
    rng = np.random.default_rng(shape if seed is None else seed)
    return rng.standard_normal(shape).astype(np.float32)


def dense(b, x, units, seed=0, **options):
    """Add a dense layer with random weights to the builder `b`, and return its output."""
    width = b.shape(x)[-1]
    weights = normal(units, width, seed=seed) / width**0.5
    bias = normal(units, seed=seed + 100) / 4
    return b.op("FULLY_CONNECTED", x, weights, bias, **options)


def mlp(sizes=(6, 8, 3), activation="SOFTMAX", format="tflite"):
    """Return a ReLU network with these layer sizes, followed by this operator or by none."""
    b = GraphBuilder()
    x = b.input((1, sizes[0]), name="x")
    for i, units in enumerate(sizes[1:], start=1):
        is_hidden = i < len(sizes) - 1
        x = dense(b, x, units, i, name=f"dense_{i}", activation="RELU" if is_hidden else "NONE")
    return b.build(b.op(activation, x, name="y") if activation else x, format=format)


def cnn(size=12, classes=3, format="tflite"):
    """Return an image classifier with one depthwise-separable residual block."""
    b = GraphBuilder()
    x = b.input((1, size, size, 3), name="image")
    x = b.op("CONV_2D", x, normal(16, 3, 3, 3) / 5, normal(16) / 5, activation="RELU6")
    y = b.op("PAD", x, [[0, 0], [1, 1], [1, 1], [0, 0]])
    y = b.op(
        "DEPTHWISE_CONV_2D",
        y,
        normal(1, 3, 3, 16) / 3,
        normal(16, seed=1) / 5,
        padding="VALID",
        activation="RELU",
    )
    y = b.op("CONV_2D", y, normal(16, 1, 1, 16) / 4, normal(16, seed=2) / 5)
    x = b.op("MAX_POOL_2D", b.op("ADD", x, y), filter_h=2, filter_w=2, stride_h=2, stride_w=2)
    x = dense(b, b.op("MEAN", x, [1, 2]), classes)
    return b.build(b.op("SOFTMAX", x, name="y"), format=format)


def blobs(count=60, shape=(6,), classes=3, seed=0):
    """Return samples around one centre per class, and their labels. Image centres are colours."""
    labels = np.arange(count) % classes
    centres = normal(classes, *[1] * (len(shape) - 1), shape[-1], seed=99)
    return centres[labels] + normal(count, *shape, seed=seed) / 2, labels


def state_of(model):
    """Return the immutable state behind a public `Model`."""
    return model._live.state


def constants(model):
    """Return dequantized copies of the model's constant tensors, by tensor index."""
    tensors = state_of(model).graph.tensors
    return {i: np.array(real_values(t)) for i, t in enumerate(tensors) if t.data is not None}


def changed(before, model):
    """Return the indices of the model's constants that are new or differ from `before`."""
    after = constants(model)
    return [i for i in after if i not in before or not np.array_equal(before[i], after[i])]


def setup_of(model, x, y, **settings):
    """Return the `TrainingSetup` of a run on these arrays."""
    settings = Settings(allow_worse=True, **settings)  # Random targets may be out of reach.
    return prepare_run(make_context(state_of(model), Data(x, y), settings))


def make_trainer(model, x, y, passes=None, float_type=np.float32, **settings):
    """Return a `Trainer` for these arrays. Its learning rate is 0.1 unless one is given."""
    setup = setup_of(model, x, y, **settings)
    config = resolve_config(Settings(**{"learning_rate": 0.1, **settings}))
    return Trainer(setup, config, passes=passes or Passes(), float_type=float_type)


def by_tensor(trainer, flat):
    """Return views of `flat` by tensor index. LoRA factors are (index, "up"), (index, "down")."""
    views = trainer.weights.split_by_tensor(flat)
    for i, adapter in trainer.weights._adapter_layouts.items():
        views[i, "up"], views[i, "down"] = adapter.get_factors(flat)
    return views


def gradient_of(trainer, rows=None):
    """Return the gradients by tensor index, and the sum of the samples' losses.

    Every arena is filled with NaN first, so that a read of uninitialized memory shows.
    """
    sampler = trainer.setup.training
    rows = sampler.rows if rows is None else np.array(rows)
    trainer.executable._engine.reserve_prepacked_weights(trainer.plan)
    for worker in trainer.executable._engine._workers:
        worker.get_bound_plan(trainer.plan, 1)
        worker.arena.fill(0xFF)
    gradient, sums = trainer.compute_gradient(sampler, rows)
    gradients = by_tensor(trainer, gradient.copy())
    gradient.fill(0)
    return gradients, trainer.scoring.get_total_loss(sums) * len(rows)


class Recorder(Observer):
    """Collects a run's notes, counts its training steps, and can request a stop at some count."""

    def __init__(self, stop_after=None):
        self.notes = []
        self.steps = 0
        self.stop_after = stop_after

    def on_note(self, text):
        self.notes.append(text)

    def on_progress(self, stage, done, total):
        if stage == "Training":
            self.steps += 1

    def should_stop(self):
        return self.steps == self.stop_after

    def said(self, text):
        """Return whether any note contains this text."""
        return any(text in note for note in self.notes)


def run_litert(content, inputs, accelerated=False):
    """Return LiteRT's outputs, with the samples on axis 0. `accelerated` allows XNNPACK.

    Inputs and outputs are real values. Each sample runs alone, with the variables reset.
    """
    litert = require("ai_edge_litert.interpreter")
    resolver = (
        litert.OpResolverType.AUTO
        if accelerated
        else litert.OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    )
    interpreter = litert.Interpreter(model_content=content, experimental_op_resolver_type=resolver)
    interpreter.allocate_tensors()
    results = []
    for sample in zip(*inputs, strict=True):
        interpreter.reset_all_variables()
        for detail, values in zip(interpreter.get_input_details(), sample, strict=True):
            scale, zero_point = detail["quantization"]
            dtype = detail["dtype"]
            if scale:
                limits = np.iinfo(dtype)
                values = np.rint(values / scale + zero_point).clip(limits.min, limits.max)
            interpreter.set_tensor(
                detail["index"], np.resize(values, detail["shape"]).astype(dtype)
            )
        interpreter.invoke()
        outputs = []
        for detail in interpreter.get_output_details():
            values = interpreter.get_tensor(detail["index"])
            scale, zero_point = detail["quantization"]
            outputs.append((values.astype(np.float32) - zero_point) * scale if scale else values)
        results.append(outputs)
    return [np.stack(output) for output in zip(*results, strict=True)]


def run_onert(path, inputs):
    """Return onert's outputs for float32 inputs, with the samples on axis 0."""
    session = require("onert").infer.session(str(path))
    samples = zip(*inputs, strict=True)
    results = [
        [np.array(y) for y in session.infer([np.array(x[None], np.float32) for x in sample])]
        for sample in samples
    ]
    return [np.stack(output) for output in zip(*results, strict=True)]


def assert_close(actual, expected, tolerance=1e-5, where="the value"):
    """Assert equal shapes, and errors of at most `tolerance` times the largest expected value.

    That is how rounding errors of sums scale. In a dict, list or tuple of arrays, each array is
    compared on its own scale.
    """
    if isinstance(expected, dict):
        assert isinstance(actual, dict), f"{where} is no dict"
        assert actual.keys() == expected.keys(), f"{where} has {list(actual)}, not {list(expected)}"
        keys = list(expected)
    elif isinstance(expected, list | tuple) and not all(map(np.isscalar, expected)):
        assert isinstance(actual, list | tuple), f"{where} is no list"
        assert len(actual) == len(expected), (
            f"{where} has {len(actual)} tensors, not {len(expected)}"
        )
        keys = range(len(expected))
    else:
        actual = np.asarray(actual, np.float64)
        expected = np.asarray(expected, np.float64)
        assert actual.shape == expected.shape, (
            f"{where} has shape {actual.shape}, not {expected.shape}"
        )
        assert np.isfinite(actual).all() and np.isfinite(expected).all(), f"{where} is not finite"
        bound = tolerance * np.abs(expected).max()
        np.testing.assert_allclose(actual, expected, rtol=0, atol=bound, err_msg=where)
        return
    assert keys, f"{where} has no tensor to compare"
    for key in keys:
        assert_close(actual[key], expected[key], tolerance, f"{where}[{key!r}]")


def run_example(script, *arguments):
    """Run a script in examples/ in a new process."""
    subprocess.run([sys.executable, ROOT / "examples" / script, *map(str, arguments)], check=True)
