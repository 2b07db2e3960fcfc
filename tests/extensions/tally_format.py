"""A toy data format: each line of a `.tally` file has features, a colon, and a stroke per event."""

import numpy as np

from onert_train.data.base import DataFormat, Splits
from onert_train.data.columns import ArrayColumn


class TallyFormat(DataFormat):
    def matches(self, data):
        return data.suffix == ".tally"

    def read(self, data):
        lines = [line.partition(":") for line in data.path.read_text().splitlines()]
        features = np.array([features.split() for features, _, _ in lines], np.float32)
        counts = np.array([[strokes.count("|")] for _, _, strokes in lines], np.float32)
        origin = str(data.path)
        return Splits(train=[ArrayColumn(features, origin), ArrayColumn(counts, origin)])
