"""How messages are printed."""

from onert_train.console.screen import Screen
from onert_train.messages import Notifier


def test_a_warning_wraps_between_words_and_is_repeated_once(capsys, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", "1")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("NO_COLOR", "1")
    screen = Screen()
    screen.console.width = 40
    words = [
        "these",
        "words",
        "are",
        "far",
        "too",
        "many",
        "for",
        "one",
        "line",
        "of",
        "a",
        "narrow",
        "terminal",
    ]
    for _ in range(2):
        Notifier(screen.note).warn(" ".join(words))
    capsys.readouterr()
    screen.repeat_warnings()
    out = capsys.readouterr().out
    assert out.split() == ["Warning:", *words]
    assert max(map(len, out.splitlines())) <= 40
