"""A whole run: the recipe, the checkpoints, the epochs and the final figures."""

from collections.abc import Callable
from dataclasses import replace

from ..data.dataset import Dataset
from ..data.inputs import ImageFeed
from ..data.source import Data
from ..errors import SettingsError
from ..machine import return_free_memory
from ..settings import Settings, recipe_flags
from .checkpoints import Checkpoints, identify
from .evaluation import evaluate
from .loop import Loop
from .network import Network
from .preparation import prepare, require_parameters
from .progress import Progress, steps_per_epoch
from .recipe import Tuner, smoke_recipe
from .results import Evaluation, History, Observer, RunInfo, StopRequested
from .runner import Runner, Setup
from .splitting import split
from .task import Task
from .trainer import Trainer

_SMOKE_BATCHES = 2


def make_task(network: Network, data: Data | None, settings: Settings, observer: Observer) -> Task:
    """Data without targets that only holds the inputs that decide shapes is a smoke run too."""
    data = data or Data(())
    is_smoke = not data._target_names and len(data._inputs) <= len(network.survey.shape_inputs)
    count = _SMOKE_BATCHES * settings.batch_size if is_smoke else 0
    task = Task(network, data, settings, observer.on_note, synthetic_samples=count)
    if is_smoke:
        observer.on_note(f"No data was given: this is a smoke run on {count} synthetic samples.")
    return task


class Run:
    def __init__(
        self,
        task: Task,
        training: Dataset,
        validation: Dataset | None,
        settings: Settings,
        observer: Observer,
    ) -> None:
        self.task, self.training, self.validation = task, training, validation
        self.settings, self.observer, network = settings, observer, task.network
        has_pictures = any(isinstance(feed, ImageFeed) for feed in training.inputs)
        if (settings.flip or settings.crop) and not has_pictures:
            raise SettingsError("--flip and --crop need a folder of pictures as --data")
        self.prepared = prepare(task.graph, task.outputs, settings, network.new_head)
        self.checkpoints = None
        if settings.checkpoint_dir:
            identity = identify(task, training, validation, settings)
            self.checkpoints = Checkpoints(settings, identity, observer.on_note)
        self.resumed = self.checkpoints.resumed() if self.checkpoints else None
        repeats = settings.epochs > 1 or settings.learning_rate is None
        self.trainer = Trainer(task, self.prepared, training, settings, repeats=repeats)
        self._require_agreement()
        network.check_writable(self.prepared.graph)
        return_free_memory()
        self._final: Evaluation | None = None
        self.after_epoch: Callable[[], None] | None = None

    def _require_agreement(self) -> None:
        """Ranks that disagree would wait for each other forever, or sum unlike gradients."""
        if self.trainer.cluster.size == 1:
            return
        settings = replace(self.settings, threads=None, backend="auto")
        mine = self.task.network.digest(), len(self.training), len(self.validation or ()), settings
        if self.trainer.cluster.agree(mine) != mine:
            raise SettingsError("this rank's model, sample count or settings differ from rank 0's")

    def _adopt(self) -> None:
        """From here on the model is what this run has learned."""
        self.task.network.learned = self.trainer

    def fit(self) -> History:
        trainer = self.trainer
        with trainer.runner.engine.active():
            loop = self._resume() if self.resumed else self._begin()
            info = self._info(loop.settings)
            self.observer.on_start(info)
            for epoch in loop.progress.history:
                self.observer.on_epoch(epoch)
            try:
                loop.run()
            finally:
                if trainer.optimizer.updates:
                    self._name_classes()
            self._conclude(loop)
        profile = trainer.profiler.results() if trainer.profiler else ()
        return History(info=info, epochs=loop.progress.history, final=self._final, profile=profile)

    def _loop(self, recipe: Settings, progress: Progress) -> Loop:
        validate = self._validate if self.validation else None
        return Loop(
            self.trainer,
            self.training,
            recipe,
            self.observer,
            progress,
            validate,
            self.checkpoints,
            after_step=self._adopt,
            after_epoch=self.after_epoch,
        )

    def _begin(self) -> Loop:
        settings = self.settings
        tuner = Tuner(self.trainer, self.prepared, self.training, self.observer)
        if settings.learning_rate is None and settings.epochs:
            settings = smoke_recipe(settings) if self.task.is_synthetic else tuner.choose(settings)
            self.observer.on_note(f"Chosen recipe: {recipe_flags(settings)}")
        tuner.start(settings)
        # The first epoch pays for the frozen front's single pass, even if a trial came first.
        return self._loop(settings, Progress(seconds=self.trainer.runner.cache_seconds))

    def _resume(self) -> Loop:
        assert self.checkpoints and self.resumed
        loop = self._loop(*self.resumed)
        self.trainer.use_step_scale(loop.settings.step_scale == "rms")
        loop.best = self.checkpoints.restore(self.trainer)
        self._adopt()
        self.observer.on_note(
            f"Resuming from {self.checkpoints.folder} after {loop.progress.epoch} epochs and "
            f"{loop.progress.step} steps."
        )
        return loop

    def _evaluate(self, dataset: Dataset, as_written: bool) -> Evaluation:
        def tick(done: int, total: int) -> None:
            self.observer.on_progress("Evaluating", done, total)
            if self.trainer.cluster.size == 1 and self.observer.should_stop():
                raise StopRequested

        runner = self.trainer.runner
        if as_written and self.trainer.is_lossy:
            return_free_memory()
            settings = runner.settings
            if settings.memory_budget:  # The run's plan has arenas for this many, and no more.
                settings = replace(settings, threads=self.trainer.plan.workers)
            runner = Runner(self.task, self.trainer.stored(), settings, Setup(), runner.engine)
        return evaluate(runner, dataset, self.trainer.cluster, 5 if as_written else None, tick)

    def _validate(self, is_last: bool) -> Evaluation:
        assert self.validation
        figures = self._evaluate(self.validation, is_last)
        self._final = figures if is_last else None
        return figures

    def _conclude(self, loop: Loop) -> None:
        progress = loop.progress
        if progress.epoch < self.settings.epochs:
            self.observer.on_note(
                f"Stopped early: no lower loss since epoch {progress.best_epoch().epoch}."
            )
        if loop.best and progress.best_epoch().epoch < progress.epoch:
            loop.best.restore(self.trainer.weights.flat)
            self.trainer.changed()
            self._final = None
            self.observer.on_note(
                f"Keeping the weights of epoch {progress.best_epoch().epoch}, the best."
            )
        if not self._final and progress.epoch and (self.validation or self.trainer.is_lossy):
            self._final = self._evaluate(self.validation or self.training, True)

    def _name_classes(self) -> None:
        network = self.task.network
        for objective in self.task.objectives:
            index, names = objective.port.index, list(objective.names)
            if len(names) == objective.classes.size and names != network.labels(index):
                network.class_names[index] = names

    def _info(self, recipe: Settings) -> RunInfo:
        trainer, plan, objectives = self.trainer, self.trainer.plan, self.task.objectives
        losses = {objective.port.name: objective.loss for objective in objectives}
        return RunInfo(
            settings=replace(recipe, threads=trainer.runner.threads),
            losses=losses,
            samples=len(self.training),
            validation_samples=len(self.validation) if self.validation else 0,
            steps_per_epoch=steps_per_epoch(self.training, recipe),
            trained_parameters=trainer.weights.count,
            backend=trainer.runner.engine.backend.description,
            workers=plan.workers,
            micro_batch=plan.lanes * self.task.batch,
            recomputes=plan.segments > 1,
            caches_front=trainer.runner.caches_front,
            planned_bytes=max(plan.total_bytes, trainer.runner.front_bytes),
            ranks=trainer.cluster.size,
        )


def start_run(network: Network, data: Data | None, settings: Settings, observer: Observer) -> Run:
    task = make_task(network, data, settings, observer)
    run = Run(task, *split(task, settings, observer), settings, observer)
    require_parameters(run.prepared, network.name, settings)
    for note in network.caveats({parameter.tensor for parameter in run.prepared.parameters}):
        observer.on_note(note)
    return run
