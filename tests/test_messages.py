"""Each message to the user is a string with a severity."""

import pickle

import numpy as np

from onert_train import Data, Settings
from onert_train.messages import Message, Notifier
from tests.builders.trained_classifiers import blob_model
from tests.support import Recorder, blobs


def test_info_and_warn_set_the_severity():
    messages = []
    notifier = Notifier(messages.append)
    notifier.info("All is well.")
    notifier.warn("the loss rose.")
    assert messages == ["All is well.", "Warning: the loss rose."]
    assert [message.severity for message in messages] == ["info", "warning"]


def test_the_severity_does_not_depend_on_the_text():
    messages = []
    Notifier(messages.append).info("Warning: this is a class name.")
    assert messages[0].severity == "info"


def test_a_topic_is_added_to_the_text_and_keeps_the_severity():
    messages = []
    notifier = Notifier(messages.append).about("the teacher")
    notifier.info("3 classes.")
    notifier.warn("no labels.")
    assert messages == ["For the teacher: 3 classes.", "Warning: for the teacher: no labels."]
    assert [message.severity for message in messages] == ["info", "warning"]


def test_a_pickled_message_keeps_its_severity():
    assert pickle.loads(pickle.dumps(Message("Warning: x", "warning"))).severity == "warning"


def test_an_observer_receives_the_severity_of_each_note():
    x, y = blobs()
    recorder = Recorder()
    data = Data(x, np.array(["a", "b", "c"])[y])
    blob_model().fit(data, Settings(epochs=2, learning_rate=3), recorder)
    assert [note.severity for note in recorder.notes if note.startswith("Classes")] == ["info"]
    assert [note.severity for note in recorder.notes if "is worse" in note] == ["warning"]
