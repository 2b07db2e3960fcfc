"""Sensor recordings in each layout, and the windows that a model gets from them."""

import json

import numpy as np
import pytest

import onert_train
from onert_train import Data, DataError, GraphBuilder, Settings, load
from onert_train.data.augmentation import Augmentation
from onert_train.data.feed import BatchIndex
from onert_train.messages import SILENT
from onert_train.tasks.selection import make_context
from onert_train.training.config import resolve_config
from onert_train.training.setup import prepare_run, split_samples
from tests.builders.task_datasets import (
    MOTIONS,
    format_readings,
    make_motion,
    write_file,
    write_recordings,
)
from tests.support import Recorder, dense, require, run_litert, state_of

WINDOW = 20
RECORDINGS = [(name, make_motion(name, 2 * WINDOW, seed)) for name in MOTIONS for seed in range(3)]


def make_model(shape=(WINDOW, 3)):
    b = GraphBuilder()
    flat = b.op("RESHAPE", b.input((1, *shape)), [1, -1])
    return b.build(b.op("SOFTMAX", dense(b, flat, 2)), format="tflite")


def prepare(path, model=None, data=None, **settings):
    settings = Settings(**settings)
    context = make_context(state_of(model or make_model()), Data.open(path, **data or {}), settings)
    return split_samples(prepare_run(context), resolve_config(settings), SILENT)


def write_layout(root, layout):
    """Write `RECORDINGS`, and return the path for --data."""
    header = "ax,ay,az"
    if layout == "long file":
        rows = [
            f"2024-01-01 10:00:{row:02},{index},{line},{name}"
            for index, (name, values) in enumerate(RECORDINGS)
            for row, line in enumerate(format_readings(values).splitlines())
        ]
        write_file(root / "all.csv", "\n".join([f"Timestamp,recording,{header},Activity", *rows]))
        return root / "all.csv"
    for index, (name, values) in enumerate(RECORDINGS):
        payload = {"interval_ms": 10, "sensors": [{"name": n} for n in header.split(",")]}
        document = {"protected": {}, "payload": payload | {"values": values.tolist()}}
        if layout == "folders":
            write_file(root / name / f"{index}.csv", f"{header}\n{format_readings(values)}")
        elif layout == "folders from a spreadsheet":
            timed = np.column_stack([np.arange(len(values)), values[:, ::-1] if index else values])
            text = (
                format_readings(timed).replace(",", ";").replace(".", ",").replace("\n", "\r\n\r\n")
            )
            names = "AZ;AY;AX" if index else "ax;ay;az"
            write_file(
                root / "export" / name / f"{index}.CSV", f"Run {index}\nTime (s);{names}\n{text}"
            )
        elif layout == "numbered files":
            write_file(root / f"{name}_{index}.csv", format_readings(values))
        elif layout == "file per class":
            blocks = [format_readings(other) for label, other in RECORDINGS if label == name]
            write_file(root / f"{name}.csv", f"{header}\n" + "\n\n".join(blocks))
        elif layout == "json":
            write_file(root / "training" / f"{name}.{index}x.json", json.dumps(document))
        else:
            root.mkdir(exist_ok=True)
            (root / f"{index}.cbor").write_bytes(require("cbor2").dumps(document))
    if layout == "cbor":
        files = [
            {"path": f"{index}.cbor", "label": {"type": "label", "label": name}}
            for index, (name, _) in enumerate(RECORDINGS)
        ]
        write_file(root / "info.labels", json.dumps({"version": 1, "files": files}))
    return root


LAYOUTS = [
    "folders",
    "folders from a spreadsheet",
    "numbered files",
    "file per class",
    "long file",
    "json",
    "cbor",
]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("shape", [(WINDOW, 3), (3 * WINDOW,), (3, WINDOW, 1)])
def test_every_layout_gives_the_same_windows_and_splits_no_recording(tmp_path, layout, shape):
    setup = prepare(write_layout(tmp_path / "d", layout), make_model(shape), validation_split=1 / 3)
    everything = setup.training.with_rows(np.arange(12))
    windows = everything.inputs[0].read(BatchIndex(everything.rows))
    expected = np.reshape([values for _, values in RECORDINGS], (12, WINDOW, 3))
    expected = expected.swapaxes(1, 2) if shape[0] == 3 else expected
    np.testing.assert_allclose(windows, expected.reshape(windows.shape), atol=1e-6)
    assert setup.task.objectives[0].class_names == MOTIONS
    assert setup.task.read_sample_classes(everything).tolist() == [0] * 6 + [1] * 6
    assert set(setup.validation.rows // 2).isdisjoint(setup.training.rows // 2)
    assert sorted(setup.task.read_sample_classes(setup.validation)) == [0, 0, 1, 1]


def test_a_stray_empty_line_splits_no_gesture(tmp_path):
    for name in MOTIONS:
        blocks = [format_readings(make_motion(name, WINDOW, seed)) for seed in range(4)]
        blocks[1] = blocks[1].replace("\n", "\n\n", 1)
        write_file(tmp_path / f"{name}.csv", "\n\n".join(blocks))
    column = prepare(tmp_path).training.inputs[0].column
    assert [len(recording.values) for recording in column.recordings] == [WINDOW] * 8


def test_augmentation_moves_a_window_within_its_recording(tmp_path):
    for offset, name in enumerate(MOTIONS):
        ramp = np.arange(3 * WINDOW)[:, None].repeat(3, 1) + 100 * offset
        write_file(tmp_path / name / "0.csv", format_readings(ramp))
    (feed,) = prepare(tmp_path).training.inputs
    batches = [BatchIndex(np.arange(3), Augmentation(0, e, False, False, True)) for e in range(40)]
    windows = np.concatenate([feed.read(batch) for batch in batches])[..., 0]
    assert (np.diff(windows) == 1).all()
    assert (windows.min(), windows.max()) == (0, 3 * WINDOW - 1)
    assert len(np.unique(windows[:, 0])) > WINDOW


def test_a_model_remembers_its_columns_and_answers_for_each_recording(tmp_path):
    model = onert_train.new("sensor", input_size=(WINDOW, 3))
    history = model.fit(write_recordings(tmp_path / "d"), num_classes="auto", validation_split=0.25)
    assert history.after.accuracy == 1
    model = load(model.to_bytes())
    values = make_motion("wave", WINDOW, seed=50)
    shuffled = np.column_stack([values[:, 2], np.ones(WINDOW), values[:, :2]])
    write_file(tmp_path / "a.csv", f"AZ,temperature,ax,ay\n{format_readings(shuffled)}")
    write_file(tmp_path / "b.csv", f"ax,ay,az\n{format_readings(make_motion('shake', 70, 51))}")
    result = model.predict([tmp_path / "a.csv", tmp_path / "b.csv"])
    assert [answer[0].label for answer in result.answers] == ["wave", "shake"]
    np.testing.assert_allclose(
        result[0][0], run_litert(model.to_bytes(), [[values]])[0][0, 0], atol=1e-5
    )
    write_file(tmp_path / "c.csv", f"x,y,z\n{format_readings(values)}")
    with pytest.raises(DataError, match="needs ax, ay, az"):
        model.predict(tmp_path / "c.csv")

    both = np.concatenate([make_motion(name, 100, 52) for name in MOTIONS])
    timed = np.column_stack([1_700_000_000_000 + 10 * np.arange(200), both])
    write_file(tmp_path / "long.csv", f"time,ax,ay,az\n{format_readings(timed)}")
    (events,) = model.predict(tmp_path / "long.csv", timeline=True).answers
    assert [event.label for event in events] == list(MOTIONS)
    assert (events[0].start, events[1].end) == (timed[0, 0], timed[-1, 0])
    assert events[1].start == pytest.approx(timed[100, 0], abs=100)


def test_a_mean_for_each_channel_scales_a_flat_input(tmp_path):
    scaling = {"input_mean": [1, 2, 3], "input_std": [2, 2, 4]}
    setup = prepare(write_layout(tmp_path, "folders"), make_model((3 * WINDOW,)), scaling)
    (window,) = setup.training.inputs[0].read(BatchIndex(np.arange(1)))
    expected = (RECORDINGS[0][1][:WINDOW] - [1, 2, 3]) / [2, 2, 4]
    np.testing.assert_allclose(window, expected.ravel(), atol=1e-6)


def test_short_recordings_are_named_and_left_out(tmp_path):
    write_file(write_layout(tmp_path, "folders") / "wave/short.csv", "ax,ay,az\n1,2,3\n2,3,4\n")
    notes = Recorder()
    assert make_model().evaluate(tmp_path, observer=notes).samples == 12
    assert notes.said("short.csv: they are shorter than half a window")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("ax,ay\n" + "1,2\n" * 30, "2 columns of readings"),
        ("ax,ay,az\n" + "1,2,3\n" * 30 + "1,,3\n", "line 32 has an empty cell"),
        ("ax,ay,az\n" + "1,2,3\n" * 30 + "1,nan,3\n", "line 32 holds nan"),
    ],
)
@pytest.mark.parametrize("name", ["shake/00.csv", "wave/z.csv"])
def test_a_bad_file_is_named(tmp_path, name, text, message):
    write_file(write_layout(tmp_path, "folders") / name, text)
    with pytest.raises(DataError, match=f"{name[-5:]}.*{message}"):
        prepare(tmp_path)


def test_a_table_of_samples_with_too_few_columns_is_not_taken_for_a_recording(tmp_path):
    write_file(tmp_path / "t.csv", "a,b,c,label\n" + "1,2,3,x\n4,5,6,y\n" * 30)
    with pytest.raises(DataError, match="it needs 60 columns"):
        prepare(tmp_path / "t.csv", make_model((60,)))


def write_named(root, names):
    for name in names:
        write_file(root / f"{name}.csv", "ax,ay,az\n" + format_readings(RECORDINGS[0][1]))
    return root


@pytest.mark.parametrize(
    ("names", "classes"),
    [
        (["wave1", "wave2", "punch1"], ["punch", "wave"]),
        (["wave", "wave (1)", "punch"], ["punch", "wave"]),
        (["gesture1", "gesture2"], ["gesture1", "gesture2"]),
        (["export/training/wave.1", "export/training/punch.1"], ["punch", "wave"]),
        (["a/sample1", "a/sample2", "b/sample1", "b/sample2"], ["a", "b"]),
    ],
)
def test_paths_name_the_classes(tmp_path, names, classes):
    model = make_model()
    model.fit(write_named(tmp_path, names), num_classes="auto", epochs=0)
    assert model.labels == classes


@pytest.mark.parametrize(
    "names", [["gesture_1", "gesture_2", "idle"], ["al/walk", "al/run", "bo/walk", "bo/run"]]
)
def test_paths_with_two_readings_are_refused(tmp_path, names):
    with pytest.raises(DataError, match="a folder per class"):
        make_model().fit(write_named(tmp_path, names), num_classes="auto", epochs=0)


def test_a_split_never_takes_the_only_recording_of_a_class(tmp_path):
    with pytest.raises(DataError, match="no class has one to spare"):
        prepare(write_named(tmp_path, ["wave", "punch"]), validation_split=0.5)


def test_all_trials_of_a_subject_stay_on_one_side(tmp_path):
    rows = [
        f"{subject},{trial},{MOTIONS[trial % 2]},{subject},0,0"
        for subject in range(4)
        for trial in range(4)
        for _ in range(WINDOW)
    ]
    path = write_file(tmp_path / "all.csv", "\n".join(["subject,trial,label,ax,ay,az", *rows]))
    setup = prepare(path, validation_split=0.25)
    assert len(set(setup.validation.rows // 4)) == 1
    assert len(setup.validation) == 4


def test_a_flat_model_refuses_fewer_channels_than_it_learned(tmp_path):
    model = make_model((3 * WINDOW,))
    model.fit(write_recordings(tmp_path / "all"), epochs=0)
    path = write_file(tmp_path / "two.csv", "ax,ay\n" + "1,2\n" * 60)
    with pytest.raises(DataError, match="was trained on ax, ay, az"):
        model.predict(path)


def test_times_that_run_backwards_are_refused(tmp_path):
    rows = "".join(f"{99 - row},1,2,3\n" for row in range(WINDOW))
    with pytest.raises(DataError, match="run backwards"):
        make_model().predict(write_file(tmp_path / "r.csv", f"time,ax,ay,az\n{rows}"))


def test_a_timeline_does_not_slide_from_one_block_to_the_next(tmp_path):
    blocks = "\n\n".join(format_readings(values) for _, values in RECORDINGS)
    path = write_file(tmp_path / "r.csv", f"ax,ay,az\n{blocks}")
    assert len(make_model().predict(path, timeline=True).answers) == len(RECORDINGS)


def test_recordings_that_fill_a_flat_input_with_other_columns_get_a_warning(tmp_path):
    notes = Recorder()
    make_model((120,)).fit(write_recordings(tmp_path), epochs=0, observer=notes)
    assert notes.said("would fill the model's input with 2 columns")
