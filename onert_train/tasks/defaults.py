"""`TaskDefaults`: how a task trains where the user has not said."""

from typing import NamedTuple


class TaskDefaults(NamedTuple):
    """A task's preferred epochs, batch size and augmentation."""

    samples_seen: int = 0  # The default number of epochs shows the model about this many samples.
    batch_size: int | None = None
    augment: bool = False
    labels_per_sample: int = 1  # A sample with boxes or a mask is worth this many single labels.
