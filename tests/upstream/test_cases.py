"""Upstream's own numbers."""

import json
import re
from pathlib import Path

import numpy as np
import pytest

from onert_train import GraphBuilder, load
from onert_train.circle.training_info import read_training_info
from onert_train.graph.ir import Graph, Operation, Tensor
from onert_train.graph.ops import RULES
from onert_train.graph.ops.base import Call
from onert_train.graph.ops.site import Site
from onert_train.graph.value import constant
from onert_train.kernels.backend import NUMPY
from onert_train.tasks.losses import LOSSES
from onert_train.upstream.checkpoint import split_sections
from onert_train.upstream.tensor_order import checkpoint_order
from tests.support import SHARED, constants, needs_shared

pytestmark = needs_shared
DATA = json.loads((SHARED / "upstream/cases.json").read_text()) if SHARED.is_dir() else {}
CASES = {case["id"]: case for case in DATA.get("cases", ())}
CODES = {
    "sgd": 1,
    "adam": 2,
    "mean_squared_error": 1,
    "categorical_crossentropy": 2,
    "sum_over_batch_size": 1,
    "sum": 2,
}


def write_case(case):
    """Writes the model and the raw files. Returns upstream's command line, and the indices."""
    b, index = GraphBuilder(), {}
    makers = {name: op for op in case["operators"] for name in op["outputs"]}
    for t in case["tensors"]:
        if t["name"] in case["graph_inputs"]:
            index[t["name"]] = b.input(t["shape"])
        elif t["name"] not in makers:
            index[t["name"]] = b.constant(
                np.resize(t.get("data", t.get("fill")), t["shape"]), t["dtype"]
            )
    for name, op in makers.items():
        index[name] = b.op(op["op"], *(i and index[i] for i in op["inputs"]), **op["options"])
    b.build(index[case["graph_outputs"][0]]).save("m.circle")
    for side in "inputs", "targets":
        by_tensor = zip(*(step[side] for step in case["steps"]), strict=True)
        np.concatenate([np.ravel(steps) for steps in by_tensor]).astype("<f4").tofile(side)
    train = case["train"]
    flags = {
        name: CODES.get(train[name], train[name])
        for name in ("optimizer", "loss", "learning_rate", "batch_size", "num_of_trainable_ops")
    }
    flags |= {
        "loss_reduction_type": CODES[train["reduction"]],
        "epoch": train["epochs"],
        "load_input:raw": "inputs",
        "load_expected:raw": "targets",
    }
    return [
        "m.circle",
        *(part for name, value in flags.items() for part in (f"--{name}", value)),
    ], index


@pytest.mark.parametrize("name", CASES)
def test_training_runs(cli, name, backend):
    case = CASES[name]
    arguments, index = write_case(case)
    output = cli(*arguments, "--backend", backend, "--export_circle", "out.circle").out
    losses = [float(loss) for loss in re.findall(r" - loss: \[0\] (\S+)", output)]
    if case.get("matches_exact_gradient") is False:
        assert losses != pytest.approx(case["expected_loss_per_epoch"], abs=1e-3)
        assert "Passed" in cli("check", "m.circle", "--loss", CODES[case["train"]["loss"]]).out
        return
    assert losses == pytest.approx(case["expected_loss_per_epoch"], abs=1e-3)
    for tensor, values in case.get("expected_final_weights", {}).items():
        np.testing.assert_allclose(
            constants(load("out.circle"))[index[tensor]].ravel(), values, atol=1e-4
        )


@pytest.mark.parametrize("case", DATA.get("kernel_cases", ()), ids=lambda case: case["kind"])
def test_kernels(case):
    if "pred" in case:
        y, t = (
            np.reshape(case[key], (case["shape"][0], 1, -1, 1)).astype(np.float64)
            for key in ("pred", "target")
        )
        gradient = np.empty_like(y)
        if case["kind"] == "cce_probabilities":
            # Ours takes logits, and so normalises; upstream's rows need not sum to 1.
            total, p = y.sum(axis=2, keepdims=True), np.maximum(y, 1e-20)
            losses = LOSSES["cce"].softmax(np.log(p), t, gradient)
            mass = t.sum(axis=2, keepdims=True)
            losses, gradient = losses - mass * np.log(total), (gradient - mass * p / total) / p
        else:
            definition = LOSSES[case["kind"][:3]]
            losses = (definition.plain or definition.softmax)(y, t, gradient)
        np.testing.assert_allclose(losses.mean(axis=(1, 2, 3)), case["per_sample_loss"], atol=1e-4)
        for reduction, expected in case["grad"].items():
            divisor = losses[0].size * (1 if reduction == "sum" else len(y))
            np.testing.assert_allclose(gradient.ravel() / divisor, expected, atol=1e-4)
        return
    inputs = [constant(np.float32(case["input"]).reshape(case["input_shape"]))]
    if case["kind"] == "pad":
        kind, options = "PADV2", {}
        inputs += [
            constant(np.int32(case["paddings"])),
            constant(np.array(case["value"], np.float32)),
        ]
    else:
        kind = case["kind"].split("_")[0].upper() + "_POOL_2D"
        options = {"padding": "VALID", "filter_h": case["filter"], "filter_w": case["filter"]}
    op = RULES[kind].build(Site(kind, inputs, options, []))
    dy = np.float32(case["output_grad"]).reshape(1, *op.outputs[0].shape)
    call = Call(
        NUMPY,
        [value.data for value in inputs],
        [np.empty_like(dy)],
        [dy],
        [np.empty_like(inputs[0].data)],
    )
    op.forward(call)
    op.backward(call)
    np.testing.assert_allclose(call.y.ravel(), case["output"], atol=1e-4)
    np.testing.assert_allclose(call.dx.ravel(), case["input_grad"], atol=1e-4)


@pytest.mark.parametrize(
    "vector",
    DATA.get("checkpoint_order_vectors", ()),
    ids=lambda vector: str(vector["tensor_count"]),
)
def test_checkpoint_orders(vector):
    stored, indices = set(vector["constant_tensors"]), range(vector["tensor_count"])
    tensors = tuple(
        Tensor("", (), np.dtype("f4"), np.zeros(()) if i in stored else None) for i in indices
    )
    reading_all = Operation(
        0, "ADD_N", tuple(i for i in indices if i not in vector["unused_tensors"]), ()
    )
    graph = Graph(tensors, (reading_all,), tuple(vector["graph_inputs"]), (vector["graph_output"],))
    assert checkpoint_order(graph) == vector["checkpoint_order"]


@pytest.mark.parametrize("file", DATA.get("checkpoint_files", ()), ids=lambda file: file["case"])
def test_checkpoint_files(cli, file):
    theirs, (arguments, _) = bytes.fromhex(file["hex"]), write_case(CASES[file["case"]])
    cli(*arguments, "--export_checkpoint", "ours")
    ours = Path("ours").read_bytes()
    assert (len(ours), ours[:28], ours[-8:]) == (len(theirs), theirs[:28], theirs[-8:])
    for a, b in zip(split_sections(ours)[0], split_sections(theirs)[0], strict=True):
        np.testing.assert_allclose(
            *(np.frombuffer(b"".join(blobs), "<f4") for blobs in (a, b)), rtol=1e-4
        )
    Path("theirs").write_bytes(theirs)
    cli(*arguments, "--epoch", 0, "--checkpoint", "theirs", "--export_checkpoint", "again")
    assert Path("again").read_bytes() == theirs


@pytest.mark.parametrize(
    "buffer", DATA.get("circle_training_buffers", ()), ids=lambda buffer: buffer["optimizer"]
)
def test_metadata_buffers(buffer):
    info = read_training_info(bytes.fromhex(buffer["hex"]))
    loss = {"CATEGORICAL_CROSSENTROPY": "cce", "MEAN_SQUARED_ERROR": "mse"}[buffer["lossfn"]]
    assert (info.optimizer, info.loss, info.reduction) == (
        buffer["optimizer"].lower(),
        loss,
        buffer["loss_reduction_type"].lower(),
    )
    assert (info.learning_rate, info.batch_size, list(info.trainable_ops)) == (
        buffer["learning_rate"],
        buffer["batch_size"],
        buffer["trainable_ops"],
    )
