"""`load`, `Model` and `Stepper`: the library as its users see it."""

import os
from dataclasses import replace
from functools import partial
from pathlib import Path

from .circle.packages import check_package_writable, new_package, wants_package, write_package
from .circle.reader import read_model
from .circle.source import read_source
from .data.source import Data, Sources
from .errors import ModelError, SettingsError
from .files import PathLike, check_writable, write_file
from .kernels.arrays import Array
from .settings import Settings
from .training import evaluation
from .training.fit import start_run
from .training.network import Network
from .training.optimizers import rate_at
from .training.preparation import prepare, require_parameters
from .training.results import Evaluation, History, Observer
from .training.task import Task
from .training.trainer import Trainer


def load(path: PathLike) -> "Model":
    """Reads and validates a circle file, a TFLite file or an nnpackage.

    The file itself is not needed afterwards.
    """
    try:
        package, data = read_source(Path(path))
        return Model(Network(read_model(data), os.fspath(path), package))
    except ModelError as error:
        raise ModelError(f"{os.fspath(path)}: {error}") from None


class Model:
    """A model file in memory. Get one from `load` or `GraphBuilder.build`."""

    def __init__(self, _network: Network) -> None:
        self._network = _network

    def replace_head(self, classes: int, *, seed: int = 0, loss_at: str | None = None) -> None:
        """Gives the model a fresh last layer with that many outputs."""
        outputs = self._network.outputs([loss_at] if loss_at else ())
        if len(outputs) > 1:
            raise SettingsError(
                "the model has several outputs; name the classes' one with --loss-at"
            )
        self._network.replace_head(outputs[0], classes, seed)

    def dequantize(self) -> None:
        """Makes this a plain float32 model."""
        self._network.dequantize()

    def fit(
        self,
        data: Data | None = None,
        settings: Settings | None = None,
        observer: Observer | None = None,
    ) -> History:
        """Trains, with a fresh optimizer. Without data it is a smoke run on synthetic samples."""
        return start_run(self._network, data, settings or Settings(), observer or Observer()).fit()

    def stepper(self, settings: Settings | None = None) -> "Stepper":
        """For a training loop of your own."""
        return Stepper(self._network, settings or Settings())

    def evaluate(
        self,
        data: Data,
        settings: Settings | None = None,
        observer: Observer | None = None,
        *,
        top_k: int = 5,
    ) -> Evaluation:
        """Loss and metrics of the model as `save` would write it."""
        settings, observer = settings or Settings(), observer or Observer()
        return next(evaluation.evaluate_all(self._network, data, settings, observer, top_k))

    def predict(
        self,
        data: Data | Sources,
        settings: Settings | None = None,
        observer: Observer | None = None,
    ) -> list[Array]:
        """One array per output, with the samples on axis 0. Quantized outputs are real values."""
        settings, observer = settings or Settings(), observer or Observer()
        data = data if isinstance(data, Data) else Data(data)
        task = Task(self._network, data, settings, observer.on_note, has_targets=False)
        runner = evaluation.forward_runner(task, settings)
        return evaluation.predict(runner, task.dataset, partial(observer.on_progress, "Predicting"))

    def save(self, path: PathLike) -> None:
        """Writes the model atomically, in the format and types that it was read in.

        A path that ends in `.zip` or a slash gets an nnpackage.
        """
        network = self._network
        if wants_package(os.fspath(path), network.package):
            package = network.package or new_package(network.source.identifier)
            write_package(Path(path), package, network.serialized())
        else:
            write_file(path, network.serialized())

    def _check_writable(self, path: str) -> None:
        size = len(self._network.source.data)
        if wants_package(path, self._network.package):
            check_package_writable(Path(path), size)
        else:
            check_writable(path, size)


class Stepper:
    """One update per call, with the optimizer's state carried from call to call."""

    def __init__(self, network: Network, settings: Settings) -> None:
        if settings.schedule not in (None, "constant") or settings.head_first:
            raise SettingsError("single steps have no schedule or stages; give `step` each rate")
        self._network, self._settings = network, settings
        self._trainer: Trainer | None = None

    def step(
        self, inputs: Sources, targets: Sources, *, learning_rate: float | None = None
    ) -> float:
        """Trains on these samples as one batch. Returns their mean loss from before the update."""
        data, network, settings = Data(inputs, targets), self._network, self._settings
        if self._trainer is None:
            task = Task(network, data, settings, lambda text: None)
            prepared = prepare(task.graph, task.outputs, settings, network.new_head)
            require_parameters(prepared, network.name, settings)
            sized = replace(settings, batch_size=len(task.dataset))
            self._trainer = network.learned = Trainer(task, prepared, task.dataset, sized)
        trainer = self._trainer
        if network.learned is not trainer:
            raise SettingsError(
                "the model has been changed since this stepper's last step; make a new one"
            )
        dataset = trainer.task.bind(data)
        rate = (
            rate_at(settings, trainer.optimizer.updates, 0)
            if learning_rate is None
            else learning_rate
        )
        with trainer.runner.engine.active():
            tally = trainer.step(dataset, dataset.rows, rate)
        return float(tally[:-1, 0].sum()) / len(dataset)
