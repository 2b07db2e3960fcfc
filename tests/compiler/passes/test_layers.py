"""Layers absorb the additions and activations that follow them."""

from tests.compiler.support import build_residual_network, compile_and_check, list_op_names


def test_additions_and_clamps_take_no_separate_step(backend):
    trainer = compile_and_check(*build_residual_network(), backend)
    assert len(list_op_names(trainer)) == len(list_op_names(trainer, "backward")) + 1 == 9
