"""`--max-size` and `--max-arena`: checks a model against them, and says what is within reach."""

from collections.abc import Iterator
from contextlib import suppress

from ...analysis.costs import Costs
from ...data.image.column import has_images
from ...errors import BudgetError, ModelError
from ...machine import format_size
from ...settings import Settings
from ...tasks.base import TaskContext
from ...transforms.structure.editing import fold_shape_operators
from ...transforms.structure.input_size import get_input_size, with_input_size
from .prune import MeasureCosts, Pruner

_SIZE_STEP = 32  # Most image models halve their input five times.
_SMALL_SIZE_STEP = 8
_MIN_SUGGESTED_SIDE = 16


def list_missed_budgets(costs: Costs, settings: Settings) -> list[str]:
    """Return a phrase for each budget that these costs exceed."""
    budgets = [
        ("a size", costs.size, "--max-size", settings.max_size),
        ("an arena", costs.arena, "--max-arena", settings.max_arena),
    ]
    return [
        f"{noun} of {format_size(value)}, above {flag} {format_size(budget)}"
        for noun, value, flag, budget in budgets
        if budget and value > budget
    ]


def require_reachable_budgets(context: TaskContext, measure: MeasureCosts) -> None:
    """Raise `BudgetError` if the model misses a budget even with the fewest channels."""
    settings = context.settings
    missed = list_missed_budgets(measure(Pruner(context).make_smallest()), settings)
    if not missed:
        return
    advice = []
    if not settings.quantize and not any(t.quantization for t in context.state.graph.tensors):
        advice.append("--quantize int8 --io-type int8 needs about a quarter of that")
    advice += _suggest_input_sizes(context, measure)
    raise BudgetError(
        f"even pruned as far as it goes, {context.state.name} would have {' and '.join(missed)}. "
        f"{'; '.join(advice) or 'It takes a larger budget or a smaller model'}"
    )


def _suggest_input_sizes(context: TaskContext, measure: MeasureCosts) -> list[str]:
    """Name the largest input size that fits with pruning, and the largest that fits without."""
    suggestions: list[str] = []
    for height, width in _list_smaller_sizes(context):
        with suppress(ModelError):
            state = with_input_size(context.state, (height, width))
            flag = f"--input-size {height}" if height == width else f"--input-size {height}x{width}"
            if not list_missed_budgets(measure(state), context.settings):
                return [*suggestions, f"{flag} fits without pruning"]
            if not suggestions:
                smallest = Pruner(context.with_state(fold_shape_operators(state))).make_smallest()
                if not list_missed_budgets(measure(smallest), context.settings):
                    suggestions.append(f"{flag} fits with pruning")
    return suggestions


def _list_smaller_sizes(context: TaskContext) -> Iterator[tuple[int, int]]:
    """Yield ever smaller sizes of about the input's aspect ratio."""
    size = get_input_size(context.state)
    # Quantizing reads the data, and only image files can be read at another size.
    if size is None or (context.settings.quantize and not has_images(context.dataset.inputs)):
        return
    step = _SIZE_STEP if min(size) > 2 * _SIZE_STEP else _SMALL_SIZE_STEP
    for side in range((min(size) - 1) // step * step, _MIN_SUGGESTED_SIDE - 1, -step):
        height, width = (round(length * side / min(size) / step) * step for length in size)
        yield height, width
