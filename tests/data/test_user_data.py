"""`Data`: pickling, files that change between runs, and `Data.from_samples`."""

import pickle
from dataclasses import replace

import numpy as np
import pytest

from onert_train import Data, DataError, Settings
from tests.support import blobs, mlp

SHORT_RUN = Settings(epochs=2, batch_size=8, learning_rate=0.01)


def test_data_can_be_pickled_after_use(project):
    data = Data(project / "x.npy", project / "y.npy")
    expected = mlp().evaluate(data).loss
    assert mlp().evaluate(pickle.loads(pickle.dumps(data))).loss == expected


def test_a_file_that_changes_between_runs_is_read_again(project):
    data = Data(project / "x.npy", project / "y.npy")
    model = mlp()
    x, y = blobs(9, seed=1)
    model.evaluate(data)
    np.save(project / "x.npy", x)
    with pytest.raises(DataError, match="9 samples"):
        model.evaluate(data)
    np.save(project / "y.npy", y)
    assert model.evaluate(data).loss == model.evaluate(Data(x, y)).loss


def test_from_samples_trains_to_the_same_bytes_as_arrays():
    x, y = blobs()
    from_samples, from_arrays = mlp(), mlp()
    settings = replace(SHORT_RUN, validation_split=0.2)
    from_samples.fit(Data.from_samples(list(zip(x, y.tolist(), strict=True))), settings)
    from_arrays.fit(Data(x, y), settings)
    assert from_samples.to_bytes() == from_arrays.to_bytes()


def test_from_samples_keeps_a_random_input_and_its_target_together():
    model = mlp(activation=None)

    class RandomSamples:
        """Returns a new input on each access, with the model's output as its target."""

        def __len__(self):
            return 16

        def __getitem__(self, index):
            x = np.random.default_rng().standard_normal((1, 6)).astype(np.float32)
            return {"x": x[0]}, model.predict(x)[0][0]

    history = model.copy().fit(
        Data.from_samples(RandomSamples()), replace(SHORT_RUN, learning_rate=0)
    )
    assert max(epoch.loss for epoch in history.epochs) < 1e-10


def test_from_samples_names_the_sample_that_has_another_shape():
    with pytest.raises(DataError, match=r"sample 1 is float64 \[5\]"):
        mlp().fit(Data.from_samples([(np.zeros(6), 0), (np.zeros(5), 1)]))
