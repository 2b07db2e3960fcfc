"""Each C loop against its NumPy twin, for every instruction set, at the edges of the vectors."""

import itertools
import multiprocessing
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from onert_train.kernels.backend import LOOPS, NUMPY, load_backend
from onert_train.kernels.window import Window

native = load_backend("native" if os.environ.get("CI") else "auto")
pytestmark = pytest.mark.skipif(native is NUMPY, reason="the C extension was not built")
SETS = [] if native is NUMPY else native.extension.instruction_sets()
EDGES = (1, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 48, 65, 80)
OPEN = (-np.inf, np.inf)
WINDOWS = [  # With the image's and the output's size.
    (Window(3, 3, top=1, left=1), (9, 13), (9, 13)),
    (Window(3, 2, 2, 1), (8, 11), (4, 11)),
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


def compare(loop, *arguments):
    """Every array is compared afterwards, so a stray write shows too."""
    results = []
    for backend in NUMPY, native:
        copies = [a.copy(order="K") if isinstance(a, np.ndarray) else a for a in arguments]
        getattr(backend, loop)(*copies)
        results.append([a for a in copies if isinstance(a, np.ndarray)])
    for expected, actual in zip(*results, strict=True):
        size = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-5 * size)


def real(*shape, positive=False):
    """Floats that use every bit. Sums of positive ones do not cancel, so their errors pile up."""
    values = rng.standard_normal(shape, np.float32)
    return np.abs(values) if positive else values


def decades(count):
    """Scales from 1e-3 to 1e3, so that only a bound per element judges the small ones."""
    return (10 ** rng.uniform(-3, 3, count)).astype(np.float32)


def arrays_after(backend, loop, arguments, dtype):
    copies = [a.astype(dtype) if isinstance(a, np.ndarray) else a for a in arguments]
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


def compare_sums(loop, *arguments, output, selectors=(), limits=None):
    """For a loop that adds up terms in `output`. The arrays at `selectors` only choose the terms.

    Each of n additions rounds a partial sum, and those errors add like a random walk. Where terms
    cancel, that leaves about one rounding of the sum of absolute terms; where they do not, about
    sqrt(n) / 4 roundings of the result. The bound is eight times both. The worst case, n roundings,
    would let a long sum through in half precision.
    """

    def summed(change):
        changed = [
            change(a) if isinstance(a, np.ndarray) and place not in selectors else a
            for place, a in enumerate(arguments)
        ]
        return arrays_after(NUMPY, loop, changed, np.float64)[output]

    total, absolute, count = summed(np.asarray), summed(np.abs), summed(np.ones_like)
    bounds = {output: ROUNDING * (8 * absolute + 2 * np.sqrt(count) * np.abs(total))}
    compare_with_float64(loop, arguments, bounds)
    if limits:  # In place of the last two arguments. A clamp makes no error larger.
        compare_with_float64(loop, (*arguments[:-2], *limits), bounds)


def test_every_loop_is_native():
    assert all(getattr(native, loop) is getattr(native.extension, loop) for loop in LOOPS)


def test_products():
    sizes = [
        *itertools.product((1, 2, 5, 6, 7, 8, 9, 13, 17), (1, 4, 9), EDGES),
        (70, 259, 300),
        (1, 700, 37),
        (2, 530, 290),
        (300, 27, 33),
    ]
    for (m, k, n), (left, right) in itertools.product(sizes, ("CC", "CF", "FC")):
        a, b = np.asarray(random(m, k), order=left), np.asarray(random(k, n), order=right)
        compare("matmul", a, b, unset(m, n), random(n), -1, 2)
        compare("matmul", a, b, unset(m, n), None, *OPEN)
        compare("matmul_add", a, b, random(m, n))


def test_clamps():
    for rows, columns in itertools.product((1, 2, 5, 700), EDGES):
        x, dy = random(rows, columns), random(rows, columns)
        y = x.clip(0, 1)
        compare("clamp", x, unset(rows, columns), -0.5, 1, 0)
        compare("clamp", x, unset(rows, columns), -0.5, 1, 0.25)
        compare("clamp_gradient", dy, y, unset(rows, columns), random(columns), 0, 1)
        compare("clamp_gradient", dy, y, unset(rows, columns), None, 0, np.inf)
        compare("gelu", 5 * x, unset(rows, columns))
        compare("gelu_gradient", 5 * x, dy, unset(rows, columns))
        compare("bias_gradient", dy, random(columns))


def test_windows():
    for (window, image, output), c, n in itertools.product(WINDOWS, EDGES, (1, 3)):
        x, dy, w = random(n, *image, c), random(n, *output, c), random(*window[:2], c)
        patches = random(n, *output, *window[:2], c)
        compare("depthwise", x, w, unset(*dy.shape), window, random(c), -1, 2)
        compare("depthwise_input_gradient", dy, w, unset(*x.shape), window)
        compare("depthwise_weight_gradient", x, dy, w, window)
        compare("gather_patches", x, unset(*patches.shape), window)
        compare("scatter_patches", patches, x, window)
        x, y = np.rint(x), unset(*dy.shape)  # Whole numbers, so that there are ties.
        compare("max_pool", x, y, window)
        NUMPY.max_pool(x, y, window)
        compare("max_pool_gradient", x, y, dy, unset(*x.shape), window)


def test_updates():
    for count, has_extras in itertools.product((*EDGES, 70001), (False, True)):
        w, g, m, v = random(count), random(count), random(count), random(count) ** 2 + 0.1
        scale = random(count) if has_extras else None
        compare("drain", w, g)
        compare("sgd", w, g, m if has_extras else None, scale, 0.1, 0.7, 0.99, 0.9)
        compare("adam", w, g, m, v, scale, 0.1, 0.7, 0.99, 0.9, 0.999, 1e-7)


both_signs = pytest.mark.parametrize("positive", [False, True], ids=["cancelling", "positive"])


@both_signs
def test_products_keep_float32_precision(positive):
    sizes = [*itertools.product((1, 7, 13), (1, 9), (3, 17, 65)), (70, 259, 90)]
    sizes += [(1, 8000, 19), (9, 8000, 19)]
    for (m, k, n), (left, right) in itertools.product(sizes, ("CC", "CF", "FC")):
        scales = decades(n)
        a = np.asarray(real(m, k, positive=positive), order=left)
        b = np.asarray(real(k, n, positive=positive) * scales, order=right)
        compare_sums("matmul", a, b, unset(m, n), real(n) * scales, *OPEN, output=2, limits=(-1, 2))
        compare_sums("matmul_add", a, b, real(m, n) * scales, output=2)


@both_signs
def test_bias_gradients_keep_float32_precision(positive):
    for rows, columns in itertools.product((1, 5, 8001), (3, 16, 37)):
        scales = decades(columns)
        dy, dbias = real(rows, columns, positive=positive) * scales, real(columns) * scales
        y, dx = real(rows, columns).clip(0, 1), unset(rows, columns)
        compare_sums("bias_gradient", dy, dbias, output=1)
        compare_sums("clamp_gradient", dy, y, dx, dbias, 0, 1, output=3, selectors=[1])


@both_signs
def test_windows_keep_float32_precision(positive):
    long_sums = (Window(3, 3, top=1, left=1), (48, 48), (48, 48)), 19
    for (window, image, output), c in [*itertools.product(WINDOWS, (3, 37)), long_sums]:
        scales = decades(c)
        x, dy, w, patches = (
            real(*shape, c, positive=positive) * scales
            for shape in [(2, *image), (2, *output), window[:2], (2, *output, *window[:2])]
        )
        y, dx, bias = unset(*dy.shape), unset(*x.shape), real(c) * scales**2
        compare_sums("depthwise", x, w, y, window, bias, *OPEN, output=2, limits=(-1, 2))
        compare_sums("depthwise_input_gradient", dy, w, dx, window, output=2)
        compare_sums("depthwise_weight_gradient", x, dy, w * scales, window, output=2)
        compare_sums("scatter_patches", patches, x, window, output=1)
        compare_with_float64("gather_patches", (x, unset(*patches.shape), window), {})
        compare_with_float64("max_pool", (x, y, window), {})
        NUMPY.max_pool(x, y, window)
        compare_sums("max_pool_gradient", x, y, dy, dx, window, output=3, selectors=[0, 1])


@pytest.mark.parametrize("count", [7, 40003])
def test_activations_keep_float32_precision(count):
    x, dy, out = real(count) * decades(count), real(count) * decades(count), unset(count)
    compare_with_float64("clamp", (x, out, -0.5, 6, 0), {})

    step = 6 / 255
    steps = np.abs(x.astype(np.float64).clip(-7, 7)) / step
    may_round_either_way = np.abs(steps % 1 - 0.5) <= 3 * ROUNDING * steps
    bound = step * (2 * ROUNDING * np.rint(steps) + may_round_either_way)
    compare_with_float64("clamp", (x, out, -0.5, 6, step), {1: bound})

    # The formula for the normal distribution is itself off by up to 7.5e-8.
    cdf_error = 7.5e-8 + 8 * ROUNDING
    compare_with_float64("gelu", (x, out), {1: cdf_error * np.abs(x)})
    bound = (cdf_error + 4 * ROUNDING) * np.abs(dy)
    compare_with_float64("gelu_gradient", (x, dy, out), {2: bound})


@pytest.mark.parametrize("count", [7, 40003])
@pytest.mark.parametrize("has_extras", [False, True])
def test_updates_keep_float32_precision(count, has_extras):
    """Each bound counts the roundings on the way to a result, those of the settings included."""
    w, g, m, root = (real(count) * decades(count) for _ in range(4))
    v, scale = root**2, decades(count) if has_extras else None
    rate, gain, keep, beta1, beta2, epsilon = 0.1, 0.7, 0.99, 0.9, 0.999, 1e-7
    compare_with_float64("drain", (w, g), {0: ROUNDING * (np.abs(w) + np.abs(g))})

    def weight_bound(step, roundings):
        return ROUNDING * (3 * np.abs(w) + roundings * step * (scale if has_extras else 1))

    velocity = rate * gain * np.abs(g) + has_extras * beta1 * np.abs(m)
    compare_with_float64(
        "sgd",
        (w, g, m if has_extras else None, scale, rate, gain, keep, beta1),
        {0: weight_bound(velocity, 5), 2: 3 * ROUNDING * velocity},
    )
    mean = np.abs(m) + (1 - beta1) * gain * np.abs(g)
    square = beta2 * v + (1 - beta2) * (gain * g) ** 2
    compare_with_float64(
        "adam",
        (w, g, m, v, scale, rate, gain, keep, beta1, beta2, epsilon),
        {
            0: weight_bound(rate * mean / (np.sqrt(square) + epsilon), 18),
            2: 6 * ROUNDING * mean,
            3: 9 * ROUNDING * square,
        },
    )


def test_nan_is_not_clamped_away():
    x = random(1, 4, 6, 19)
    x[0, 1, 2] = np.nan
    compare("clamp", x, unset(*x.shape), 0, 6, 0)
    compare("gelu", x, unset(*x.shape))
    compare("matmul", x.reshape(24, 19), random(19, 21), unset(24, 21), None, 0, 6)
    compare("depthwise", x, random(1, 1, 19), unset(*x.shape), Window(1, 1), None, 0, 6)
    compare("max_pool", x, unset(1, 2, 3, 19), Window(2, 2, 2, 2))


def test_arrays_that_do_not_fit_are_refused():
    a, image, frozen = random(4, 4), random(1, 4, 4, 2), random(4, 4)
    frozen.flags.writeable = False
    calls = [
        ("matmul", a, random(5, 4), a, None, *OPEN),
        ("matmul", a, a, a.T, None, *OPEN),
        ("matmul", a, a, a.copy(), random(3), *OPEN),
        ("matmul_add", a, a.astype(np.float64), a),
        ("matmul_add", a, a, frozen),
        ("clamp", a, random(15), 0, 1, 0),
        ("bias_gradient", a[:, :2], random(2)),
        ("depthwise", image, random(3, 3, 3), image, Window(3, 3), None, *OPEN),
        ("max_pool", image, random(2, 4, 4, 2), Window(1, 1)),
        ("max_pool", image, image, Window(1, 1, 0, 1)),
        ("gather_patches", image, random(1, 4, 4, 2, 2, 2), Window(3, 3)),
        ("drain", random(4), random(5)),
    ]
    for loop, *arguments in calls:
        with pytest.raises((ValueError, BufferError)):
            getattr(native, loop)(*arguments)


def test_threads_that_end_and_forked_children_do_not_hang():
    def product():
        native.set_team(2)
        compare("matmul_add", random(200, 200), random(200, 200), random(200, 200))

    for _ in range(5):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(product).result()
    product()
    child = multiprocessing.get_context("fork").Process(target=product)
    child.start()
    child.join(60)
    assert child.exitcode == 0
