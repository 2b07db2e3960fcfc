"""`--early-stop`."""

import numpy as np

from onert_train import Data, Settings
from tests.support import blobs, mlp


def test_the_run_stops_after_its_patience_and_keeps_the_best_epoch():
    x, y = blobs()
    # The loss on these labels falls at first, and then rises.
    noisy_labels = np.where(np.arange(len(y)) % 3, y, 1)
    validation = Data(x, noisy_labels)
    model = mlp()
    settings = Settings(epochs=50, learning_rate=0.05, early_stop=3, keep_best=True)
    history = model.fit(Data(x, y, validation=validation), settings)
    losses = [epoch.val_loss for epoch in history.epochs]
    best_epoch = np.argmin(losses) + 1
    assert len(losses) == best_epoch + 3
    assert history.final.loss == min(losses) == model.evaluate(validation).loss
