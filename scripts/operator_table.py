"""Regenerates the table in docs/operators.md from the operator registry."""

from pathlib import Path

from onert_train.graph.ops import OP_DEFS
from onert_train.graph.ops.control_flow import COPY, STATE
from onert_train.graph.ops.external import EXTERNAL

PAGE = Path(__file__).resolve().parents[1] / "docs/operators.md"
HEADER = (
    "| Operator | Display name | Gradient | Static inputs | Trainable constants "
    "|\n|---|---|---|---|---|\n"
)


def current_page() -> str:
    """Return the page with its prose unchanged and its table up to date."""
    rows = []
    internal = COPY, STATE, EXTERNAL
    file_ops = {kind: op_def for kind, op_def in OP_DEFS.items() if kind not in internal}
    for kind, op_def in sorted(file_ops.items(), key=lambda entry: (entry[1].is_custom, entry[0])):
        roles = dict.fromkeys(role.value for _, role in sorted(op_def.roles.items()))
        cells = (
            f"`{kind}`",
            "custom" if op_def.is_custom else op_def.name,
            "yes" if op_def.gradient else "no",
            ", ".join(map(str, op_def.static)),
            ", ".join(roles),
        )
        rows.append(f"| {' | '.join(cells)} |\n")
    return PAGE.read_text().partition(HEADER)[0] + HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(current_page())
