"""Rules of the design that the import contracts in pyproject.toml cannot express."""

import ast
import tomllib
from typing import get_args

from onert_train.settings import LossName
from onert_train.tasks.losses.builtin import LOSSES
from onert_train.tasks.registry import get_task, list_task_names
from tests.support import ROOT

PACKAGE = ROOT / "onert_train"
MODULES = {
    path.relative_to(PACKAGE).as_posix(): ast.parse(path.read_text(encoding="utf-8"))
    for path in PACKAGE.rglob("*.py")
}
NAMED_TUPLE_METHODS = {"_replace", "_fields", "_asdict"}


def list_attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def find_foreign_private_attributes(module):
    """Return the private attributes that are used outside the class that defines them."""
    foreign = []
    for statement in module.body:
        attributes = list_attributes(statement)
        defined = set(NAMED_TUPLE_METHODS)
        if isinstance(statement, ast.ClassDef):
            defined |= {a.attr for a in attributes if ast.unparse(a.value) in ("self", "cls")}
            defined |= {node.name for node in statement.body if isinstance(node, ast.FunctionDef)}
        for attribute in attributes:
            is_private = attribute.attr.startswith("_") and not attribute.attr.endswith("__")
            if is_private and attribute.attr not in defined:
                foreign.append(ast.unparse(attribute))
    return foreign


def test_a_function_beside_a_class_may_not_read_its_private_attributes():
    module = ast.parse("class A:\n    def f(self): self._x = 1\ndef get_x(a): return a._x")
    assert find_foreign_private_attributes(module) == ["a._x"]


def test_private_attributes_are_used_only_by_their_class():
    violations = {name: find_foreign_private_attributes(tree) for name, tree in MODULES.items()}
    assert {name: uses for name, uses in violations.items() if uses} == {}


def find_modules_with_strings(strings):
    return {
        name
        for name, tree in MODULES.items()
        if any(isinstance(node, ast.Constant) and node.value in strings for node in ast.walk(tree))
    }


def get_package(task_name):
    return type(get_task(task_name)).__module__.rpartition(".")[0]


def test_a_task_is_named_only_in_its_package_and_the_registry():
    for task_name in list_task_names():
        folder = get_package(task_name).removeprefix("onert_train.").replace(".", "/") + "/"
        outside = {m for m in find_modules_with_strings({task_name}) if not m.startswith(folder)}
        # Ultralytics' metadata and COCO's JSON use some of the same words.
        formats = {"circle/ultralytics.py", "data/image/formats/coco.py", "console/label_files.py"}
        assert outside - formats == {"tasks/registry.py"}, task_name


def test_the_import_contract_covers_every_task():
    configuration = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    contracts = {c["name"]: c for c in configuration["tool"]["importlinter"]["contracts"]}
    protected = contracts["A task's package is private"]["protected_modules"]
    assert set(protected) == set(map(get_package, list_task_names()))


def test_a_loss_is_named_only_by_the_settings_the_tasks_and_upstreams_formats():
    allowed = ("settings.py", "tasks/", "upstream/", "circle/training_info.py")
    naming = find_modules_with_strings(set(LOSSES) - {"cosine"})  # That is a schedule too.
    assert {name for name in naming if not name.startswith(allowed)} == set()
    assert list(get_args(LossName)) == list(LOSSES)


def test_every_module_says_what_it_is_for():
    assert [name for name, tree in MODULES.items() if not ast.get_docstring(tree)] == []
