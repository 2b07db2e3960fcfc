"""Which result of the teacher's each of the model's is to match, and by which loss."""

from collections.abc import Sequence
from typing import NamedTuple

from ...circle.description import has_names
from ...data.columns import Notify, silent
from ...data.given import Data
from ...data.ports import squeezed
from ...data.targets import Classes, last_axis
from ...edits.detectors import find_detector
from ...edits.reach import decision_at
from ...edits.twins import layers_of
from ...errors import SettingsError
from ...graph.ir import show
from ...kernels.arrays import Shape
from ...settings import OTHER_OUTPUTS, Settings, by_output
from ...state import ModelState
from ..endings import Squash
from ..labels import Labelling
from ..losses import squash_of
from ..naming import listing, places_of
from ..objective import Output
from ..outputs import learning_places
from .imitation import ImitationLoss

_TEMPERATURE = 2


def places_in(state: ModelState, loss_at: Sequence[str]) -> list[int]:
    """The tensors that say all that the model knows, and have a gradient."""
    if not loss_at and (detector := find_detector(state)):
        return [detector.scores, detector.boxes]
    places, graph = learning_places(state, loss_at, Data(()), True, silent), state.graph
    return [i for i in places if graph.tensors[i].is_real or decision_at(graph, i)] or places


def features_of(state: ModelState) -> int:
    """What the last layer reads."""
    return list(layers_of(state.graph))[-1].data


class Pair(NamedTuple):
    own: Output
    theirs: Output
    shape: Shape  # Of the teacher's result for a sample, at the size of the model's.
    classes: Sequence[int] = ()  # The model's for each of the teacher's, if they differ.


def _pair(own: Output, theirs: Output) -> Pair | None:
    ours, given = own.port.sample_shape, theirs.port.sample_shape
    classes, names = list[int](), theirs.labels
    is_named = has_names(own.labels) and has_names(names) and list(own.labels) != list(names)
    if is_named and (len(own.labels), len(names)) == (*ours[-1:], *given[-1:]):
        places = places_of(names, own.labels)
        if len(places) == len(set(names)):
            classes = [places[name] for name in names]
        elif places or len(names) != len(own.labels):
            return None
    elif own.labels and list(own.labels[: len(names)]) == list(names) and ours[-1:] > given[-1:]:
        classes = list(range(given[-1])) if len(squeezed(ours)) == 1 and names else []
    shape = (*ours[:-1], len(classes)) if classes else ours
    fits = squeezed(given) == squeezed(shape) or _are_maps(own, given, shape)
    return Pair(own, theirs, shape, classes) if fits else None


def _are_maps(own: Output, given: Shape, wanted: Shape) -> bool:
    """Of the same channels, at two sizes."""
    axis = 0 if own.ending.classes and own.ending.classes.inner > 1 else 2
    return len(given) == len(wanted) == 3 and given[axis] == wanted[axis]


def paired(outputs: Sequence[Output], offered: Sequence[Output]) -> list[Pair]:
    """By name where that fits, and else in order."""
    free, pairs = list(offered), list[Pair]()
    for by_name in True, False:
        for own in outputs:
            named = (o for o in free if not by_name or o.port.name == own.port.name)
            pair = next(filter(None, (_pair(own, other) for other in named)), None)
            if pair and not any(earlier.own is own for earlier in pairs):
                free = [other for other in free if other is not pair.theirs]
                pairs.append(pair)
    return pairs


def described(outputs: Sequence[Output]) -> str:
    def names(output: Output) -> str:
        return f" ({listing(output.labels[:5])}, ...)" * has_names(output.labels)

    return " and ".join(f"'{o.port.name}' {show(o.port.sample_shape)}{names(o)}" for o in outputs)


def loss_for(
    pair: Pair, settings: Settings, learned: tuple[Squash | None, Classes] | None, notify: Notify
) -> ImitationLoss:
    """`learned` is how the labels' loss reads this output, if there is one."""
    own, theirs = pair.own, pair.theirs
    if (
        has_names(own.labels)
        and has_names(theirs.labels)
        and not places_of(theirs.labels, own.labels)
    ):
        notify(
            f"Warning: the teacher has other names for its classes ({listing(theirs.labels[:5])}, "
            "...). They are taken in their order."
        )
    squash = own.ending.squash or theirs.ending.squash or (learned and learned[0])
    squash = squash or ("softmax" if settings.task in ("classify", "segment") else None)
    classes = own.ending.classes or (learned and learned[1]) or last_axis(own.port.step_shape)
    classes = Classes(len(pair.classes)) if pair.classes else classes
    chosen = None if learned else by_output(settings.loss).get(OTHER_OUTPUTS)
    if callable(chosen):
        raise SettingsError("a loss function needs targets; a teacher takes the built-in losses")
    name = chosen or ("kl" if squash else "mse")
    form = squash_of(name, "logistic" if classes.size == 1 else squash or "softmax")
    is_exclusive = classes.size > 1 and (form or squash) != "logistic"
    labelling = Labelling(classes, is_exclusive)
    temperature = _TEMPERATURE if form == "softmax" else 1
    return ImitationLoss(name, labelling, form, classes=pair.classes, temperature=temperature)
