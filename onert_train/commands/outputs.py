"""The files that `train` writes: checked before the run, written after it, rescued if it fails.

"Upstream" is `onert_train`, the training tool of Samsung ONE. A circle+ file is a circle model that
also stores training settings.
"""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from ..circle.c_arrays import has_other_code, is_c_source
from ..console import gallery
from ..console.chat_view import show_examples
from ..console.contact_sheet import make_mistakes_sheet, shows_mistakes
from ..console.plots import check_plot_path, write_plot
from ..console.report import make_run_report, write_report
from ..console.screen import Screen
from ..errors import Error, SettingsError, WriteError
from ..files import check_inputs_not_overwritten, check_outputs_distinct, check_writable, write_file
from ..inference.preview import find_mistakes, predict_preview
from ..messages import Notifier
from ..settings import flag_for
from ..training.live_model import LiveModel
from ..training.results import History
from ..training.run import Run
from ..training.run_info import describe_run
from ..training.setup import TrainingSetup
from ..training.stages import DEVICE_SETTINGS
from ..transforms import export
from ..transforms.lora.adapter_file import require_only_adapters, save_adapter
from ..upstream.checkpoint import serialize_checkpoint
from ..upstream.circle_plus import check_circle_plus_support, export_circle, export_circle_plus
from .arguments import DATA_OPTIONS, FILE_OPTIONS, Options, find_auxiliary_files, select_options
from .provenance import hash_inputs, list_repeatable_options, warn_of_changed_inputs

# The options that name an output file, in the order of writing. An adapter is small, so it may
# still fit on a disk that a model does not.
_MODEL_OUTPUTS = ("output", "export_circle", "export_circleplus")
_WEIGHT_OUTPUTS = ("save_adapter", *_MODEL_OUTPUTS)
_ALL_OUTPUTS = (*_WEIGHT_OUTPUTS, "export_checkpoint", "report", "plot", "log")
# The options that `--report` records in addition to the run's resolved `Settings`.
_REPORTED_OPTIONS = (
    "data",
    "inputs",
    "targets",
    *DATA_OPTIONS,
    "tokenizer",
    "sequence_length",
    *FILE_OPTIONS,
    "num_classes",
    "num_keypoints",
    "dequantize",
    "output",
)


class TrainingOutputs:
    """The output files of one `train` command.

    Call `check_paths`, then `attach` once the run is set up, and finally `write` or `rescue`.
    MPI ranks other than 0 pass empty `options`, and so write nothing.
    """

    def __init__(self, model: LiveModel, options: Options, screen: Screen) -> None:
        self._model = model
        self._options = options
        self._screen = screen
        self._paths = {name: options[name] for name in _ALL_OUTPUTS if name in options}
        self._model_paths = [Path(options[name]) for name in _MODEL_OUTPUTS if name in options]
        self._weight_outputs = [name for name in _WEIGHT_OUTPUTS if name in options]
        self._original_state = model.state  # Before `--dequantize` or a new head.
        self._initial_state = model.state  # When training starts.
        self._run: Run | None = None
        self._hashes: dict[str, str] = {}

    def check_paths(self) -> None:
        """Refuse outputs that share a path, would overwrite an input or cannot be written."""
        state = self._model.state
        paths = self._paths
        check_outputs_distinct((flag_for(name), path) for name, path in paths.items())
        # Only a model may replace MODEL, and only `--save-adapter` may replace `--adapter`.
        non_model_paths = [path for name, path in paths.items() if name not in _MODEL_OUTPUTS]
        check_inputs_not_overwritten(non_model_paths, [state.name])
        for option, input_path in find_auxiliary_files(self._options).items():
            other_paths = [path for name, path in paths.items() if name != f"save_{option}"]
            check_inputs_not_overwritten(other_paths, [input_path])
        for name, path in paths.items():
            if name == "output":
                export.check_savable(state, path)
            elif name == "plot":
                check_plot_path(Path(path))
            else:
                expected_size = len(state.file.data) if name.startswith("export") else 0
                check_writable(path, expected_size)

    def check_adapter_options(self) -> None:
        """Refuse `--save-adapter` if the adapter would fit no file that the user is left with."""
        if "save_adapter" not in self._paths:
            return
        for name in ("quantize", "dequantize", "add_bias", *DEVICE_SETTINGS):
            if name in self._options:
                raise SettingsError(
                    f"{flag_for(name)} changes the model that --save-adapter's file would be for. "
                    "Write that model first, with --epochs 0 -o FILE, and then train FILE"
                )
        if self._overwrites_source():
            raise SettingsError(
                f"--save-adapter's file is for {self._model.state.name} as it is now, which -o "
                "would overwrite; give -o another name"
            )

    def _overwrites_source(self) -> bool:
        source = Path(self._original_state.name).resolve()
        return any(path.resolve() == source for path in self._model_paths)

    def attach(self, run: Run) -> None:
        """Remember the run. Refuse an output that would overwrite data or cannot store the run."""
        check_inputs_not_overwritten(self._paths.values(), run.setup.dataset.list_files())
        trains_on_noise = run.setup.task.is_synthetic and run.config.epochs
        if trains_on_noise and self._weight_outputs and not run.config.allow_worse:
            raise SettingsError(
                "there is no data, so the written model would be trained on random numbers. Give "
                "--data, or --epochs 0 to write it untrained"
            )
        recorded = self._options.get("config", {})
        if not self._hashes and ("report" in self._paths or recorded):
            # The model is hashed now, since the run may overwrite it.
            self._hashes = hash_inputs(self._original_state.name, run.setup.dataset)
            warn_of_changed_inputs(recorded, self._hashes, run.notifier)
        self._run = run
        self._initial_state = self._model.state
        if "save_adapter" in self._paths:
            require_only_adapters(run.setup.trainable)
        if "export_circleplus" in self._paths:
            check_circle_plus_support(describe_run(run.trainer))
        if "export_checkpoint" in self._paths:
            serialize_checkpoint(run.trainer)  # Fail now if the format cannot hold this run.

    def export_checkpoint(self) -> None:
        """Write a checkpoint in upstream's format, if `--export_checkpoint` asks for one."""
        if self._run and "export_checkpoint" in self._paths:
            write_file(self._paths["export_checkpoint"], serialize_checkpoint(self._run.trainer))

    def write(self, history: History, is_rejected: bool) -> str | None:
        """Write all files of a finished run, and then show a language model's sample answers.

        A rejected run's weights go to NAME.rejected.EXT, and a message that says so is returned.
        """
        paths = dict(self._paths)
        if is_rejected:
            for name in self._weight_outputs:
                paths[name] = str(self._find_unused_path(Path(paths[name]), "rejected"))
        else:
            with self._rescue_on_write_error():
                self._back_up_original(history)
        for name, path in paths.items():
            with self._rescue_on_write_error() if name in _WEIGHT_OUTPUTS else nullcontext():
                self._write_file(name, path, history)
            self._screen.line(f"Wrote {path}", "green")
        if not self._weight_outputs:
            self._screen.line("No model was written; give -o FILE to keep it.")
        if history.epochs and self._options:
            self._show_generated_examples(history)
        if is_rejected and self._options:
            return self._describe_rejection(history, paths)
        return None

    def _describe_rejection(self, history: History, written_paths: Mapping[str, str]) -> str:
        message = "the trained model is worse than the one that it started from"
        if history.misses_budget:
            message = "the trained model misses its budget"
        if not self._weight_outputs:
            return message
        name = self._weight_outputs[-1]
        return (
            f"{message}, so {self._paths[name]} is left as it was. The weights are in "
            f"{written_paths[name]}; --allow-worse accepts them"
        )

    @contextmanager
    def _rescue_on_write_error(self) -> Iterator[None]:
        """Save the model in the working directory if the block fails to write its file."""
        try:
            yield
        except WriteError:
            self.rescue("unsaved", Path.cwd())
            raise

    def _write_file(self, option: str, path: str, history: History) -> None:
        assert self._run is not None
        state = self._model.state
        setup = self._run.setup
        match option:
            case "output":
                export.save(state, path)
            case "save_adapter":
                save_adapter(state, path)
            case "export_circle":
                write_file(path, export_circle(state))
            case "export_circleplus":
                write_file(path, export_circle_plus(state, setup.trainable, history.info))
            case "export_checkpoint":
                self.export_checkpoint()
            case "report":
                reported = select_options(self._options, _REPORTED_OPTIONS)
                report = make_run_report(history, {"model": state.name, **reported})
                report["sha256"] = self._hashes
                report["options"] = list_repeatable_options(self._options, history, setup)
                write_report(Path(path), report)
            case "plot":
                self._write_plot(Path(path), history, setup)
            case "log":
                pass  # It was written during the run.

    def _write_plot(self, path: Path, history: History, setup: TrainingSetup) -> None:
        state = self._model.state
        settings = replace(history.info.settings, loss_at=())
        preview = predict_preview(state, setup.dataset, settings, gallery.MAX_IMAGES)
        sheets = []
        if preview is None and setup.validation and history.final:
            column = setup.validation.inputs[0].column
            if shows_mistakes(column, history.final):
                task = setup.task.evaluation_task
                mistakes = find_mistakes(state, task, setup.validation, settings)
                sheets.append(make_mistakes_sheet(column, mistakes))
        write_plot(
            path,
            Notifier(self._screen.note),
            history=history,
            evaluation=history.final,
            predictions=preview,
            sheets=sheets,
        )

    def _show_generated_examples(self, history: History) -> None:
        assert self._run is not None
        setup = self._run.setup
        self._run.trainer.release_memory()
        examples = setup.task.generate_examples(
            setup.state,
            self._model.state,
            setup.dataset,
            setup.validation or setup.training,
            history.info.settings,
        )
        show_examples(self._screen, examples)

    def _back_up_original(self, history: History) -> None:
        """Keep a copy of a file if overwriting it loses the user's C code or a better MODEL."""
        with_code = list(filter(has_other_code, self._model_paths))
        for path in with_code:
            backup = self._find_unused_path(path, "before")
            write_file(backup, [path.read_bytes()])
            self._screen.line(f"{path} is overwritten, so a copy of it is in {backup}", "yellow")
        source = Path(self._original_state.name)
        trained_on_noise = history.epochs and not history.before
        is_converted = history.costs_after or "quantize" in self._options
        may_lose = history.is_worse or trained_on_noise or is_converted
        if may_lose and self._overwrites_source() and not with_code:
            backup = self._find_unused_path(source, "before")
            if is_c_source(source):
                write_file(backup, [source.read_bytes()])
            else:
                export.save(self._original_state, backup)
            self._screen.line(
                f"The source is overwritten, so a copy of it is in {backup}", "yellow"
            )

    def _find_unused_path(self, base: Path, tag: str) -> Path:
        """Return the first of NAME.TAG.EXT, NAME.TAG-2.EXT and so on that does not exist."""
        suffix = ".zip" if self._initial_state.package else base.suffix
        path = base.with_name(f"{base.stem}.{tag}{suffix}")
        number = 1
        while path.exists():
            number += 1
            path = base.with_name(f"{base.stem}.{tag}-{number}{suffix}")
        return path

    def rescue(self, tag: str, folder: Path | None = None) -> None:
        """Save the weights of a failed or interrupted run, without overwriting any file.

        The file's name contains `tag`. It goes into `folder`, or else beside the requested model.
        Without `folder`, nothing is saved for a run that a checkpoint can resume.
        """
        if not self._run or not self._options:
            return
        screen = Screen(stderr=True, ignore_write_errors=True)
        trainer = self._run.trainer
        state = self._model.state
        if self._run.is_resumable and not folder:
            directory = self._options["checkpoint_dir"]
            screen.line(f"The run so far is saved in {directory}; the same command continues it.")
            return
        if state is self._initial_state:
            return
        if trainer.setup.task.is_synthetic and not self._model_paths:
            return
        base = self._model_paths[0] if self._model_paths else Path(Path(state.name).resolve().name)
        path = self._find_unused_path((folder or base.parent) / base.name, tag)
        try:
            export.save(state, path)
            self.export_checkpoint()
            when = f"after {trainer.step_count} steps" if trainer.step_count else "so far"
            screen.line(f"The weights {when} are in {path}")
        except Error as error:
            screen.line(f"The weights so far could not be kept: {error}")
