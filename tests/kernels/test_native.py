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
