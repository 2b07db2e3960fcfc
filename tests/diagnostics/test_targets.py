"""`check --target`, with the real runtimes."""

import numpy as np
import pytest

from onert_train import Data, GraphBuilder, SettingsError
from tests.builders.trained_classifiers import blob_model
from tests.number_types import convert_model
from tests.support import (
    blobs,
    cnn,
    dense,
    mlp,
    needs_shared,
    normal,
    require,
    run_litert,
    shared_model,
)

MODULES = {
    "litert": "ai_edge_litert",
    "onert": "onert",
    "tflite-micro": "tflite_micro",
    "ethos-u": "ethosu.vela",
}


@pytest.mark.parametrize("target", MODULES)
def test_a_runtime_gives_the_costs_and_the_metric(target):
    require(MODULES[target])
    x, y = blobs(40)
    y[:10] = 0
    model = convert_model(blob_model(), "uint8" if target == "onert" else "int8", x)
    report = model.check_target(target, Data(x, y))
    assert (report.macs, report.unsupported, report.not_offloaded) == (6 * 8 + 8 * 3, {}, ())
    assert report.latency > 0
    assert (report.arena is None) == (target in ("litert", "onert"))
    accuracy = np.mean(run_litert(model.to_bytes(), [x])[0][:, 0].argmax(axis=1) == y)
    assert report.runtime_evaluation.accuracy == pytest.approx(accuracy)
    assert report.evaluation.accuracy == pytest.approx(accuracy)


def test_every_operator_that_a_runtime_lacks_is_named(cli):
    require("tflite_micro")
    b = GraphBuilder()
    x = b.op("TILE", b.op("GELU", dense(b, b.input((1, 4)), 4)), [1, 2])
    b.build(x, format="tflite").save("m.tflite")
    result = cli("check", "m.tflite", "--target", "tflite-micro", status=3)
    assert "Tile" in result.out and "GELU" in result.out and "FullyConnected" not in result.out


def test_float_operators_stay_off_the_npu():
    require("ethosu.vela")
    model = convert_model(cnn(), "int8", normal(4, 12, 12, 3), float_io=True)
    assert sorted(model.check_target("ethos-u").not_offloaded) == ["Dequantize", "Quantize"]


def test_a_budget_is_compared_with_the_real_arena(cli):
    require("tflite_micro")
    cnn().save("m.tflite")
    arena = cnn().check_target("tflite-micro").arena
    command = "check", "m.tflite", "--target", "tflite-micro", "--max-arena"
    assert f"{arena:,} bytes" in cli(*command, f"{arena}B").out
    assert "above --max-arena" in cli(*command, f"{arena - 1}B", status=3).err


@needs_shared
def test_a_file_that_vela_has_compiled_is_refused(cli):
    path = shared_model("person_detect_vela")
    assert "Vela has compiled" in cli("check", path, "--target", "ethos-u", status=1).err


def test_only_onert_reads_a_circle_file():
    assert "only onert" in str(mlp(format="circle").check_target("litert").unsupported)


def test_an_unknown_target_is_refused():
    with pytest.raises(SettingsError, match="must be one of"):
        mlp().check_target("tpu")
