"""The loops that exist twice: in NumPy, which is the definition, and in C."""

import importlib
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Literal

from ..errors import SettingsError
from . import (
    attention,
    convolution,
    depthwise,
    elementwise,
    finish,
    matmul,
    norms,
    packed,
    pooling,
    special,
    updates,
)

Bound = Callable[[], object]


class Backend:
    """The NumPy loops."""

    name: Literal["numpy", "native"] = "numpy"
    description = "numpy"
    excuse = ""  # Why the C loops are missing, if they were wanted.

    matmul = staticmethod(matmul.matmul)
    multiply_packed = staticmethod(packed.multiply_packed)
    pack_filters = staticmethod(convolution.pack_filters)
    convolve = staticmethod(convolution.convolve)
    convolve_codes = staticmethod(convolution.convolve_codes)
    convolve_gradients = staticmethod(convolution.convolve_gradients)
    winograd = staticmethod(convolution.convolve)
    winograd_gradients = staticmethod(convolution.convolve_gradients)
    depthwise_gradients = staticmethod(depthwise.depthwise_gradients)
    depthwise = staticmethod(depthwise.depthwise)
    max_pool = staticmethod(pooling.max_pool)
    max_pool_gradient = staticmethod(pooling.max_pool_gradient)
    bias_gradient = staticmethod(finish.bias_gradient)
    finish = staticmethod(finish.finish)
    copy = staticmethod(elementwise.copy)
    add = staticmethod(elementwise.add)
    subtract = staticmethod(elementwise.subtract)
    multiply = staticmethod(elementwise.multiply)
    add_rows = staticmethod(elementwise.add_rows)
    round_channels = staticmethod(elementwise.round_channels)
    gelu = staticmethod(special.gelu)
    swish = staticmethod(special.swish)
    softmax = staticmethod(special.softmax)
    softmax_gradient = staticmethod(special.softmax_gradient)
    cross_entropy = staticmethod(special.cross_entropy)
    normalize = staticmethod(norms.normalize)
    normalize_gradients = staticmethod(norms.normalize_gradients)
    attend = staticmethod(attention.attend)
    attend_gradients = staticmethod(attention.attend_gradients)
    drain = staticmethod(updates.drain)
    sum_squares = staticmethod(updates.sum_squares)
    sgd = staticmethod(updates.sgd)
    adam = staticmethod(updates.adam)

    def bind(self, calls: Sequence[Bound]) -> Bound:
        """One function for several calls of loops. In C it checks their arguments only once."""

        def play() -> None:
            for call in calls:
                call()

        return play

    def set_team(self, threads: int) -> None:
        """Lets each loop that the calling thread starts use that many threads."""

    def lend_team(self) -> None:
        """The calling thread is done, and another's loops may use its threads."""

    def end_loans(self) -> None:
        """Takes back the lent threads that nobody has taken."""

    def free_scratch(self) -> None:
        """That of the calling thread's team."""

    def has_integer_tile(self) -> bool:
        """Whether `convolve_codes` is at least as fast as `convolve`."""
        return False


LOOPS = tuple(name for name, loop in vars(Backend).items() if isinstance(loop, staticmethod))
NUMPY = Backend()


class NativeBackend(Backend):
    """The C loops, for float32."""

    name = "native"

    def __init__(self) -> None:
        self.extension = importlib.import_module("._native", __package__)
        self.description = f"native ({self.extension.instruction_sets()[0]})"
        for name in filter(lambda name: name[0] != "_", vars(Backend)):
            if callable(getattr(Backend, name)):
                setattr(self, name, getattr(self.extension, name))


class Recorder(Backend):
    """Notes the calls of another backend's loops instead of making them."""

    def __init__(self, backend: Backend) -> None:
        self._backend, self._calls = backend, list[Bound]()
        for name in LOOPS:
            setattr(self, name, partial(self._note, getattr(backend, name)))

    def _note(self, loop: Callable[..., object], *arguments: object) -> None:
        self._calls.append(partial(loop, *arguments))

    def take(self) -> list[Bound]:
        """What was noted since the last time, as one function or none."""
        calls, self._calls = self._calls, []
        return [self._backend.bind(calls)] if calls else []


@cache
def load_backend(name: str) -> Backend:
    if name == "numpy":
        return NUMPY
    try:
        return NativeBackend()
    except ImportError as error:
        how = "a wheel, or again with gcc or clang on the PATH"
        excuse = f"the native backend was not built ({error}). Install {how}"
    if name != "auto":
        raise SettingsError(f"{excuse}, or use --backend numpy")
    fallback = Backend()
    fallback.excuse = excuse
    return fallback
