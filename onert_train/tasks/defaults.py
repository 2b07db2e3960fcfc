"""`TaskDefaults`: how a task trains where the user has not said."""

from typing import NamedTuple


class TaskDefaults(NamedTuple):
    """A task's preferred epochs, batch size and augmentation."""

    samples_seen: int = 0  # The default number of epochs shows the model about this many samples.
    batch_size: int | None = None
    augment: bool = False
    is_dense: bool = False  # Whether a sample has labels all over it, as with boxes or a mask.
    allows_low_resolution: bool = False  # Whether smaller images teach it nearly as much.
