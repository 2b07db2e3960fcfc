"""`DistilledTask`: what training and evaluation see of a task that has a teacher."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from ...data.dataset import Dataset
from ...data.sampler import Sampler
from ...settings import Settings
from ...state import ModelState
from ..bound_task import BoundTask, make_sampler
from ..objective import Feeds

MakeFeeds = Callable[[Dataset, Feeds], Feeds]
"""A function that returns feeds for a dataset, given the student's feeds for that dataset."""

# Outputs with more elements per sample than this, such as masks, get a smaller default batch.
_LARGE_OUTPUT_SIZE = 1 << 14
_LARGE_OUTPUT_BATCH_SIZE = 8


@dataclass(frozen=True, eq=False, kw_only=True)
class DistilledTask(BoundTask):
    """A bound task whose targets include a teacher's outputs."""

    make_teacher_feeds: MakeFeeds  # Returns the teacher's outputs as targets.
    supervised: BoundTask | None  # The task without the teacher, if any of the data has labels.
    trains_on_labels: bool  # False if there are no labels, or only the validation data has them.

    @property
    def evaluation_task(self) -> BoundTask:
        """The supervised task if there is one, so that metrics compare with those of other runs."""
        return self.supervised or self

    @property
    def primary_task(self) -> BoundTask:
        """The task whose metrics training steps report: the supervised one, if it is trained."""
        return self.supervised if self.supervised and self.trains_on_labels else self

    def with_balanced_metrics(self) -> BoundTask:
        if not self.supervised:
            return self
        return replace(self, supervised=self.supervised.with_balanced_metrics())

    def annotate(self, state: ModelState) -> ModelState:
        return self.supervised.annotate(state) if self.supervised else super().annotate(state)

    def bind_dataset(self, dataset: Dataset) -> Sampler:
        assert self.pipeline is not None
        if self.trains_on_labels:
            feeds = self.primary_task.bind_dataset(dataset).feeds
        else:
            feeds = self.pipeline.make_feeds(dataset)
        sampler = make_sampler({**feeds, **self.make_teacher_feeds(dataset, feeds)}, dataset)
        # A label belongs to a whole recording, but the teacher has a target for each window.
        return sampler if self.trains_on_labels else sampler.split_into_parts()

    def choose_settings(self, sampler: Sampler, settings: Settings) -> dict[str, Any] | None:
        """Return None with labels, so that the task's defaults apply, or else only a batch size."""
        if self.trains_on_labels:
            return None
        output_size = sum(math.prod(port.sample_shape) for port in self.ports.outputs)
        if output_size > _LARGE_OUTPUT_SIZE and settings.batch_size is None:
            return {"batch_size": _LARGE_OUTPUT_BATCH_SIZE}
        return {}
