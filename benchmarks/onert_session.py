"""Training in ONE's own runtime, onert: a baseline for benchmarks and a reference for tests."""

import numpy as np
from onert.native import libnnfw_api_pybind as nnfw


class OnertSession:
    """A training session. Without `batch_size`, all settings come from the circle+ metadata."""

    def __init__(
        self,
        path,
        *,
        batch_size=None,
        learning_rate=None,
        optimizer="adam",
        loss="cce",
        trainable_ops=-1,
    ):
        self.session = nnfw.experimental.nnfw_session(str(path), "train")
        self.info = self.session.train_get_traininfo()
        if batch_size is not None:
            self.info.batch_size = batch_size
            self.info.learning_rate = learning_rate
            self.info.opt = getattr(nnfw.optimizer, optimizer.upper())
            names = {"cce": "CATEGORICAL_CROSSENTROPY", "mse": "MEAN_SQUARED_ERROR"}
            self.info.loss_info.loss = getattr(nnfw.loss, names[loss])
            self.info.loss_info.reduction_type = nnfw.loss_reduction.SUM_OVER_BATCH_SIZE
            self.info.num_of_trainable_ops = trainable_ops
            self.session.train_set_traininfo(self.info)
        self.session.train_prepare()

    def step(self, x, target) -> float:
        """Train on one batch, and return the loss."""
        x, target = (np.array(array, np.float32, order="C") for array in (x, target))
        self.session.train_set_input(0, x)
        self.session.train_set_expected(0, target)
        self.session.train(True)
        return self.session.train_get_loss(0)
