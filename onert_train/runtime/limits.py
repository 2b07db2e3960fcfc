"""The limits on threads and memory that a caller sets for an executable.

An executable is a compiled model. A row is one sample, and an arena is one worker thread's memory
for activations.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from ..compiler.passes import Passes
from ..data.sampler import Sampler


@dataclass(frozen=True)
class ResourceLimits:
    """What an executable may use of the machine, and how it will be used."""

    batch_size: int  # The number of rows per call that it is planned for.
    threads: int
    backend: str = "auto"
    memory_budget: int | None = None  # In bytes, for the whole process.
    max_workers: int | None = None  # The maximum number of micro-batches that run at a time.
    reserved_bytes: int = 0  # The part of the budget that the caller holds, such as the weights.
    export_bytes: int = 0  # What the caller allocates for export, after the arenas are freed.
    revisits_rows: bool = False  # Rows are read again later, so decoded samples are worth keeping.
    may_cache_features: bool = False  # A row is the same each time, so its features may be cached.
    num_views: int = 0  # The augmented versions of each row, whose features are cached as well.
    is_mixed_precision: bool = False  # Of training steps. Forward passes alone are always float32.
    other_samplers: Sequence[Sampler] = ()  # Other data, such as validation data, to budget for.
    passes: Passes = Passes()  # noqa: RUF009 - frozen
