"""The engine prepacks weights once for all micro-batches of a batch."""

from onert_train.compiler.passes import Passes
from onert_train.runtime import planning
from tests.compiler.support import build_between_dense_layers, needs_native, record_kernel_calls
from tests.support import assert_close, make_trainer


@needs_native
def test_weights_are_packed_once_per_update(monkeypatch):
    monkeypatch.setattr(
        planning, "_CPU_CACHE_BYTES", 2000
    )  # This forces micro-batches of one lane.
    pack_calls = record_kernel_calls("pack_filters", monkeypatch)
    model, x, y = build_between_dense_layers(lambda x: x, rows=30)
    prepacking = make_trainer(model, x, y, Passes(prepare_weights=True), batch_size=4)
    reference = make_trainer(model, x, y, Passes(prepare_weights=False), batch_size=4)
    num_layers = 2
    num_updates = 3
    for trainer in prepacking, reference:
        for _ in range(num_updates):
            trainer.step(trainer.setup.training, trainer.setup.training.rows, 0.1)
    assert prepacking.plan.lanes == 1
    assert len(pack_calls) == num_layers * num_updates
    assert_close(prepacking.copy_weights(), reference.copy_weights(), 0)
