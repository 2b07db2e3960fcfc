"""LoRA as a low-rank branch gives the same results as LoRA added to the weights."""

import pytest

from onert_train import Data, GraphBuilder, Settings
from onert_train.compiler.passes import Passes
from tests.compiler.support import compile_and_check, list_op_names
from tests.support import assert_close, gradient_of, make_trainer, normal


def build_model(transposes_weights):
    """Return a model with each kind of adaptable layer, with inputs and targets."""
    b = GraphBuilder()
    x = b.op("CONV_2D", b.input((1, 5, 5, 4)), normal(6, 3, 3, 4) / 6, normal(6), activation="RELU")
    x = b.op("ADD", x, b.op("BATCH_MATMUL", x, normal(6, 6) / 3))
    x = b.op("BATCH_MATMUL", x, normal(4, 6) / 3, adjoint_rhs=True)
    weights = b.op("TRANSPOSE", normal(4, 7), [1, 0]) if transposes_weights else normal(7, 4)
    y = b.op("FULLY_CONNECTED", x, weights, normal(7), keep_num_dims=True)
    return b.build(y), normal(3, 5, 5, 4), normal(3, 5, 5, 7)


@pytest.mark.parametrize(("transposes_weights", "num_unsplit"), [(False, 0), (True, 1)])
def test_split_adapters_match_merged_ones(transposes_weights, num_unsplit, backend):
    model, x, y = build_model(transposes_weights)
    split = make_trainer(model, x, y, Passes(split_adapters=True), backend=backend, lora_rank=2)
    merged = make_trainer(model, x, y, Passes(split_adapters=False), backend=backend, lora_rank=2)
    for trainer in split, merged:
        for _ in range(3):  # Until both factors have a gradient.
            trainer.step(trainer.setup.training, trainer.setup.training.rows, 0.05)
    assert list_op_names(split).count("LoRAWeights") == num_unsplit
    assert list_op_names(merged).count("LoRAWeights") > num_unsplit
    assert len(split.executable._engine._workers[0].gradient) == len(split.weights.flat)
    assert_close(gradient_of(split)[0], gradient_of(merged)[0], 1e-4)


def test_an_adapter_on_a_constant_input_with_a_computed_bias(backend):
    b = GraphBuilder()
    x = b.input((1, 4))
    y = b.op("ADD", b.op("FULLY_CONNECTED", normal(1, 5), normal(4, 5), b.op("RESHAPE", x, [4])), x)
    compile_and_check(b.build(y), normal(3, 4), normal(3, 4, seed=1), backend, lora_rank=2)


def test_the_final_validation_loss_is_that_of_the_merged_model():
    model, x, y = build_model(transposes_weights=False)
    history = model.fit(
        Data(x, y, validation=Data(x, y)), Settings(lora_rank=2, learning_rate=0.05)
    )
    assert history.epochs[-1].val_loss == pytest.approx(model.evaluate(Data(x, y)).loss, rel=1e-6)
