"""Compares each C kernel with its NumPy version, for every instruction set, on 1 and 3 threads.

scripts/test-native copies this file and runs it alone, so it imports no other test module.
"""

import itertools
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onert_train.kernels.backend import KERNEL_NAMES, NUMPY, RecordingBackend, load_backend
from onert_train.kernels.convolution import panel_elements
from onert_train.kernels.epilogue import NO_EPILOGUE, Epilogue
from onert_train.kernels.quantized_weights import QuantizedMatrix
from onert_train.kernels.window import Window

native = load_backend("native" if os.environ.get("CI") else "auto")
pytestmark = pytest.mark.skipif(native is NUMPY, reason="the C extension was not built")
INSTRUCTION_SETS = [] if native is NUMPY else native.extension.instruction_sets()
# Sizes around the multiples of each SIMD width.
EDGE_SIZES = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 65, 80)
WINDOWS = [  # (window, input size, output size)
    (Window(3, 3, top=1, left=1), (9, 13), (9, 13)),
    (Window(3, 3, 2, 2), (8, 7), (4, 3)),
    (Window(3, 2, 2, 1), (8, 11), (4, 11)),
    (Window(2, 2, 2, 2), (5, 7), (2, 3)),
    (Window(2, 3, 1, 2, left=1), (5, 14), (4, 7)),
    (Window(2, 3, 3, 2, 2, 3, 2, 4), (7, 16), (4, 9)),
    (Window(2, 7, 1, 1, 1, 2, 0, 5), (3, 12), (2, 11)),
    (Window(1, 1, 2, 3), (5, 7), (3, 3)),
    (Window(3, 5, top=-2, left=2), (9, 3), (3, 3)),
]
MATMULS = ("matmul", "matmul_mixed")
ROUNDING = 2.0**-24  # The largest relative error of one float32 operation.
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True, params=list(itertools.product(INSTRUCTION_SETS, (1, 3))), ids=str)
def variant(request):
    """Run each test with each instruction set and number of threads, from the same seed."""
    name, threads = request.param
    native.extension.instruction_sets(INSTRUCTION_SETS.index(name))
    native.set_num_threads(threads)
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
    yield
    native.extension.instruction_sets(0)
    native.set_num_threads(1)


def random(*shape):
    """Return random multiples of 1/16, whose sums and products are exact in any order."""
    return np.rint(16 * rng.standard_normal(shape, np.float32)) / np.float32(16)


def nans(*shape):
    """Return an output array in which any element that is not written shows."""
    return np.full(shape, np.nan, np.float32)


def map_float_arrays(change, arguments):
    """Apply `change` to each float array, also inside an epilogue. Aliased arrays stay aliased."""
    changed = {}

    def visit(a):
        if isinstance(a, Epilogue):
            return Epilogue(*map(visit, a))
        is_float = isinstance(a, np.ndarray) and a.dtype.kind == "f"
        return changed.setdefault(id(a), change(a)) if is_float else a

    return [visit(a) for a in arguments]


def compare(kernel, *arguments, tolerance=1e-5):
    """Run a kernel on both backends. Inputs are compared too, so that a stray write shows."""
    results = []
    for backend in NUMPY, native:
        copies = map_float_arrays(lambda a: a.copy(order="K"), arguments)
        with np.errstate(all="ignore"):
            getattr(backend, kernel)(*copies)
        results.append([a for a in copies if isinstance(a, np.ndarray)])
    for expected, actual in zip(*results, strict=True):
        size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not np.allclose(actual, expected, 0, tolerance * size):  # The assertion is slow.
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size)


def epilogue_cases(*shape):
    """Yield (output array, epilogue): none, a forward one, and a gated accumulation."""
    total, gate = random(*shape), random(*shape)
    yield nans(*shape), NO_EPILOGUE
    yield nans(*shape), Epilogue(random(shape[-1]), random(*shape), None, -1, 2, 0.25)
    yield total, Epilogue(None, total, gate, 0, 1)


def normal(*shape, positive=False):
    """Return floats that use every bit. Sums of positive ones do not cancel, so errors pile up."""
    values = rng.standard_normal(shape, np.float32)
    return np.abs(values) if positive else values


def mixed_scales(count):
    """Return scales from 1e-3 to 1e3, so that an error in a small element cannot hide."""
    return (10 ** rng.uniform(-3, 3, count)).astype(np.float32)


def run_on_copies(backend, kernel, arguments, dtype):
    """Run a kernel on copies in `dtype`, and return its arrays by argument position."""
    copies = map_float_arrays(lambda a: a.astype(dtype), arguments)
    getattr(backend, kernel)(*copies)
    return {position: a for position, a in enumerate(copies) if isinstance(a, np.ndarray)}


def compare_with_float64(kernel, arguments, bounds):
    """Compare a C kernel with NumPy in float64.

    `bounds` has each element's allowed error, by argument position. Other arrays must be exact.
    """
    actual = run_on_copies(native, kernel, arguments, np.float32)
    for position, expected in run_on_copies(NUMPY, kernel, arguments, np.float64).items():
        bound = bounds.get(position, 0)
        within = (expected - bound <= actual[position]) & (actual[position] <= expected + bound)
        assert within.all(), (
            f"{kernel}, argument {position} of shape {expected.shape}: {np.sum(~within)} elements "
            f"are too far off, such as {actual[position][~within][0]} for {expected[~within][0]}"
        )


def compare_sums(kernel, *arguments, outputs, selectors=(), limits=None):
    """Check the float32 precision of a kernel that sums into the arguments at `outputs`.

    Arrays in `selectors` only choose the terms. With `limits`, a clamp is checked too.

    Each of n additions rounds a partial sum, and those errors add like a random walk. Where terms
    cancel, that leaves about one rounding of the sum of absolute terms; where they do not, about
    sqrt(n) / 4 roundings of the result. The bound is eight times both. The worst case, n roundings,
    would let a long sum through in half precision.
    """

    def summed(change):
        changed = map_float_arrays(
            lambda a: a if any(a is s for s in selectors) else change(a), arguments
        )
        return run_on_copies(NUMPY, kernel, changed, np.float64)

    total, absolute, count = summed(np.asarray), summed(np.abs), summed(np.ones_like)
    bounds = {
        i: ROUNDING * (8 * absolute[i] + 2 * np.sqrt(count[i]) * np.abs(total[i])) for i in outputs
    }
    compare_with_float64(kernel, arguments, bounds)
    if limits:  # A clamp makes no error larger.
        low, high = limits
        clamped = [a._replace(low=low, high=high) if type(a) is Epilogue else a for a in arguments]
        compare_with_float64(kernel, clamped, bounds)


def test_every_kernel_has_a_c_version():
    assert all(
        getattr(native, kernel) is getattr(native.extension, kernel) for kernel in KERNEL_NAMES
    )


def test_matmul():
    sizes = [
        *itertools.product((1, 2, 5, 7, 8, 9, 17), (1, 9), EDGE_SIZES),
        (70, 459, 300),
        (1, 700, 37),
        (2, 530, 290),
        (300, 27, 33),
    ]
    for (m, k, n), (left, right) in itertools.product(sizes, ("CC", "CF", "FC")):
        a, b = np.asarray(random(m, k), order=left), np.asarray(random(k, n), order=right)
        for out, epilogue in epilogue_cases(m, n):
            compare("matmul", a, b, out, epilogue)


def test_batched_matmul_broadcasts():
    for batch, (m, k, n) in itertools.product((1, 2, 7), [(3, 5, 4), (40, 33, 70), (1, 20, 1)]):
        a, b = random(batch, 1, m, k), random(1, 2, n, k).swapaxes(2, 3)
        for out, epilogue in epilogue_cases(batch, 2, m, n):
            compare("matmul", a, b, out, epilogue)


def compare_gradients(kernel, x, w, dy, window):
    """Compare a convolution's gradients: only `dw`, only `dx`, and all with each epilogue."""
    dw, dbias = random(*w.shape), random(dy.shape[-1])
    compare(kernel, x, None, dy, None, dw, None, window, NO_EPILOGUE)
    compare(kernel, None, w, dy, nans(*x.shape), None, None, window, NO_EPILOGUE)
    for dx, epilogue in (
        *epilogue_cases(*x.shape),
        (nans(*x.shape), Epilogue(gate=x, low=0, high=1)),
    ):
        compare(kernel, x, w, dy, dx, dw, dbias, window, epilogue)


def pack_panels(filters):
    panels = nans(panel_elements(*filters.shape))
    native.pack_filters(filters, panels)
    return panels


LARGE_WINDOWS = [  # Large enough for several blocks, and for the by-rows gradient kernel.
    (Window(1, 1), (23, 21), (23, 21)),
    (Window(3, 3, 2, 2, top=1), (41, 30), (21, 14)),
]


def test_convolutions():
    channels = [(1, 5), (3, 16), (17, 9), (50, 64), (8, 100)]
    for (window, image, output), (c, o) in itertools.product(WINDOWS + LARGE_WINDOWS, channels):
        x, dy, w = random(2, *image, c), random(2, *output, o), random(o, *window[:2], c)
        for y, epilogue in epilogue_cases(*dy.shape):
            panels = pack_panels(w.reshape(o, -1)) if epilogue.step else None
            compare("convolve", x, w, y, window, epilogue, panels)
        compare_gradients("convolve_gradients", x, w, dy, window)


def mixed_precision_bound(a, b):
    """Return the error that rounding to int16 may cause in each element of `a @ b`.

    Each of the two factors has rounding errors of 0.3 steps on average, and a step is at most
    1/32,000 of its vector's length. The bound is six standard deviations.
    """
    lengths = np.outer(np.linalg.norm(a, axis=1), np.linalg.norm(b, axis=0))
    return 6 * 0.3 * np.sqrt(2) / 32000 * lengths


def test_mixed_precision_matmul_keeps_each_row_and_column_precise():
    sizes = [(32, 32, 48), (33, 101, 49), (70, 459, 300), (131, 800, 65), (40, 33, 2100)]
    for (m, k, n), (left, right) in itertools.product(sizes, ("CC", "CF", "FC", "FF")):
        a = np.asarray(normal(m, k) * mixed_scales(m)[:, None], order=left)
        b = np.asarray(normal(k, n) * mixed_scales(n), order=right)
        arguments = a, b, nans(m, n), NO_EPILOGUE
        compare_with_float64("matmul_mixed", arguments, {2: mixed_precision_bound(a, b)})
        outputs = (run_on_copies(native, name, arguments, np.float32)[2] for name in MATMULS)
        assert not np.array_equal(*outputs)


def test_mixed_precision_neither_overflows_nor_hides_nan():
    sizes = np.resize(np.float32([1e-12, 1, 1e15, 0, -3, np.nan]), (36, 1))
    y = nans(36, 48)
    native.matmul_mixed(sizes.repeat(768, 1), np.ones((768, 48), np.float32), y, NO_EPILOGUE)
    np.testing.assert_allclose(y, 768 * sizes.repeat(48, 1), rtol=1e-3)
    one_large = np.eye(48, dtype=np.float32)
    native.matmul_mixed(one_large[:36], -one_large, y, NO_EPILOGUE)
    np.testing.assert_allclose(y, -one_large[:36], rtol=1e-6)


def test_mixed_precision_does_not_depend_on_the_threads():
    a, b = normal(300, 400), normal(400, 200)
    for left, right in (a, b), (b.T, a.T):
        results = nans(2, len(left), right.shape[1])
        for threads, out in zip((1, 3), results, strict=True):
            native.set_num_threads(threads)
            native.matmul_mixed(left, right, out, NO_EPILOGUE)
        np.testing.assert_array_equal(*results)


def test_mixed_precision_convolutions():
    channels = [(50, 64), (8, 100), (200, 171)]
    for (window, image, output), (c, o) in itertools.product(WINDOWS[:3] + LARGE_WINDOWS, channels):
        x, dy, w = normal(2, *image, c), normal(2, *output, o), normal(o, *window[:2], c)
        y, dx = normal(*dy.shape), normal(*x.shape)
        for panels in None, pack_panels(w.reshape(o, -1)):
            epilogue = Epilogue(normal(o), y, None, 0)
            compare("convolve_mixed", x, w, y, window, epilogue, panels, tolerance=3e-4)
        arguments = x, w, dy, dx, normal(*w.shape), normal(o), window, Epilogue(None, dx, x, 0, 1)
        compare("convolve_gradients_mixed", *arguments, tolerance=3e-4)


def test_quantized_convolution_is_exact():
    for (window, image, output), (c, o) in itertools.product(WINDOWS[:3], [(3, 16), (150, 53)]):
        x, w = (rng.integers(-255, 256, s) for s in [(2, *image, c), (o, *window[:2], c)])
        x[0, :4], w[0] = 255, -255
        depth = w[0].size
        y = nans(2, *output, o)
        exact = np.zeros((2, *output, o))
        quantized = np.pad(w.reshape(o, -1), [(0, 0), (0, depth % 2)]).astype(np.int16)
        scales = mixed_scales(o)
        panels = pack_panels(quantized.view(np.float32))
        native.convolve_quantized(
            np.float32(x * 0.03), 0.03, None, scales, y, window, NO_EPILOGUE, panels
        )
        NUMPY.convolve(x * 1.0, w * 1.0, exact, window, NO_EPILOGUE)
        # Only the scaling rounds, and the sum of two blocks where a filter is longer than one.
        floor = 0 if depth <= 768 else np.abs(exact).max(axis=(0, 1, 2))
        assert (np.abs(y - exact * scales) <= 2 * ROUNDING * (np.abs(exact) + floor) * scales).all()


WINOGRAD_ERROR = 1e-5  # Relative to the largest output, as docs/performance.md states it.


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize(
    ("bits", "columns", "block"),
    [(8, 32, 32), (8, 800, 800), (8, 192, 64), (4, 832, 32), (4, 96, 96)],
)
def test_quantized_matmul(bits, columns, block, transpose):
    for m, rows in (1, 801), (3, 17), (9, 1), (13, 211), (259, 50):
        quantized = rng.integers(0, 256, (rows, columns * bits // 8), np.uint8)
        w = QuantizedMatrix(
            quantized, rng.uniform(0.1, 1, (rows, columns // block)).astype(np.float32), bits
        )
        k, n = (columns, rows) if transpose else (rows, columns)
        x, total = normal(m, k) * mixed_scales(m)[:, None], normal(m, n)
        sizes = w.scales.max(1) * 2 ** (bits - 1)
        # Rounding the weights costs half of one step in 2,048, and the rest at most as much.
        worst_case = (
            np.abs(x).sum(1, keepdims=True) * sizes if transpose else np.abs(x) @ sizes[:, None]
        )
        for y, epilogue in (
            (nans(m, n), NO_EPILOGUE),
            (total, Epilogue(normal(n), total, None, -50, 20)),
        ):
            arguments = x, w, y, transpose, epilogue
            compare_with_float64("quantized_matmul", arguments, {2: worst_case / 2**11 + 2**-20})


@pytest.mark.parametrize("transpose", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_quantized_matmul_neither_overflows_nor_loses_small_rows(bits, transpose):
    w = QuantizedMatrix(
        np.full((768, 96 * bits), 0x88 if bits == 4 else 0x80, np.uint8), nans(768, 1), bits
    )
    w.scales.fill(2.0 ** (1 - bits))
    sizes = np.array([1e-20, 1, 1e20, 0, -3, np.nan], np.float32)[:, None]
    y = nans(6, 768)
    native.quantized_matmul(sizes.repeat(768, 1), w, y, transpose, NO_EPILOGUE)
    np.testing.assert_allclose(y, -768 * sizes.repeat(768, 1), rtol=1e-3)


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (100, 100), (50, 130)])
def test_attention_under_a_causal_mask(queries, keys):
    q, dy, (k, v) = random(3, queries, 20), random(3, queries, 20), random(2, 3, keys, 20)
    mask = np.triu(np.full((1, queries, keys), -np.inf, np.float32), keys - queries + 1)
    compare("attend", q, k, v, mask, nans(*q.shape), 0.3)
    gradients = (nans(*x.shape) for x in (q, k, v))
    compare("attend_gradients", q, k, v, mask, dy, *gradients, 0.3)


def test_winograd():
    cases = [
        (1, (3, 3), 0, 1, 1),
        (2, (9, 6), 1, 19, 35),
        (1, (7, 7), 1, 150, 100),
        (3, (30, 37), 0, 16, 64),
        (1, (5, 18), 2, 48, 17),
        (1, (38, 38), 1, 130, 150),
    ]
    for n, (h, w), padding, c, o in cases:
        window = Window(3, 3, top=padding, left=padding)
        output = (h + 2 * padding - 2, w - 1)
        x, dy, filters = normal(n, h, w, c), normal(n, *output, o), normal(o, 3, 3, c)
        for y, epilogue in epilogue_cases(*dy.shape):
            epilogue = epilogue._replace(step=0)
            if epilogue.gate is None:
                epilogue = epilogue._replace(high=np.inf)
            compare("winograd", x, filters, y, window, epilogue, tolerance=WINOGRAD_ERROR)
        dw, dbias = nans(*filters.shape), random(o)
        dw[...] = 1
        for dx, epilogue in list(epilogue_cases(*x.shape))[::2]:
            arguments = x, filters, dy, dx, dw, dbias, window, epilogue
            compare("winograd_gradients", *arguments, tolerance=WINOGRAD_ERROR)


def test_winograd_with_relu_gives_exact_zeros_for_zero_input():
    x, y = np.zeros((1, 14, 14, 32), np.float32), nans(1, 12, 12, 32)
    x[:, :, :5] = normal(1, 14, 5, 32)
    native.winograd(x, normal(32, 3, 3, 32), y, Window(3, 3), Epilogue(low=0))
    assert y[:, :, :5].any()
    assert not y[:, :, 5:].any()


def test_augment_image():
    windows = [(0, 0, 1, 1), (0.1, 0.9, 0.7, 0.2), (-0.3, -0.2, 1.4, 0.8), (2, 2, 3, 3)]
    sizes = [((1, 1), (5, 3)), ((20, 33), (20, 33)), ((130, 70), (97, 101))]
    for window, (size, out_size), channels in itertools.product(windows, sizes, (1, 3, 4)):
        image = rng.integers(256, size=(*size, channels), dtype=np.uint8)
        colour = normal(channels + 1, channels)
        compare("augment_image", image, window, colour, 114, nans(*out_size, channels))


def test_attention():
    sizes = [(1, 1, 1, 1), (5, 7, 3, 9), (49, 100, 32, 16), (97, 33, 50, 64)]
    for (s, t, d, width), heads in itertools.product(sizes, (1, 4)):
        q, k = random(2, s, heads, d).swapaxes(1, 2), random(1, heads, d, t).swapaxes(2, 3)
        v, dy = random(2, heads, t, width), random(2, s, heads, width).swapaxes(1, 2)
        causal = np.float32(np.where(np.tri(s, t), 0, -np.inf))[None, None]
        padding = np.float32(-3e38) * (random(2, 1, 1, t) > 0)
        for mask in None, causal, padding, random(2, heads, s, 1):
            compare("attend", q, k, v, mask, nans(*dy.shape), 0.3)
            dq, dk = nans(2, heads, s, d), nans(2, heads, d, t).swapaxes(2, 3)
            compare("attend_gradients", q, k, v, mask, dy, dq, dk, nans(*v.shape), 0.3)
        compare("attend_gradients", q, k, v, None, dy, None, None, nans(*v.shape), 0.3)


def test_row_wise_kernels():
    for rows, columns in itertools.product((1, 5, 700), EDGE_SIZES):
        x, dy, out = random(rows, columns), random(rows, columns), nans(rows, columns)
        scale, offset = random(columns), random(columns)
        for y, epilogue in epilogue_cases(rows, columns):
            compare("apply_epilogue", x, y, epilogue)
        compare("bias_gradient", dy, random(columns))
        for gradient in None, dy:
            compare("gelu", 5 * x, gradient, out)
            compare("swish", 30 * x, gradient, out, 1, 0)
            compare("swish", 5 * x, gradient, out, 1.6, 0.07)
        compare("softmax", 20 * x, out, 0.7)
        compare("softmax_gradient", np.abs(x), dy, out, 0.7)
        for kind in (0.1, True), (0.1, False), (None, False):
            compare("normalize", x + 3, scale, offset, out, *kind)
            compare("normalize_gradients", x + 3, scale, dy, out, random(columns), offset, *kind)
        compare("normalize", x, None, None, out, 0.1, True)
        compare("normalize_gradients", x, None, dy, out, None, None, 0.1, True)
        compare("scatter_add_rows", x, rng.integers(9, size=rows), random(9, columns))
        z, labels = np.rint(random(rows, 2, columns)), rng.integers(columns, size=(rows, 2))
        for ignored in None, 0:
            outputs = nans(*z.shape), nans(rows, 4)
            compare("cross_entropy", z, labels, None, random(rows), *outputs, ignored)
        compare("cross_entropy", z, None, np.abs(random(*z.shape)), random(rows), *outputs, None)


def test_arithmetic_broadcasts_with_any_strides():
    views = [
        lambda *shape: random(*shape),
        lambda *shape: random(*shape[::-1]).T,
        lambda *shape: random(*shape[:-1], 2 * shape[-1])[..., ::-2],
        lambda *shape: random(*shape[:-1], 1),
        lambda *shape: random(*[1] * (len(shape) - 1), shape[-1]),
        lambda *shape: random(shape[0], *shape[:0:-1]).transpose(0, *range(len(shape) - 1, 0, -1)),
    ]
    for shape in (1,), (37,), (3, 1, 5), (2, 21, 35), (3, 70, 9, 33):
        for left, right in zip(views, views[3:] + views[:3], strict=True):
            a, b = left(*shape), right(*shape)
            for kernel in "add", "subtract", "multiply":
                compare(kernel, a, b, nans(*shape))
            compare("copy", a, nans(*shape))
            compare("copy", a, nans(*shape[::-1]).T)


def test_fake_quantization_is_bit_exact():
    for shape in (1, 1, 1), (40, 1, 999), (1, 37, 21), (9, 37, 1):
        step = mixed_scales(shape[1])
        limits = (
            np.float32(rng.integers(-128, 0, shape[1])),
            np.float32(rng.integers(128, size=shape[1])),
        )
        x = 100 * normal(*shape) * step[:, None]
        compare("fake_quantize", x, nans(*shape), step, *limits, tolerance=0)


def test_depthwise_and_pooling():
    for (window, image, output), c, n in itertools.product(WINDOWS, EDGE_SIZES[::2], (1, 3)):
        x, dy, w = random(n, *image, c), random(n, *output, c), random(*window[:2], c)
        for y, epilogue in epilogue_cases(*dy.shape):
            compare(
                "depthwise", x, w, y, window, epilogue if n > 1 else epilogue._replace(addend=None)
            )
        compare_gradients("depthwise_gradients", x, w, dy, window)
        x, y = np.rint(x), nans(*dy.shape)  # Whole numbers, so that there are ties.
        compare("max_pool", x, y, window)
        NUMPY.max_pool(x, y, window)
        for epilogue in NO_EPILOGUE, Epilogue(gate=x, low=0, high=2):
            compare("max_pool_gradient", x, y, dy, nans(*x.shape), window, epilogue)


def test_optimizer_steps():
    for count, has_optional_arrays in itertools.product((*EDGE_SIZES, 70001), (False, True)):
        active = np.uint8(rng.random(-(-count // 64)) < 0.7) if has_optional_arrays else None
        is_active = active.repeat(64)[:count] if has_optional_arrays else 1
        g, m, v = (part * is_active for part in (random(count), random(count), random(count) ** 2))
        w = random(count)
        scale = random(count) if has_optional_arrays else None
        decay_factor = 1 if has_optional_arrays else 0.99
        compare("accumulate_and_clear", w, g, active)
        compare("sum_squares", g, active, random(1))
        compare(
            "sgd",
            w,
            g,
            m if has_optional_arrays else None,
            scale,
            active,
            0.1,
            0.7,
            decay_factor,
            0.9,
        )
        v = v + 0.1 * np.float32(is_active)
        compare("adam", w, g, m, v, scale, active, 0.1, 0.7, decay_factor, 0.9, 0.999, 1e-7)


both_signs = pytest.mark.parametrize("positive", [False, True], ids=["cancelling", "positive"])


@both_signs
def test_matmul_keeps_float32_precision(positive):
    sizes = [*itertools.product((1, 7, 13), (1, 9), (3, 17, 65)), (70, 259, 90)]
    sizes += [(1, 8000, 19), (9, 8000, 19)]
    for (m, k, n), (left, right) in itertools.product(sizes, ("CC", "CF", "FC")):
        scales = mixed_scales(n)
        a = np.asarray(normal(m, k, positive=positive), order=left)
        b = np.asarray(normal(k, n, positive=positive) * scales, order=right)
        biased, total = Epilogue(normal(n) * scales), normal(m, n) * scales
        compare_sums("matmul", a, b, nans(m, n), biased, outputs=[2], limits=(-1, 2))
        compare_sums("matmul", a, b, total, Epilogue(addend=total), outputs=[2])


@both_signs
def test_bias_gradients_keep_float32_precision(positive):
    for rows, columns in itertools.product((1, 5, 8001), (3, 16, 37)):
        scales = mixed_scales(columns)
        dy, dbias = normal(rows, columns, positive=positive) * scales, normal(columns) * scales
        compare_sums("bias_gradient", dy, dbias, outputs=[1])


@both_signs
def test_convolution_and_pooling_keep_float32_precision(positive):
    long_sums = (Window(3, 3, top=1, left=1), (48, 48), (48, 48)), 19
    for (window, image, output), c in [*itertools.product(WINDOWS, (3, 37)), long_sums]:
        scales = mixed_scales(c)
        x, dy, w, filters = (
            normal(*shape, c, positive=positive) * scales
            for shape in [(2, *image), (2, *output), window[:2], (c, *window[:2])]
        )
        y, dx, bias = nans(*dy.shape), nans(*x.shape), normal(c) * scales**2
        compare_sums("depthwise", x, w, y, window, Epilogue(bias), outputs=[2], limits=(-1, 2))
        compare_sums("convolve", x, filters, y, window, Epilogue(bias), None, outputs=[2])
        for kernel, weights in ("depthwise_gradients", w), ("convolve_gradients", filters):
            totals = weights * scales, bias.copy()
            compare_sums(
                kernel, x, weights, dy, dx, *totals, window, NO_EPILOGUE, outputs=[3, 4, 5]
            )
        compare_with_float64("max_pool", (x, y, window), {})
        NUMPY.max_pool(x, y, window)
        arguments = x, y, dy, dx, window, NO_EPILOGUE
        compare_sums("max_pool_gradient", *arguments, outputs=[3], selectors=[x, y])


@pytest.mark.parametrize("count", [7, 40003])
def test_activations_keep_float32_precision(count):
    x, dy, out = (
        normal(count) * mixed_scales(count),
        normal(count) * mixed_scales(count),
        nans(count),
    )
    compare_with_float64("apply_epilogue", (x, out, Epilogue(low=-0.5, high=6)), {})

    step = 6 / 255
    steps = np.abs(x.astype(np.float64).clip(-7, 7)) / step
    may_round_either_way = np.abs(steps % 1 - 0.5) <= 3 * ROUNDING * steps
    bound = step * (2 * ROUNDING * np.rint(steps) + may_round_either_way)
    compare_with_float64(
        "apply_epilogue", (x, out, Epilogue(low=-0.5, high=6, step=step)), {1: bound}
    )

    # The formula for the normal distribution is itself off by up to 7.5e-8.
    cdf_error = 7.5e-8 + 8 * ROUNDING
    compare_with_float64("gelu", (x, None, out), {2: cdf_error * np.abs(x)})
    bound = (cdf_error + 4 * ROUNDING) * np.abs(dy)
    compare_with_float64("gelu", (x, dy, out), {2: bound})


@pytest.mark.parametrize("count", [7, 40003])
@pytest.mark.parametrize("has_optional_arrays", [False, True])
def test_optimizer_steps_keep_float32_precision(count, has_optional_arrays):
    """Each bound counts the roundings on the way to a result, those of the settings included."""
    w, g, m, root = (normal(count) * mixed_scales(count) for _ in range(4))
    v, scale = root**2, mixed_scales(count) if has_optional_arrays else None
    learning_rate = 0.1
    grad_scale = 0.7
    decay_factor = 0.99
    beta1, beta2 = 0.9, 0.999
    epsilon = 1e-7
    compare_with_float64(
        "accumulate_and_clear", (w, g, None), {0: ROUNDING * (np.abs(w) + np.abs(g))}
    )

    def weight_bound(step, roundings):
        return ROUNDING * (3 * np.abs(w) + roundings * step * (scale if has_optional_arrays else 1))

    velocity = learning_rate * grad_scale * np.abs(g)
    if has_optional_arrays:
        velocity += beta1 * np.abs(m)
    compare_with_float64(
        "sgd",
        (
            w,
            g,
            m if has_optional_arrays else None,
            scale,
            None,
            learning_rate,
            grad_scale,
            decay_factor,
            beta1,
        ),
        {0: weight_bound(velocity, 5), 2: 3 * ROUNDING * velocity},
    )
    mean = np.abs(m) + (1 - beta1) * grad_scale * np.abs(g)
    square = beta2 * v + (1 - beta2) * (grad_scale * g) ** 2
    compare_with_float64(
        "adam",
        (w, g, m, v, scale, None, learning_rate, grad_scale, decay_factor, beta1, beta2, epsilon),
        {
            0: weight_bound(learning_rate * mean / (np.sqrt(square) + epsilon), 18),
            2: 6 * ROUNDING * mean,
            3: 9 * ROUNDING * square,
        },
    )


def test_nan_is_not_clamped_away():
    x = random(1, 4, 6, 19)
    x[0, 1, 2] = np.nan
    relu6 = Epilogue(low=0, high=6, step=0.25)
    out = nans(*x.shape)
    compare("apply_epilogue", x, out, relu6)
    compare("gelu", x, None, out)
    compare("swish", x, None, out, 1, 0)
    compare("softmax", x, out, 1)
    compare("normalize", x, None, None, out, 0.1, True)
    compare("matmul", x.reshape(24, 19), random(19, 21), nans(24, 21), relu6)
    compare("depthwise", x, random(1, 1, 19), out, Window(1, 1), relu6)
    compare("max_pool", x, nans(1, 2, 3, 19), Window(2, 2, 2, 2))
    native.winograd(x, random(19, 3, 3, 19), out, Window(3, 3, top=1, left=1), relu6)
    assert np.isnan(out[0, 1, 2]).all()


def test_invalid_arrays_are_rejected():
    a, image, read_only = random(4, 4), random(1, 4, 4, 2), random(4, 4)
    read_only.flags.writeable = False
    calls = [
        ("matmul", a, random(5, 4), a, NO_EPILOGUE),
        ("matmul", a, a, a.T, NO_EPILOGUE),
        ("matmul", a, a, a.copy(), Epilogue(random(3))),
        ("matmul", a, a, a.copy(), Epilogue(gate=random(3, 4))),
        ("matmul", a, a.astype(np.float64), a, NO_EPILOGUE),
        ("matmul", a, a, read_only, NO_EPILOGUE),
        ("matmul", a[0], a, a.copy(), NO_EPILOGUE),
        ("apply_epilogue", a, random(15), NO_EPILOGUE),
        ("add", a, random(4, 3), a),
        ("copy", a, a[0]),
        ("bias_gradient", a[:, :2], random(2)),
        ("scatter_add_rows", a, np.zeros(4, np.int32), a),
        ("depthwise", image, random(3, 3, 3), image, Window(3, 3), NO_EPILOGUE),
        ("convolve", image, random(2, 1, 1, 2), image, Window(1, 1), NO_EPILOGUE, random(5)),
        ("convolve_gradients", None, None, image, image, None, None, Window(1, 1), NO_EPILOGUE),
        ("winograd", image, random(2, 3, 3, 2), image, Window(3, 3, 2), NO_EPILOGUE),
        ("attend", a, a, a, random(3, 4), a, 1),
        ("max_pool", image, random(2, 4, 4, 2), Window(1, 1)),
        ("max_pool", image, image, Window(1, 1, 0, 1)),
        ("accumulate_and_clear", random(4), random(5), None),
        ("accumulate_and_clear", random(65), random(65), np.ones(1, np.uint8)),
    ]
    for kernel, *arguments in calls:
        with pytest.raises((ValueError, BufferError, TypeError)):
            getattr(native, kernel)(*arguments)


def test_recorded_calls_read_their_arrays_at_replay():
    x, y = random(3, 5), nans(3, 5)
    recorder = RecordingBackend(native)
    recorder.add(x, np.ones((1, 1), np.float32), y)  # Only the binding keeps the ones alive.
    recorder.multiply(y, y, y)
    (replay,) = recorder.take()
    assert np.isnan(y).all()
    x[...] = 2
    replay()
    assert (y == 9).all()


def test_borrowed_threads_do_not_change_results():
    x, w, dy = normal(2, 30, 30, 112), normal(40, 3, 3, 112), normal(2, 28, 28, 40)

    def results():
        y = nans(*dy.shape)
        native.winograd(x, w, y, Window(3, 3), NO_EPILOGUE)
        yield y.tobytes()
        for kernel in native.convolve_gradients, native.winograd_gradients:
            gradients = np.zeros_like(x), np.zeros_like(w), np.zeros(40, np.float32)
            kernel(x, w, dy, *gradients, Window(3, 3), NO_EPILOGUE)
            yield b"".join(array.tobytes() for array in gradients)

    alone = list(results())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (native.set_num_threads(2), native.lend_threads())).result()
    assert list(results()) == alone


def test_threads_that_end_and_forked_children_do_not_hang():
    def product():
        native.set_num_threads(2)
        compare("matmul", random(200, 200), random(200, 200), nans(200, 200), NO_EPILOGUE)

    for _ in range(5):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(product).result()
    product()
    if "fork" not in multiprocessing.get_all_start_methods():
        return
    child = multiprocessing.get_context("fork").Process(target=product)
    child.start()
    child.join(60)
    assert child.exitcode == 0
