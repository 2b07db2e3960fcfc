"""`--plot`."""

import warnings

import numpy as np

from onert_train.console.gallery import make_colour
from tests.support import blobs, cnn, require


def test_letters_that_the_font_lacks_get_one_note_and_no_python_warning(cli, project):
    require("matplotlib")
    x, y = blobs()
    np.savez("named.npz", x=x, y=np.array(["猫", "狗", "鸟"])[y])
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        out = cli("eval", "m.tflite", "--data", "named.npz", "--plot", "p.png").out
    assert out.count("font lacks") == 1
    assert (project / "p.png").exists()


def test_a_classifiers_mistakes_are_drawn_with_their_whole_labels(cli, tmp_path):
    require("matplotlib")
    x, y = blobs(30, (12, 12, 3))
    names = np.array(["a class with a very long name", "$b$", "c"])
    np.savez("d.npz", x=x, y=names[y], val_x=x[:6], val_y=names[(y[:6] + 1) % 3])
    cnn().save("m.tflite")
    cli("m.tflite", "--data", "d.npz", "--allow-worse", "-o", "new.tflite", "--plot", "fit.svg")
    cli("eval", "new.tflite", "--data", "d.npz", "--plot", "eval.svg")
    for name in "fit.svg", "eval.svg":
        drawing = (tmp_path / name).read_text(encoding="utf-8")
        assert "Mistakes, the worst first" in drawing
        assert "true: $b$" in drawing


def test_many_labels_get_distinct_colours():
    require("matplotlib")
    colours = np.array([make_colour(number) for number in range(40)])
    distances = np.linalg.norm(colours[:, None] - colours, axis=2) + np.eye(40)
    assert distances.min() > 0.08
