"""The data and model utilities that the distillation tests share."""

from onert_train import Settings
from tests.support import blobs, normal

X, Y = blobs(90)
SETTINGS = Settings(epochs=30, learning_rate=0.02)


def train(model, data):
    """Train `model` in place and return it."""
    model.fit(data, SETTINGS)
    return model


def save(model, path):
    """Save `model` and return `path`."""
    model.save(path)
    return path


def perturb_weights(model, noise=0.3):
    """Return a copy of `model` with multiplicative Gaussian noise on its weights."""
    model = model.copy()
    model.set_weights(
        {name: w * (1 + noise * normal(*w.shape, seed=1)) for name, w in model.weights().items()}
    )
    return model
