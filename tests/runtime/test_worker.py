"""A worker merges the kernel calls of a training step."""

from tests.compiler.support import build_residual_network, needs_native, record_kernel_calls
from tests.support import gradient_of, make_trainer


@needs_native
def test_a_step_with_its_loss_is_one_call_and_uses_winograd_where_it_is_faster(monkeypatch):
    winograd_calls = record_kernel_calls("winograd", monkeypatch)
    trainer = make_trainer(*build_residual_network(), threads=1, batch_size=4)
    gradient_of(trainer)
    bound_plan = trainer.executable._engine._workers[0].get_bound_plan(trainer.plan, 4)
    assert len(bound_plan.merged_calls) == 1
    full_batch_shapes = [images.shape for images, *_ in winograd_calls if len(images) == 4]
    assert full_batch_shapes == [(4, 12, 12, 32)] * 3
