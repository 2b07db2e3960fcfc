"""`assert_close` and `require` fail when they should, since other tests rely on that."""

import sys

import numpy as np
import pytest

from tests import support
from tests.support import assert_close, normal, require

LARGE, SMALL = 1e3 * normal(4, 3), 1e-4 * normal(3)


def test_rounding_errors_pass_in_arrays_lists_and_dictionaries():
    large, small = LARGE * (1 + 1e-6), SMALL * (1 - 1e-6)
    assert_close(large, LARGE)
    assert_close([large, small], [LARGE, SMALL])
    assert_close({"w": large, "b": small}, {"b": SMALL, "w": LARGE})
    assert_close(np.float32([1, 1e-9]), [1, 0])  # A list of numbers is one tensor.


@pytest.mark.parametrize("shape", [(12,), (3, 4), (1, 4, 3), (4, 1, 3)])
def test_the_same_values_in_another_shape_fail(shape):
    with pytest.raises(AssertionError, match="has shape"):
        assert_close(LARGE.reshape(shape), LARGE)


def test_a_number_is_not_broadcast():
    with pytest.raises(AssertionError, match="has shape"):
        assert_close(np.ones(1), 1.0)


@pytest.mark.parametrize("container", [list, tuple, lambda tensors: dict(enumerate(tensors))])
def test_a_wrong_sign_in_a_small_tensor_fails_beside_a_large_one(container):
    with pytest.raises(AssertionError, match=r"the value\[1\]"):
        assert_close(container([LARGE, -SMALL]), container([LARGE, SMALL]))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [
        ({0: LARGE}, {0: LARGE, 1: SMALL}),
        ({0: LARGE, 1: SMALL}, {0: LARGE}),
        ([LARGE, SMALL], [LARGE]),
        (LARGE, list(LARGE)),
        ({}, {}),
        (np.nan, np.nan),
        ([1.0, 2.0], [1.0, np.inf]),
    ],
)
def test_missing_tensors_and_numbers_that_are_not_finite_fail(actual, expected):
    with pytest.raises(AssertionError):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("name", "program", "ci", "has_wheel", "outcome"),
    [
        ("matplotlib", False, "", True, pytest.skip),
        ("matplotlib", False, "true", False, pytest.fail),
        ("no-such-program", True, "", True, pytest.skip),
        ("no-such-program", True, "true", True, pytest.fail),
        ("onert", False, "true", True, pytest.fail),
        ("onert", False, "true", False, pytest.skip),
    ],
)
def test_a_missing_dependency_skips_locally_and_fails_in_ci(
    monkeypatch, name, program, ci, has_wheel, outcome
):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.setattr(support, "ONERT_HAS_A_WHEEL", has_wheel)
    # Both are caught, since a skip that escaped would not fail this test.
    with pytest.raises((pytest.skip.Exception, pytest.fail.Exception), match=name) as raised:
        require(name, program)
    assert raised.type is outcome.Exception
