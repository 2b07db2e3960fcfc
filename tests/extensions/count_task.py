"""A toy task: Poisson regression, where the model's output is the logarithm of a count."""

import numpy as np

from onert_train.data.arrays.feed import ArrayFeed
from onert_train.tasks.defaults import TaskDefaults
from onert_train.tasks.losses.base import Loss
from onert_train.tasks.metrics.base import Metric
from onert_train.tasks.metrics.definitions import define_metric
from onert_train.tasks.objective import Objective, target_field
from onert_train.tasks.prediction import Postprocessor, Prediction, PredictionFormat
from onert_train.tasks.standard import StandardTask

EXACT = define_metric("exact_count", "exact counts", is_score=True)


class PoissonLoss(Loss):
    option = None
    name = "poisson"
    title = "PoissonLoss"

    def compute(self, outputs, targets, gradients):
        rates = np.exp(outputs[0])
        gradients[0][...] = rates - targets[0]
        return rates - targets[0] * outputs[0]


class ExactCount(Metric):
    values_per_sample = sum_count = 2

    def measure(self, outputs, targets, out):
        out[:, 0] = (np.rint(np.exp(outputs[0])) == targets[0]).ravel()
        out[:, 1] = 1

    def compute_results(self, sums):
        return {"metrics": {EXACT: float(sums[0] / sums[1])}}


class CountObjective(Objective):
    def make_feed(self, column):
        return ArrayFeed(column, self.ports[0].sample_shape)


class CountFormat(PredictionFormat):
    task_name = "count"
    screen_columns = (">Events",)
    file_columns = ("events",)

    def make_screen_rows(self, predictions):
        return [[predictions[0].label]]

    make_file_rows = make_screen_rows

    def draw(self, canvas, predictions):
        canvas.add_caption(predictions[0].label)


class CountTask(StandardTask):
    name = "count"
    defaults = TaskDefaults(batch_size=10)
    unsupported_options = ("loss",)

    def make_objectives(self, context, outputs, inputs):
        (output,) = outputs
        field = target_field(output.port)
        objective = CountObjective(
            name=output.port.name,
            ports=[output.port],
            fields=[field],
            loss=PoissonLoss(),
            metrics=[ExactCount()],
        )
        return [(objective, {field: objective.make_feed(output.targets)})]

    def make_postprocessor(self, context, io):
        def count_events(outputs, row):
            return [Prediction(f"{np.exp(outputs[0].item()):.0f}", None)]

        return Postprocessor(CountFormat(), count_events)
