"""Messages to the user, each with a severity."""

from collections.abc import Callable
from typing import Literal, Self

Severity = Literal["info", "warning"]


class Message(str):
    """A sentence for the user. The text of a warning begins with "Warning: "."""

    severity: Severity

    def __new__(cls, text: str, severity: Severity = "info") -> Self:
        message = super().__new__(cls, text)
        message.severity = severity
        return message


class Notifier:
    """Sends messages to a function such as `Observer.on_note`, or drops them if it has none."""

    def __init__(self, deliver: Callable[[Message], None] | None = None, topic: str = "") -> None:
        self._deliver = deliver
        self._topic = topic

    def info(self, text: str) -> None:
        if self._topic:
            text = f"For {self._topic}: {text}"
        if self._deliver:
            self._deliver(Message(text, "info"))

    def warn(self, text: str) -> None:
        """Send a warning. `text` follows "Warning: ", so it begins in lower case."""
        if self._topic:
            text = f"for {self._topic}: {text}"
        if self._deliver:
            self._deliver(Message(f"Warning: {text}", "warning"))

    def about(self, topic: str) -> "Notifier":
        """Return a notifier whose messages name what they are about, such as "the teacher"."""
        return Notifier(self._deliver, topic)


SILENT = Notifier()
"""The notifier for work whose messages are reported elsewhere."""
