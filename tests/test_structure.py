"""Rules of the design that the import layers cannot express."""

import ast
from typing import get_args

from onert_train.settings import LossName
from onert_train.tasks.losses import LOSSES
from tests.support import ROOT

PACKAGE = ROOT / "onert_train"
MODULES = {
    path.relative_to(PACKAGE).as_posix(): list(ast.walk(ast.parse(path.read_text())))
    for path in PACKAGE.rglob("*.py")
}


def test_no_module_reads_anothers_private_fields():
    for name, nodes in MODULES.items():
        attributes = [node for node in nodes if isinstance(node, ast.Attribute)]
        own = {node.attr for node in attributes if ast.unparse(node.value) in ("self", "cls")}
        own |= {node.name for node in nodes if isinstance(node, ast.FunctionDef)}
        private = {a.attr for a in attributes if a.attr[0] == "_" and not a.attr.endswith("__")}
        assert private - own <= {"_replace", "_fields", "_asdict"}, name


def test_no_chain_reaches_through_one_core_type_into_another():
    core = {"state", "learner", "executable", "task", "source", "recipe", "engine", "weights"}
    for name, nodes in MODULES.items():
        for node in nodes:
            if isinstance(node, ast.Attribute) and "(" not in (chain := ast.unparse(node.value)):
                links = [link.lstrip("_") for link in chain.split(".")]
                assert len(core.intersection(links)) < 2, f"{name}: {ast.unparse(node)}"


def test_a_loss_is_named_only_where_losses_are_defined_and_chosen():
    naming = {
        name
        for name, nodes in MODULES.items()
        if any(
            isinstance(node, ast.Constant) and node.value in {*LOSSES} - {"cosine"}
            for node in nodes
        )
    }
    chosen_in = {
        "tasks/classify.py",
        "tasks/regress.py",
        "tasks/teaching/pairing.py",
        "upstream/losses.py",
    }
    stored_in = "circle/training_info.py"  # The circle+ format has codes for three of them.
    naming -= {"tasks/figures.py"}  # `mae` is a metric too.
    assert naming == {"settings.py", "tasks/losses.py", stored_in, *chosen_in}
    assert list(get_args(LossName)) == list(LOSSES)
