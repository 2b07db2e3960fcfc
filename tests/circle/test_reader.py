"""The error for a damaged model names the file and the damage."""

import numpy as np
import pytest

from onert_train import ModelError
from tests.circle.helpers import pack, tflite, unpack
from tests.support import mlp


def set_operator(index, **fields):
    """Return a function that sets fields of an operator in a `ModelT`."""
    return lambda model: vars(model.subgraphs[0].operators[index]).update(fields)


def set_options(index, **fields):
    return lambda model: vars(model.subgraphs[0].operators[index].builtinOptions).update(fields)


def set_tensor(index, **fields):
    return lambda model: vars(model.subgraphs[0].tensors[index]).update(fields)


def quantize_bias(scale, zero_point):
    parameters = tflite.QuantizationParametersT(scale=scale, zeroPoint=zero_point)
    return set_tensor(2, type=tflite.TensorType.INT32, quantization=parameters)


# The expected message, and the edit that causes it.
DAMAGE = {
    "refers to tensor 99": set_operator(0, inputs=[0, 99, 2]),
    "lacks its first input": set_operator(0, inputs=[]),
    "takes no input 3": set_operator(0, inputs=[0, 1, 2, 1]),
    "cycle": set_operator(0, inputs=[6, 1, 2]),
    "already has a source": set_operator(1, outputs=[3]),
    "has code 9": set_operator(0, opcodeIndex=9),
    "refers to buffer 99": set_tensor(1, buffer=99),
    "has no data and no producer": set_tensor(1, buffer=0),
    "needs 224 bytes": set_tensor(1, shape=[8, 7]),
    "does not fit weights": set_tensor(0, shape=[1, 5]),
    "is declared": set_tensor(3, shape=[1, 9]),
    "the limit is 8": set_tensor(0, shape=[1] * 9),
    "the limit is 2,147,483,647": set_tensor(0, shape=[2**20, 2**20]),
    "option activation is 77": set_options(0, fusedActivationFunction=77),
    "option beta is nan": set_options(2, beta=np.nan),
    "scale -1": quantize_bias([-1.0], [0]),
    "3 scales": quantize_bias([1.0] * 3, [0] * 3),
    "zero points": quantize_bias([1.0], [2**40]),
    "no graph": lambda model: model.subgraphs.clear(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_the_error_names_the_damage(load_bytes, message):
    source = unpack(mlp().to_bytes())
    DAMAGE[message](source)
    with pytest.raises(ModelError, match=f"in.tflite: .*{message}"):
        load_bytes(pack(source))
