"""Facts about operators are declared with the operators in graph/ops/, and nowhere else."""

import ast
from pathlib import Path

import pytest

import onert_train
from onert_train.circle.schema import OPERATOR_NAMES
from onert_train.graph.ops import OP_DEFS
from onert_train.graph.ops.linear import WeightedLayer

PACKAGE = Path(onert_train.__file__).parent
EXEMPT = {"CUSTOM"}  # The compiler names this one to report an unknown custom operator.
OP_NAMES = {*OP_DEFS, *OPERATOR_NAMES.values()} - EXEMPT


@pytest.mark.parametrize("folder", ["analysis", "transforms", "compiler"])
def test_no_operator_name_is_hard_coded(folder: str) -> None:
    paths = sorted((PACKAGE / folder).rglob("*.py"))
    assert paths
    named = [
        f"{path.name}:{node.lineno} {node.value}"
        for path in paths
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Constant) and node.value in OP_NAMES
    ]
    assert not named, "give these operators a trait in graph/ops/ instead"


def test_declared_roles_match_the_slots_of_layer_classes() -> None:
    for kind, op_def in OP_DEFS.items():
        if op_def.is_a(WeightedLayer):
            layer = op_def.build
            assert op_def.layer_slots == (layer.data_slot, layer.weight_slot, layer.bias_slot), kind
