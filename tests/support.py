"""Small models, the independent judges, and ways into the engine."""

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
from onert_train.model import state_of
from onert_train.training.learner import Learner
from onert_train.training.problem import pose

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
COMMAND = [sys.executable, "-m", "onert_train"]
needs_shared = pytest.mark.skipif(
    not SHARED.is_dir(), reason="no folder of shared models beside the checkout"
)
IS_POSIX = os.name == "posix"
needs_posix = pytest.mark.skipif(not IS_POSIX, reason="it needs POSIX")
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="it needs Linux")
NO_PASSES = Passes(**dict.fromkeys(vars(Passes()), False))
# The same condition as on the dependency in pyproject.toml.
ONERT_HAS_A_WHEEL = (
    sys.platform == "linux" and platform.machine() == "x86_64" and sys.version_info < (3, 13)
)


def require(name, program=False):
    """A module, or a program's path. Without it a test skips, except in CI, where it fails."""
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
    return next(SHARED.glob(f"models/*/{name}.*"))


def normal(*shape, seed=None):
    return (
        np.random.default_rng(shape if seed is None else seed)
        .standard_normal(shape)
        .astype(np.float32)
    )


def dense(b, x, units, seed=0, **options):
    width = b.shape(x)[-1]
    weights, bias = normal(units, width, seed=seed) / width**0.5, normal(units, seed=seed + 100) / 4
    return b.op("FULLY_CONNECTED", x, weights, bias, **options)


def mlp(sizes=(6, 8, 3), ending="SOFTMAX", format="tflite"):
    b = GraphBuilder()
    x = b.input((1, sizes[0]), name="x")
    for i, units in enumerate(sizes[1:], start=1):
        x = dense(
            b, x, units, i, name=f"dense_{i}", activation="RELU" if i < len(sizes) - 1 else "NONE"
        )
    return b.build(b.op(ending, x, name="y") if ending else x, format=format)


def cnn(size=12, classes=3, format="tflite"):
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
    """Samples around one centre per class; for images, the centre is a colour."""
    labels = np.arange(count) % classes
    centres = normal(classes, *[1] * (len(shape) - 1), shape[-1], seed=99)
    return centres[labels] + normal(count, *shape, seed=seed) / 2, labels


def constants(model):
    tensors = state_of(model).graph.tensors
    return {i: np.array(real_values(t)) for i, t in enumerate(tensors) if t.data is not None}


def changed(before, model):
    after = constants(model)
    return [i for i in after if i not in before or not np.array_equal(before[i], after[i])]


def problem_of(model, x, y, **settings):
    return pose(state_of(model), Data(x, y), Settings(**settings), lambda text: None)


def make_learner(model, x, y, passes=None, float_type=np.float32, **settings):
    problem, settings = problem_of(model, x, y, **settings), {"learning_rate": 0.1, **settings}
    return Learner(problem, Settings(**settings), passes=passes or Passes(), float_type=float_type)


def by_tensor(learner, flat):
    """Views of `flat` by tensor index. An adapted matrix has (index, "up") and (index, "down")."""
    views = learner._weights.by_tensor(flat)
    for i, adapter in learner._weights._adapters.items():
        views[i, "up"], views[i, "down"] = adapter.factors(flat)
    return views


def gradient_of(learner, rows=None):
    """The gradients by tensor and the summed loss, with every arena full of NaN beforehand."""
    source = learner._source
    rows = source.rows if rows is None else np.array(rows)
    learner._executable._engine.make_room(learner.plan)
    for worker in learner._executable._engine._workers:
        worker.bound(learner.plan, 1)
        worker.memory.fill(0xFF)
    gradient, sums = learner.gradient(source, rows)
    result = by_tensor(learner, gradient.copy())
    gradient.fill(0)
    return result, learner.loss(sums) * len(rows)


class Recorder(Observer):
    def __init__(self, stop_after=None):
        self.notes, self.steps, self.stop_after = [], 0, stop_after

    def on_note(self, text):
        self.notes.append(text)

    def on_progress(self, stage, done, total):
        self.steps += stage == "Training"

    def should_stop(self):
        return self.steps == self.stop_after

    def said(self, words):
        return any(words in note for note in self.notes)


def run_litert(content, inputs, accelerated=False):
    """Real values in and out, a sample at a time, each from a fresh state."""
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
            (scale, zero_point), dtype = detail["quantization"], detail["dtype"]
            if scale:
                values = np.rint(values / scale + zero_point).clip(
                    np.iinfo(dtype).min, np.iinfo(dtype).max
                )
            interpreter.set_tensor(
                detail["index"], np.resize(values, detail["shape"]).astype(dtype)
            )
        interpreter.invoke()
        outputs = []
        for detail in interpreter.get_output_details():
            values, (scale, zero_point) = (
                interpreter.get_tensor(detail["index"]),
                detail["quantization"],
            )
            outputs.append((values.astype(np.float32) - zero_point) * scale if scale else values)
        results.append(outputs)
    return [np.stack(output) for output in zip(*results, strict=True)]


def run_onert(path, inputs):
    session = require("onert").infer.session(str(path))
    samples = zip(*inputs, strict=True)
    results = [
        [np.array(y) for y in session.infer([np.array(x[None], np.float32) for x in sample])]
        for sample in samples
    ]
    return [np.stack(output) for output in zip(*results, strict=True)]


def assert_close(ours, theirs, tolerance=1e-5, where="the value"):
    """Equal shapes, and values within `tolerance` of the largest one, as rounding leaves sums.

    A dict, or a list or tuple of arrays, is judged a tensor at a time, each on its own scale.
    """
    if isinstance(theirs, dict):
        assert isinstance(ours, dict), f"{where} is no dict"
        assert ours.keys() == theirs.keys(), f"{where} has {list(ours)}, not {list(theirs)}"
        keys = list(theirs)
    elif isinstance(theirs, list | tuple) and not all(map(np.isscalar, theirs)):
        assert isinstance(ours, list | tuple), f"{where} is no list"
        assert len(ours) == len(theirs), f"{where} has {len(ours)} tensors, not {len(theirs)}"
        keys = range(len(theirs))
    else:
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert ours.shape == theirs.shape, f"{where} has shape {ours.shape}, not {theirs.shape}"
        assert np.isfinite(ours).all() and np.isfinite(theirs).all(), f"{where} is not finite"
        bound = tolerance * np.abs(theirs).max()
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=bound, err_msg=where)
        return
    assert keys, f"{where} has no tensor to compare"
    for key in keys:
        assert_close(ours[key], theirs[key], tolerance, f"{where}[{key!r}]")


def run_example(script, *arguments):
    subprocess.run([sys.executable, ROOT / "examples" / script, *map(str, arguments)], check=True)
