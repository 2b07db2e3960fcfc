"""Each C loop against its NumPy twin, for every instruction set, at the edges of the vectors."""

import itertools
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onert_train.kernels.backend import LOOPS, NUMPY, Recorder, load_backend
from onert_train.kernels.convolution import panel_elements
from onert_train.kernels.finish import PLAIN, Finish
from onert_train.kernels.packed import Packed
from onert_train.kernels.window import Window

native = load_backend("native" if os.environ.get("CI") else "auto")
pytestmark = pytest.mark.skipif(native is NUMPY, reason="the C extension was not built")
SETS = [] if native is NUMPY else native.extension.instruction_sets()
EDGES = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 65, 80)
WINDOWS = [  # With the image's and the output's size.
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
ROUNDING = 2.0**-24  # The largest relative error of one float32 operation.
rng = np.random.default_rng(0)


@pytest.fixture(autouse=True, params=list(itertools.product(SETS, (1, 3))), ids=str)
def variant(request):
    name, threads = request.param
    native.extension.instruction_sets(SETS.index(name))
    native.set_team(threads)
    rng.bit_generator.state = np.random.default_rng(0).bit_generator.state
    yield
    native.extension.instruction_sets(0)
    native.set_team(1)


def random(*shape):
    """Multiples of 1/16, whose sums and products are exact in any order."""
    return np.rint(16 * rng.standard_normal(shape, np.float32)) / np.float32(16)


def unset(*shape):
    return np.full(shape, np.nan, np.float32)


def mapped(change, arguments):
    """Changes each array, also in a Finish. One array in two places stays one."""
    changed = {}

    def visit(a):
        if isinstance(a, Finish):
            return Finish(*map(visit, a))
        is_float = isinstance(a, np.ndarray) and a.dtype.kind == "f"
        return changed.setdefault(id(a), change(a)) if is_float else a

    return [visit(a) for a in arguments]


def compare(loop, *arguments, tolerance=1e-5):
    """Every array is compared afterwards, so a stray write shows too."""
    results = []
    for backend in NUMPY, native:
        copies = mapped(lambda a: a.copy(order="K"), arguments)
        with np.errstate(all="ignore"):
            getattr(backend, loop)(*copies)
        results.append([a for a in copies if isinstance(a, np.ndarray)])
    for expected, actual in zip(*results, strict=True):
        size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        if not np.allclose(actual, expected, 0, tolerance * size):  # Faster than the next.
            np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * size)


def finishes(*shape):
    """Each kind, with the array for the results."""
    total, gate = random(*shape), random(*shape)
    yield unset(*shape), PLAIN
    yield unset(*shape), Finish(random(shape[-1]), random(*shape), None, -1, 2, 0.25)
    yield total, Finish(None, total, gate, 0, 1)


def real(*shape, positive=False):
    """Floats that use every bit. Sums of positive ones do not cancel, so their errors pile up."""
    values = rng.standard_normal(shape, np.float32)
    return np.abs(values) if positive else values


def decades(count):
    """Scales from 1e-3 to 1e3, so that only a bound per element judges the small ones."""
    return (10 ** rng.uniform(-3, 3, count)).astype(np.float32)


def arrays_after(backend, loop, arguments, dtype):
    copies = mapped(lambda a: a.astype(dtype), arguments)
    getattr(backend, loop)(*copies)
    return {place: a for place, a in enumerate(copies) if isinstance(a, np.ndarray)}


def compare_with_float64(loop, arguments, bounds):
    """`bounds` has each element's allowed error by argument position. Other arrays are exact."""
    actual = arrays_after(native, loop, arguments, np.float32)
    for place, expected in arrays_after(NUMPY, loop, arguments, np.float64).items():
        bound = bounds.get(place, 0)
        within = (expected - bound <= actual[place]) & (actual[place] <= expected + bound)
        assert within.all(), (
            f"{loop}, argument {place} of shape {expected.shape}: {np.sum(~within)} elements are "
            f"beyond rounding, such as {actual[place][~within][0]} for {expected[~within][0]}"
        )


def compare_sums(loop, *arguments, outputs, selectors=(), limits=None):
    """For a loop that adds up terms in `outputs`. The arrays in `selectors` only choose the terms.

    Each of n additions rounds a partial sum, and those errors add like a random walk. Where terms
    cancel, that leaves about one rounding of the sum of absolute terms; where they do not, about
    sqrt(n) / 4 roundings of the result. The bound is eight times both. The worst case, n roundings,
    would let a long sum through in half precision.
    """

    def summed(change):
        changed = mapped(lambda a: a if any(a is s for s in selectors) else change(a), arguments)
        return arrays_after(NUMPY, loop, changed, np.float64)

    total, absolute, count = summed(np.asarray), summed(np.abs), summed(np.ones_like)
    bounds = {
        i: ROUNDING * (8 * absolute[i] + 2 * np.sqrt(count[i]) * np.abs(total[i])) for i in outputs
    }
    compare_with_float64(loop, arguments, bounds)
    if limits:  # A clamp makes no error larger.
        low, high = limits
        clamped = [a._replace(low=low, high=high) if type(a) is Finish else a for a in arguments]
        compare_with_float64(loop, clamped, bounds)


def test_every_loop_is_native():
    assert all(getattr(native, loop) is getattr(native.extension, loop) for loop in LOOPS)


def test_products():
    sizes = [
        *itertools.product((1, 2, 5, 7, 8, 9, 17), (1, 9), EDGES),
        (70, 459, 300),
        (1, 700, 37),
        (2, 530, 290),
        (300, 27, 33),
    ]
    for (m, k, n), (left, right) in itertools.product(sizes, ("CC", "CF", "FC")):
        a, b = np.asarray(random(m, k), order=left), np.asarray(random(k, n), order=right)
        for out, how in finishes(m, n):
            compare("matmul", a, b, out, how)


def test_batches_of_products_broadcast():
    for batch, (m, k, n) in itertools.product((1, 2, 7), [(3, 5, 4), (40, 33, 70), (1, 20, 1)]):
        a, b = random(batch, 1, m, k), random(1, 2, n, k).swapaxes(2, 3)
        for out, how in finishes(batch, 2, m, n):
            compare("matmul", a, b, out, how)


def compare_gradients(loop, x, w, dy, window):
    dw, dbias = random(*w.shape), random(dy.shape[-1])
    compare(loop, x, None, dy, None, dw, None, window, PLAIN)
    compare(loop, None, w, dy, unset(*x.shape), None, None, window, PLAIN)
    for dx, how in *finishes(*x.shape), (unset(*x.shape), Finish(gate=x, low=0, high=1)):
        compare(loop, x, w, dy, dx, dw, dbias, window, how)


def packed(filters):
    panels = unset(panel_elements(*filters.shape))
    native.pack_filters(filters, panels)
    return panels


LARGE_WINDOWS = [  # They go block by block, and by rows of pixels.
    (Window(1, 1), (23, 21), (23, 21)),
    (Window(3, 3, 2, 2, top=1), (41, 30), (21, 14)),
]


def test_convolutions():
    channels = [(1, 5), (3, 16), (17, 9), (50, 64), (8, 100)]
    for (window, image, output), (c, o) in itertools.product(WINDOWS + LARGE_WINDOWS, channels):
        x, dy, w = random(2, *image, c), random(2, *output, o), random(o, *window[:2], c)
        for y, how in finishes(*dy.shape):
            panels = packed(w.reshape(o, -1)) if how.step else None
            compare("convolve", x, w, y, window, how, panels)
        compare_gradients("convolve_gradients", x, w, dy, window)


def test_products_of_codes_are_exact():
    for (window, image, output), (c, o) in itertools.product(WINDOWS[:3], [(3, 16), (150, 53)]):
        x, w = (rng.integers(-255, 256, s) for s in [(2, *image, c), (o, *window[:2], c)])
        x[0, :4], w[0] = 255, -255
        depth, y, exact = w[0].size, unset(2, *output, o), np.zeros((2, *output, o))
        codes = np.pad(w.reshape(o, -1), [(0, 0), (0, depth % 2)]).astype(np.int16)
        scales, panels = decades(o), packed(codes.view(np.float32))
        native.convolve_codes(np.float32(x * 0.03), 0.03, None, scales, y, window, PLAIN, panels)
        NUMPY.convolve(x * 1.0, w * 1.0, exact, window, PLAIN)
        # Only the scaling rounds, and the sum of two blocks where a filter is longer than one.
        floor = 0 if depth <= 768 else np.abs(exact).max(axis=(0, 1, 2))
        assert (np.abs(y - exact * scales) <= 2 * ROUNDING * (np.abs(exact) + floor) * scales).all()


WINOGRAD_ERROR = 1e-5  # Of the largest result, as docs/performance.md states it.


@pytest.mark.parametrize("transposes", [True, False])
@pytest.mark.parametrize(
    ("bits", "columns", "block"),
    [(8, 32, 32), (8, 800, 800), (8, 192, 64), (4, 832, 32), (4, 96, 96)],
)
def test_packed_weights(bits, columns, block, transposes):
    for m, rows in (1, 801), (3, 17), (9, 1), (13, 211), (259, 50):
        codes = rng.integers(0, 256, (rows, columns * bits // 8), np.uint8)
        w = Packed(codes, rng.uniform(0.1, 1, (rows, columns // block)).astype(np.float32), bits)
        k, n = (columns, rows) if transposes else (rows, columns)
        x, total = real(m, k) * decades(m)[:, None], real(m, n)
        sizes = w.scales.max(1) * 2 ** (bits - 1)
        # A weight is within half of one of 2,048 steps, and so is the rest of the arithmetic.
        reach = (
            np.abs(x).sum(1, keepdims=True) * sizes if transposes else np.abs(x) @ sizes[:, None]
        )
        for y, how in (unset(m, n), PLAIN), (total, Finish(real(n), total, None, -50, 20)):
            arguments = x, w, y, transposes, how
            compare_with_float64("multiply_packed", arguments, {2: reach / 2**11 + 2**-20})


@pytest.mark.parametrize("transposes", [True, False])
@pytest.mark.parametrize("bits", [4, 8])
def test_packed_products_neither_overflow_nor_lose_small_rows(bits, transposes):
    w = Packed(
        np.full((768, 96 * bits), 0x88 if bits == 4 else 0x80, np.uint8), unset(768, 1), bits
    )
    w.scales.fill(2.0 ** (1 - bits))
    sizes = np.array([1e-20, 1, 1e20, 0, -3, np.nan], np.float32)[:, None]
    native.multiply_packed(sizes.repeat(768, 1), w, y := unset(6, 768), transposes, PLAIN)
    np.testing.assert_allclose(y, -768 * sizes.repeat(768, 1), rtol=1e-3)


@pytest.mark.parametrize(("queries", "keys"), [(5, 5), (100, 100), (50, 130)])
def test_attention_under_a_causal_mask(queries, keys):
    q, dy, (k, v) = random(3, queries, 20), random(3, queries, 20), random(2, 3, keys, 20)
    mask = np.triu(np.full((1, queries, keys), -np.inf, np.float32), keys - queries + 1)
    compare("attend", q, k, v, mask, unset(*q.shape), 0.3)
    gradients = (unset(*x.shape) for x in (q, k, v))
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
        window, output = Window(3, 3, top=padding, left=padding), (h + 2 * padding - 2, w - 1)
        x, dy, filters = real(n, h, w, c), real(n, *output, o), real(o, 3, 3, c)
        for y, how in finishes(*dy.shape):
            how = how._replace(step=0, **{} if how.gate is not None else {"high": np.inf})
            compare("winograd", x, filters, y, window, how, tolerance=WINOGRAD_ERROR)
        dw, dbias = unset(*filters.shape), random(o)
        dw[...] = 1
        for dx, how in list(finishes(*x.shape))[::2]:
            arguments = x, filters, dy, dx, dw, dbias, window, how
            compare("winograd_gradients", *arguments, tolerance=WINOGRAD_ERROR)


def test_winograd_keeps_a_relu_shut_where_it_sees_only_zeros():
    x, y = np.zeros((1, 14, 14, 32), np.float32), unset(1, 12, 12, 32)
    x[:, :, :5] = real(1, 14, 5, 32)
    native.winograd(x, real(32, 3, 3, 32), y, Window(3, 3), Finish(low=0))
    assert y[:, :, :5].any()
    assert not y[:, :, 5:].any()


def test_attention():
    sizes = [(1, 1, 1, 1), (5, 7, 3, 9), (49, 100, 32, 16), (97, 33, 50, 64)]
    for (s, t, d, width), heads in itertools.product(sizes, (1, 4)):
        q, k = random(2, s, heads, d).swapaxes(1, 2), random(1, heads, d, t).swapaxes(2, 3)
        v, dy = random(2, heads, t, width), random(2, s, heads, width).swapaxes(1, 2)
        causal = np.float32(np.where(np.tri(s, t), 0, -np.inf))[None, None]
        padding = np.float32(-3e38) * (random(2, 1, 1, t) > 0)
        for mask in None, causal, padding, random(2, heads, s, 1):
            compare("attend", q, k, v, mask, unset(*dy.shape), 0.3)
            dq, dk = unset(2, heads, s, d), unset(2, heads, d, t).swapaxes(2, 3)
            compare("attend_gradients", q, k, v, mask, dy, dq, dk, unset(*v.shape), 0.3)
        compare("attend_gradients", q, k, v, None, dy, None, None, unset(*v.shape), 0.3)


def test_rows():
    for rows, columns in itertools.product((1, 5, 700), EDGES):
        x, dy, out = random(rows, columns), random(rows, columns), unset(rows, columns)
        scale, offset = random(columns), random(columns)
        for y, how in finishes(rows, columns):
            compare("finish", x, y, how)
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
        compare("add_rows", x, rng.integers(9, size=rows), random(9, columns))
        z, labels = np.rint(random(rows, 2, columns)), rng.integers(columns, size=(rows, 2))
        for ignored in None, 0:
            outputs = unset(*z.shape), unset(rows, 4)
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
            for loop in "add", "subtract", "multiply":
                compare(loop, a, b, unset(*shape))
            compare("copy", a, unset(*shape))
            compare("copy", a, unset(*shape[::-1]).T)


def test_weights_round_to_the_same_bits():
    for shape in (1, 1, 1), (40, 1, 999), (1, 37, 21), (9, 37, 1):
        step = decades(shape[1])
        limits = (
            np.float32(rng.integers(-128, 0, shape[1])),
            np.float32(rng.integers(128, size=shape[1])),
        )
        x = 100 * real(*shape) * step[:, None]
        compare("round_channels", x, unset(*shape), step, *limits, tolerance=0)


def test_windows():
    for (window, image, output), c, n in itertools.product(WINDOWS, EDGES[::2], (1, 3)):
        x, dy, w = random(n, *image, c), random(n, *output, c), random(*window[:2], c)
        for y, how in finishes(*dy.shape):
            compare("depthwise", x, w, y, window, how if n > 1 else how._replace(addend=None))
        compare_gradients("depthwise_gradients", x, w, dy, window)
        x, y = np.rint(x), unset(*dy.shape)  # Whole numbers, so that there are ties.
        compare("max_pool", x, y, window)
        NUMPY.max_pool(x, y, window)
        for how in PLAIN, Finish(gate=x, low=0, high=2):
            compare("max_pool_gradient", x, y, dy, unset(*x.shape), window, how)


def test_updates():
    for count, has_extras in itertools.product((*EDGES, 70001), (False, True)):
        marks = np.uint8(rng.random(-(-count // 64)) < 0.7) if has_extras else None
        is_marked = marks.repeat(64)[:count] if has_extras else 1
        g, m, v = (part * is_marked for part in (random(count), random(count), random(count) ** 2))
        w, scale, keep = (
            random(count),
            random(count) if has_extras else None,
            1 if has_extras else 0.99,
        )
        compare("drain", w, g, marks)
        compare("sum_squares", g, marks, random(1))
        compare("sgd", w, g, m if has_extras else None, scale, marks, 0.1, 0.7, keep, 0.9)
        compare(
            "adam",
            w,
            g,
            m,
            v + 0.1 * np.float32(is_marked),
            scale,
            marks,
            0.1,
            0.7,
            keep,
            0.9,
            0.999,
            1e-7,
        )


both_signs = pytest.mark.parametrize("positive", [False, True], ids=["cancelling", "positive"])


@both_signs
def test_products_keep_float32_precision(positive):
    sizes = [*itertools.product((1, 7, 13), (1, 9), (3, 17, 65)), (70, 259, 90)]
    sizes += [(1, 8000, 19), (9, 8000, 19)]
    for (m, k, n), (left, right) in itertools.product(sizes, ("CC", "CF", "FC")):
        scales = decades(n)
        a = np.asarray(real(m, k, positive=positive), order=left)
        b = np.asarray(real(k, n, positive=positive) * scales, order=right)
        biased, total = Finish(real(n) * scales), real(m, n) * scales
        compare_sums("matmul", a, b, unset(m, n), biased, outputs=[2], limits=(-1, 2))
        compare_sums("matmul", a, b, total, Finish(addend=total), outputs=[2])


@both_signs
def test_bias_gradients_keep_float32_precision(positive):
    for rows, columns in itertools.product((1, 5, 8001), (3, 16, 37)):
        scales = decades(columns)
        dy, dbias = real(rows, columns, positive=positive) * scales, real(columns) * scales
        compare_sums("bias_gradient", dy, dbias, outputs=[1])


@both_signs
def test_windows_keep_float32_precision(positive):
    long_sums = (Window(3, 3, top=1, left=1), (48, 48), (48, 48)), 19
    for (window, image, output), c in [*itertools.product(WINDOWS, (3, 37)), long_sums]:
        scales = decades(c)
        x, dy, w, filters = (
            real(*shape, c, positive=positive) * scales
            for shape in [(2, *image), (2, *output), window[:2], (c, *window[:2])]
        )
        y, dx, bias = unset(*dy.shape), unset(*x.shape), real(c) * scales**2
        compare_sums("depthwise", x, w, y, window, Finish(bias), outputs=[2], limits=(-1, 2))
        compare_sums("convolve", x, filters, y, window, Finish(bias), None, outputs=[2])
        for loop, weights in ("depthwise_gradients", w), ("convolve_gradients", filters):
            totals = weights * scales, bias.copy()
            compare_sums(loop, x, weights, dy, dx, *totals, window, PLAIN, outputs=[3, 4, 5])
        compare_with_float64("max_pool", (x, y, window), {})
        NUMPY.max_pool(x, y, window)
        arguments = x, y, dy, dx, window, PLAIN
        compare_sums("max_pool_gradient", *arguments, outputs=[3], selectors=[x, y])


@pytest.mark.parametrize("count", [7, 40003])
def test_activations_keep_float32_precision(count):
    x, dy, out = real(count) * decades(count), real(count) * decades(count), unset(count)
    compare_with_float64("finish", (x, out, Finish(low=-0.5, high=6)), {})

    step = 6 / 255
    steps = np.abs(x.astype(np.float64).clip(-7, 7)) / step
    may_round_either_way = np.abs(steps % 1 - 0.5) <= 3 * ROUNDING * steps
    bound = step * (2 * ROUNDING * np.rint(steps) + may_round_either_way)
    compare_with_float64("finish", (x, out, Finish(low=-0.5, high=6, step=step)), {1: bound})

    # The formula for the normal distribution is itself off by up to 7.5e-8.
    cdf_error = 7.5e-8 + 8 * ROUNDING
    compare_with_float64("gelu", (x, None, out), {2: cdf_error * np.abs(x)})
    bound = (cdf_error + 4 * ROUNDING) * np.abs(dy)
    compare_with_float64("gelu", (x, dy, out), {2: bound})


@pytest.mark.parametrize("count", [7, 40003])
@pytest.mark.parametrize("has_extras", [False, True])
def test_updates_keep_float32_precision(count, has_extras):
    """Each bound counts the roundings on the way to a result, those of the settings included."""
    w, g, m, root = (real(count) * decades(count) for _ in range(4))
    v, scale = root**2, decades(count) if has_extras else None
    rate, gain, keep, beta1, beta2, epsilon = 0.1, 0.7, 0.99, 0.9, 0.999, 1e-7
    compare_with_float64("drain", (w, g, None), {0: ROUNDING * (np.abs(w) + np.abs(g))})

    def weight_bound(step, roundings):
        return ROUNDING * (3 * np.abs(w) + roundings * step * (scale if has_extras else 1))

    velocity = rate * gain * np.abs(g) + has_extras * beta1 * np.abs(m)
    compare_with_float64(
        "sgd",
        (w, g, m if has_extras else None, scale, None, rate, gain, keep, beta1),
        {0: weight_bound(velocity, 5), 2: 3 * ROUNDING * velocity},
    )
    mean = np.abs(m) + (1 - beta1) * gain * np.abs(g)
    square = beta2 * v + (1 - beta2) * (gain * g) ** 2
    compare_with_float64(
        "adam",
        (w, g, m, v, scale, None, rate, gain, keep, beta1, beta2, epsilon),
        {
            0: weight_bound(rate * mean / (np.sqrt(square) + epsilon), 18),
            2: 6 * ROUNDING * mean,
            3: 9 * ROUNDING * square,
        },
    )


def test_nan_is_not_clamped_away():
    x = random(1, 4, 6, 19)
    x[0, 1, 2] = np.nan
    relu6, out = Finish(low=0, high=6, step=0.25), unset(*x.shape)
    compare("finish", x, out, relu6)
    compare("gelu", x, None, out)
    compare("swish", x, None, out, 1, 0)
    compare("softmax", x, out, 1)
    compare("normalize", x, None, None, out, 0.1, True)
    compare("matmul", x.reshape(24, 19), random(19, 21), unset(24, 21), relu6)
    compare("depthwise", x, random(1, 1, 19), out, Window(1, 1), relu6)
    compare("max_pool", x, unset(1, 2, 3, 19), Window(2, 2, 2, 2))
    native.winograd(x, random(19, 3, 3, 19), out, Window(3, 3, top=1, left=1), relu6)
    assert np.isnan(out[0, 1, 2]).all()


def test_arrays_that_do_not_fit_are_refused():
    a, image, frozen = random(4, 4), random(1, 4, 4, 2), random(4, 4)
    frozen.flags.writeable = False
    calls = [
        ("matmul", a, random(5, 4), a, PLAIN),
        ("matmul", a, a, a.T, PLAIN),
        ("matmul", a, a, a.copy(), Finish(random(3))),
        ("matmul", a, a, a.copy(), Finish(gate=random(3, 4))),
        ("matmul", a, a.astype(np.float64), a, PLAIN),
        ("matmul", a, a, frozen, PLAIN),
        ("matmul", a[0], a, a.copy(), PLAIN),
        ("finish", a, random(15), PLAIN),
        ("add", a, random(4, 3), a),
        ("copy", a, a[0]),
        ("bias_gradient", a[:, :2], random(2)),
        ("add_rows", a, np.zeros(4, np.int32), a),
        ("depthwise", image, random(3, 3, 3), image, Window(3, 3), PLAIN),
        ("convolve", image, random(2, 1, 1, 2), image, Window(1, 1), PLAIN, random(5)),
        ("convolve_gradients", None, None, image, image, None, None, Window(1, 1), PLAIN),
        ("winograd", image, random(2, 3, 3, 2), image, Window(3, 3, 2), PLAIN),
        ("attend", a, a, a, random(3, 4), a, 1),
        ("max_pool", image, random(2, 4, 4, 2), Window(1, 1)),
        ("max_pool", image, image, Window(1, 1, 0, 1)),
        ("drain", random(4), random(5), None),
        ("drain", random(65), random(65), np.ones(1, np.uint8)),
    ]
    for loop, *arguments in calls:
        with pytest.raises((ValueError, BufferError, TypeError)):
            getattr(native, loop)(*arguments)


def test_bound_loops_run_later_on_the_arrays_as_they_then_are():
    x, y, recorder = random(3, 5), unset(3, 5), Recorder(native)
    recorder.add(x, np.ones((1, 1), np.float32), y)  # Only the binding keeps the ones alive.
    recorder.multiply(y, y, y)
    (play,) = recorder.take()
    assert np.isnan(y).all()
    x[...] = 2
    play()
    assert (y == 9).all()


def test_lent_threads_change_no_bit():
    x, w, dy = real(2, 30, 30, 112), real(40, 3, 3, 112), real(2, 28, 28, 40)

    def results():
        native.winograd(x, w, y := unset(*dy.shape), Window(3, 3), PLAIN)
        yield y.tobytes()
        for loop in native.convolve_gradients, native.winograd_gradients:
            gradients = np.zeros_like(x), np.zeros_like(w), np.zeros(40, np.float32)
            loop(x, w, dy, *gradients, Window(3, 3), PLAIN)
            yield b"".join(array.tobytes() for array in gradients)

    alone = list(results())
    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (native.set_team(2), native.lend_team())).result()
    assert list(results()) == alone


def test_threads_that_end_and_forked_children_do_not_hang():
    def product():
        native.set_team(2)
        compare("matmul", random(200, 200), random(200, 200), unset(200, 200), PLAIN)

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
