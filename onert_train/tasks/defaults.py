"""`TaskDefaults`: how a task trains where the user has not said."""

from typing import NamedTuple


class TaskDefaults(NamedTuple):
    """A task's preferred epochs, batch size and augmentation."""

    samples_seen: int = 0  # The default number of epochs shows the model about this many samples.
    batch_size: int | None = None
    augment: bool = False
    # How many class labels one sample counts as when judging whether a dataset is small.
    labels_per_sample: int = 1
