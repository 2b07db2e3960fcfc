"""The memory use of the confusion matrix."""

import tracemalloc

import numpy as np

from onert_train import Data, GraphBuilder
from tests.support import dense, normal


def test_confusion_matrix_of_many_classes_is_never_copied_whole():
    b = GraphBuilder()
    model = b.build(dense(b, b.input((1, 2)), 2000))
    tracemalloc.start()
    (output,) = model.evaluate(Data(normal(4, 2), np.array([0, 7, 7, 1999]))).outputs
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert output.confusion.sum(axis=1)[[0, 7, 1999]].tolist() == [1, 2, 1]
    assert peak_bytes < 2 * 2000**2
