"""A model that needs too much memory is refused before much is allocated."""

import pytest

from onert_train import Error, GraphBuilder, Settings
from tests.allocation import assert_allocates_under
from tests.support import dense


def build_huge_model(huge_part):
    """Return a model with 33 live tensors of 8 GB, which is beyond the limit on any machine."""
    b = GraphBuilder()
    size = 2**31 - 1
    if huge_part == "output":
        x = b.op("TILE", dense(b, b.input((1, 2)), 1), [1, size])
    else:
        x = b.input((1, size))
        x = b.op("MUL", x, dense(b, b.op("MEAN", x, [1], keep_dims=True), 1))
    x = b.op("ADD_N", *(b.op("TANH", x) for _ in range(33)))
    if huge_part == "classes":
        x = b.op("SOFTMAX", x)
    elif huge_part == "input":
        x = b.op("MEAN", x, [1], keep_dims=True)
    return b.build(x)


@pytest.mark.parametrize("method", ["fit", "check"])
@pytest.mark.parametrize("huge_part", ["input", "output", "classes"])
def test_a_run_on_random_data_is_refused_before_a_sample_is_drawn(huge_part, method):
    model = build_huge_model(huge_part)
    with assert_allocates_under(16), pytest.raises(Error, match="of memory; the limit here is"):
        getattr(model, method)(None, Settings())


def test_the_command_line_refuses_a_huge_model_as_early(cli):
    build_huge_model("input").save("m.circle")
    with assert_allocates_under(32):
        assert "of memory; the limit here is" in cli("m.circle", status=1).err
