"""The library's `ProgressBar` during `fit`, in a terminal and in a notebook."""

import sys
from types import SimpleNamespace

import onert_train
from onert_train import Data, Settings
from tests.support import blobs, mlp


def test_the_progress_bar_updates_one_display_in_a_notebook(monkeypatch, capsys):
    bar = onert_train.ProgressBar()
    mlp().fit(Data(*blobs()), Settings(epochs=2, validation_split=0.2), bar)
    out = capsys.readouterr().out
    assert "Epoch 2: loss" in out
    assert "validation accuracy" in out

    displayed = []

    def display(html, display_id):
        displayed.append(html)
        return SimpleNamespace(update=displayed.append)

    monkeypatch.setitem(sys.modules, "IPython.display", SimpleNamespace(display=display, HTML=str))
    bar._view.screen.console.is_jupyter = True
    for done in range(1, 101):
        bar.on_progress("<b>", done, 100)
    assert len(displayed) < 10
    assert displayed[-1].startswith('&lt;b&gt; <progress value="100" max="100">')
