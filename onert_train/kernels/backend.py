"""The loops that exist twice: in NumPy, which is the definition, and in C."""

import importlib
from functools import cache
from typing import Literal

from ..errors import SettingsError
from . import clamp, depthwise, matmul, patches, pooling, special, updates


class Backend:
    """The NumPy loops."""

    name: Literal["numpy", "native"] = "numpy"
    description = "numpy"

    matmul_add = staticmethod(matmul.matmul_add)
    matmul = staticmethod(matmul.matmul)
    bias_gradient = staticmethod(clamp.bias_gradient)
    clamp_gradient = staticmethod(clamp.clamp_gradient)
    clamp = staticmethod(clamp.clamp)
    depthwise_input_gradient = staticmethod(depthwise.depthwise_input_gradient)
    depthwise_weight_gradient = staticmethod(depthwise.depthwise_weight_gradient)
    depthwise = staticmethod(depthwise.depthwise)
    gather_patches = staticmethod(patches.gather_patches)
    scatter_patches = staticmethod(patches.scatter_patches)
    max_pool = staticmethod(pooling.max_pool)
    max_pool_gradient = staticmethod(pooling.max_pool_gradient)
    gelu = staticmethod(special.gelu)
    gelu_gradient = staticmethod(special.gelu_gradient)
    drain = staticmethod(updates.drain)
    sgd = staticmethod(updates.sgd)
    adam = staticmethod(updates.adam)

    def set_team(self, threads: int) -> None:
        """Lets each loop that the calling thread starts use that many threads."""


LOOPS = tuple(name for name, loop in vars(Backend).items() if isinstance(loop, staticmethod))
NUMPY = Backend()


class NativeBackend(Backend):
    """The C loops, for float32."""

    name = "native"

    def __init__(self) -> None:
        self.extension = importlib.import_module("._native", __package__)
        self.description = f"native ({self.extension.instruction_sets()[0]})"
        for loop in (*LOOPS, "set_team"):
            setattr(self, loop, getattr(self.extension, loop))


@cache
def load_backend(name: str) -> Backend:
    if name == "numpy":
        return NUMPY
    try:
        return NativeBackend()
    except ImportError as error:
        if name == "auto":
            return NUMPY
        raise SettingsError(
            f"the native backend was not built ({error}). Install again with gcc or clang "
            "on the PATH, or use --backend numpy"
        ) from None
