"""The two compute backends: NumPy, which defines each kernel, and its faster version in C."""

import importlib
from collections.abc import Callable, Sequence
from copy import copy
from functools import cache, partial
from typing import Literal

from ..errors import SettingsError
from . import attention, convolution, depthwise, elementwise, matmul, norms, pooling, special
from .augment import augment_image
from .epilogue import apply_epilogue, bias_gradient
from .optimizers import accumulate_and_clear, adam, sgd, sum_squares
from .quantized_weights import quantized_matmul

BoundCall = Callable[[], object]
"""One or more kernel calls with their arguments bound, ready to run."""


class Backend:
    """The NumPy backend, and the interface of all backends.

    Each static method is a kernel, documented where it is defined. Pass its arguments by position,
    since the C versions take no keywords.

    To add a kernel, list its NumPy function here, implement it in `native/compute/` and add it to
    `ALL_KERNELS` in `native/params.h`. Then bind it in `native/bindings/`, export it under the same
    name in `native/module.c`, and compare the two versions in `tests/kernels/test_native.py`.
    """

    name: Literal["numpy", "native"] = "numpy"
    description = "numpy"
    # Compiled kernels run without the GIL, split their work among their own threads, can use
    # prepacked weights, and include a Winograd convolution. NumPy's kernels get threads only from
    # BLAS, and allocate temporary arrays.
    has_compiled_kernels = False
    gains_from_mixed_precision = False  # Whether `with_mixed_precision` is faster.
    fallback_reason = ""  # Why the C kernels could not be loaded, if "auto" fell back to NumPy.

    matmul = staticmethod(matmul.matmul)
    quantized_matmul = staticmethod(quantized_matmul)
    pack_filters = staticmethod(convolution.pack_filters)
    convolve = staticmethod(convolution.convolve)
    convolve_quantized = staticmethod(convolution.convolve_quantized)
    convolve_gradients = staticmethod(convolution.convolve_gradients)
    # Winograd's algorithm exists only in C. Its definition is the ordinary convolution.
    winograd = staticmethod(convolution.convolve)
    winograd_gradients = staticmethod(convolution.convolve_gradients)
    # So do the products that round their operands to int16 (native/compute/mixed_precision.h).
    matmul_mixed = matmul
    convolve_mixed = convolve
    convolve_gradients_mixed = convolve_gradients
    # This comes first because the next line hides the module's name.
    depthwise_gradients = staticmethod(depthwise.depthwise_gradients)
    depthwise = staticmethod(depthwise.depthwise)
    max_pool = staticmethod(pooling.max_pool)
    max_pool_gradient = staticmethod(pooling.max_pool_gradient)
    bias_gradient = staticmethod(bias_gradient)
    apply_epilogue = staticmethod(apply_epilogue)
    copy = staticmethod(elementwise.copy)
    add = staticmethod(elementwise.add)
    subtract = staticmethod(elementwise.subtract)
    multiply = staticmethod(elementwise.multiply)
    scatter_add_rows = staticmethod(elementwise.scatter_add_rows)
    fake_quantize = staticmethod(elementwise.fake_quantize)
    gelu = staticmethod(special.gelu)
    swish = staticmethod(special.swish)
    softmax = staticmethod(special.softmax)
    softmax_gradient = staticmethod(special.softmax_gradient)
    cross_entropy = staticmethod(special.cross_entropy)
    normalize = staticmethod(norms.normalize)
    normalize_gradients = staticmethod(norms.normalize_gradients)
    attend = staticmethod(attention.attend)
    attend_gradients = staticmethod(attention.attend_gradients)
    augment_image = staticmethod(augment_image)
    accumulate_and_clear = staticmethod(accumulate_and_clear)
    sum_squares = staticmethod(sum_squares)
    sgd = staticmethod(sgd)
    adam = staticmethod(adam)

    def bind(self, calls: Sequence[BoundCall]) -> BoundCall:
        """Return one function that makes all the kernel calls in order.

        The C backend checks their arguments only once, and runs them without the GIL.
        """

        def run_all() -> None:
            for call in calls:
                call()

        return run_all

    def with_mixed_precision(self) -> "Backend":
        """Return this backend with the mixed-precision products in place of the float32 ones."""
        mixed = copy(self)
        for name in "matmul", "convolve", "convolve_gradients":
            setattr(mixed, name, getattr(self, f"{name}_mixed"))
        return mixed

    # The remaining methods do nothing in NumPy, which has no thread pool of ours.

    def set_num_threads(self, threads: int) -> None:
        """Set how many threads run each kernel that the calling thread starts."""

    def lend_threads(self) -> None:
        """Offer the calling thread's share of the cores to other threads' kernels, once idle."""

    def reclaim_threads(self) -> None:
        """Withdraw the lent threads that no other thread has borrowed."""

    def free_scratch(self) -> None:
        """Free the scratch memory of the calling thread's pool."""

    def has_integer_microkernel(self) -> bool:
        """Return whether the quantized convolution is at least as fast as `convolve`."""
        return False


KERNEL_NAMES = tuple(
    name for name, member in vars(Backend).items() if isinstance(member, staticmethod)
)
NUMPY = Backend()


class NativeBackend(Backend):
    """The C backend, for float32 only. The extension's functions replace the methods."""

    name = "native"
    has_compiled_kernels = True

    def __init__(self) -> None:
        self.extension = importlib.import_module("._native", __package__)
        instruction_set = self.extension.instruction_sets()[0]
        self.description = f"native ({instruction_set})"
        # NEON takes as many instructions for int16 products as for float32 ones.
        self.gains_from_mixed_precision = instruction_set.startswith("AVX")
        for name in vars(Backend).keys() - {"with_mixed_precision"}:
            if not name.startswith("_") and callable(getattr(Backend, name)):
                setattr(self, name, getattr(self.extension, name))


class RecordingBackend(Backend):
    """A backend that records kernel calls instead of running them, to replay them on another."""

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._calls: list[BoundCall] = []
        for name in KERNEL_NAMES:
            setattr(self, name, partial(self._record, getattr(backend, name)))

    def _record(self, kernel: Callable[..., object], *arguments: object) -> None:
        self._calls.append(partial(kernel, *arguments))

    def take(self) -> list[BoundCall]:
        """Return a list of one function that replays the recorded calls, and forget them.

        The list is empty if nothing was recorded.
        """
        calls = self._calls
        self._calls = []
        return [self._backend.bind(calls)] if calls else []


@cache
def load_backend(name: str) -> Backend:
    """Return the backend "numpy" or "native". "auto" is native if it was built, else NumPy."""
    if name == "numpy":
        return NUMPY
    try:
        return NativeBackend()
    except ImportError as error:
        reason = (
            f"the native backend was not built ({error}). "
            "Install a wheel, or again with gcc or clang on the PATH"
        )
    if name != "auto":
        raise SettingsError(f"{reason}, or use --backend numpy")
    fallback = Backend()
    fallback.fallback_reason = reason
    return fallback
