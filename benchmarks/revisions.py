"""Check that the working tree writes the same results as a git revision.

A change that only restructures the code must pass. Each case of `revision_cases` runs in both
versions, and the files that it writes are compared: models and predictions byte for byte, JSON
without its times and messages. A training case is also resumed in the working tree from a
checkpoint that the revision wrote. This needs a system with `fork`, and the `dev` extra.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from .common import ROOT
from .revision_cases import CASES, CHECKPOINTS, Case, Step

CONSOLE = "console.txt"  # What a case printed. It is shown after a failure, and never compared.
DEFINITION = "definition.txt"  # Marks a cached result as complete, and says which steps made it.
IGNORED_KEYS = {"ms_per_step", "seconds", "checkpoint_dir", "reason"}
MAX_DIFFERENCES_SHOWN = 6
SLOW_IMPORTS = (
    "click",
    "rich.console",
    "rich.progress",
    "rich.table",
    "PIL.Image",
    "tokenizers",
    "jinja2",
)


def run_forked(function: Callable[..., object], *arguments: object) -> bool:
    """Call `function` in a child process, and return whether it succeeded."""
    process = multiprocessing.get_context("fork").Process(target=function, args=arguments)
    process.start()
    process.join()
    return process.exitcode == 0


def import_package(checkout: Path) -> None:
    """Import onert_train from `checkout`, so that the steps forked afterwards start at once."""
    sys.path.insert(0, str(checkout))
    package = importlib.import_module("onert_train")
    if not Path(str(package.__file__)).is_relative_to(checkout):
        sys.exit(f"onert_train was imported from {package.__file__}, not from {checkout}")
    for name in package.__all__:
        getattr(package, name)
    for name in SLOW_IMPORTS:
        importlib.import_module(name)


def run_step(step: Step, folder: Path) -> None:
    """Run a function or a command line in `folder`. A command may end in `> FILE`."""
    os.chdir(folder)
    with Path(CONSOLE).open("a") as console:
        os.dup2(console.fileno(), sys.stdout.fileno())
        os.dup2(console.fileno(), sys.stderr.fileno())
    if callable(step):
        step()
        return
    print(f"$ onert-train {step}", flush=True)
    command, _, stdout_name = step.partition(" > ")
    if stdout_name:
        with Path(stdout_name).open("w") as stdout:
            os.dup2(stdout.fileno(), sys.stdout.fileno())
    sys.argv = ["onert-train", *shlex.split(command)]
    runpy.run_module("onert_train", run_name="__main__")


def run_steps(steps: list[Step], folder: Path) -> list[str]:
    """Run the steps in order, each in a new process. Return the console's last lines on failure."""
    for step in steps:
        if not run_forked(run_step, step, folder):
            lines = (folder / CONSOLE).read_text().splitlines()
            return ["a step failed:", *lines[-MAX_DIFFERENCES_SHOWN + 1 :]]
    return []


def make_case_folder(folder: Path, inputs: Path) -> Path:
    """Create an empty folder in which `in/` leads to the inputs, so that reported paths agree."""
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    (folder / "in").symlink_to(inputs)
    return folder


def read_result(path: Path) -> Any:
    """Return what is compared of a file: parsed JSON, the members of an .npz, or else its bytes."""
    if path.suffix == ".json":
        return json.loads(path.read_text())
    if path.suffix == ".jsonl":
        return [json.loads(line) for line in path.read_text().splitlines()]
    if path.suffix == ".npz":  # A zip file also stores the time.
        with zipfile.ZipFile(path) as archive:
            return {name: archive.read(name) for name in archive.namelist()}
    return path.read_bytes()


def read_results(folder: Path) -> dict[str, Any]:
    paths = [path for path in sorted(folder.iterdir()) if path.is_file()]
    return {p.name: read_result(p) for p in paths if p.name not in (CONSOLE, DEFINITION)}


def find_differences(expected: Any, actual: Any, where: str = "") -> Iterator[str]:
    """Yield a line for each place where two nested values differ."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        for key in {**expected, **actual}:
            if key in IGNORED_KEYS:
                continue
            if key not in actual:
                yield f"{where}/{key} is missing"
            elif key not in expected:
                yield f"{where}/{key} is new"
            else:
                yield from find_differences(expected[key], actual[key], f"{where}/{key}")
    elif isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            yield f"{where} has {len(actual)} items, not {len(expected)}"
        for index, pair in enumerate(zip(expected, actual, strict=False)):
            yield from find_differences(*pair, f"{where}[{index}]")
    elif isinstance(expected, bytes):
        if expected != actual:
            yield f"{where} has other bytes"
    elif isinstance(expected, str) and " " in expected:  # Prose may be reworded, but not numbers.
        if re.findall(r"\d+", expected) != re.findall(r"\d+", str(actual)):
            yield f"{where} is {actual!r}, not {expected!r}"
    elif repr(expected) != repr(actual):  # By their text, so that NaN equals NaN.
        yield f"{where} is {actual!r:.60}, not {expected!r:.60}"


def build_inputs(inputs: Path) -> None:
    importlib.import_module(".revision_inputs", __package__).write_inputs(inputs)


def resume(case: Case, checkpoints: Path, folder: Path) -> list[str]:
    """Run the case's first step in `folder`, from the next-to-last of these checkpoints.

    The log shows whether it did resume, since it holds only the steps after the checkpoint.
    """
    shutil.copytree(checkpoints, folder / CHECKPOINTS)
    paths = sorted((folder / CHECKPOINTS).glob("*.otc"))
    if len(paths) > 1:
        paths[-1].unlink()
    return run_steps(case.steps(with_checkpoints=True)[:1], folder)


def record_revision(checkout: Path, names: list[str], cache: Path) -> None:
    """Run the cases whose results are not in the cache yet, with the code in `checkout`."""
    import_package(checkout)
    for name in names:
        case = CASES[name]
        definition = cache / "fresh" / name / DEFINITION
        if definition.exists() and definition.read_text() == case.definition():
            continue
        print(f"{name}: running in the revision", flush=True)
        fresh = make_case_folder(cache / "fresh" / name, cache / "inputs")
        failure = run_steps(case.steps(with_checkpoints=True), fresh)
        if case.resumes and not failure:
            resumed = make_case_folder(cache / "resumed" / name, cache / "inputs")
            failure = resume(case, fresh / CHECKPOINTS, resumed)
        if failure:
            print(*failure, sep="\n    ", flush=True)
        else:
            definition.write_text(case.definition())


def compare_folders(expected: Path, actual: Path) -> list[str]:
    return list(find_differences(read_results(expected), read_results(actual), actual.parent.name))


def check_case(name: str, cache: Path, scratch: Path) -> list[str]:
    """Run one case in the working tree, and return how it differs from the revision."""
    case = CASES[name]
    reference = cache / "fresh" / name
    if not (reference / DEFINITION).exists():
        return ["it failed in the revision"]
    folder = make_case_folder(scratch / "fresh" / name, cache / "inputs")
    failure = run_steps(case.steps(with_checkpoints=False), folder)
    problems = failure or compare_folders(reference, folder)
    if problems or not case.resumes:
        return problems
    folder = make_case_folder(scratch / "resumed" / name, cache / "inputs")
    failure = resume(case, reference / CHECKPOINTS, folder)
    return failure or compare_folders(cache / "resumed" / name, folder)


def check_working_tree(names: list[str], cache: Path, scratch: Path, stop_early: bool) -> None:
    """Print a verdict for each case, and exit with status 1 if any differs."""
    import_package(ROOT)
    failed = []
    for name in names:
        start = time.monotonic()
        problems = check_case(name, cache, scratch)
        verdict = f"{name}: {'DIFFERS' if problems else 'same'} ({time.monotonic() - start:.1f} s)"
        print(verdict, *problems[:MAX_DIFFERENCES_SHOWN], sep="\n    ", flush=True)
        if problems:
            failed.append(name)
            if stop_early:
                break
    if failed:
        sys.exit(f"These cases differ: {' '.join(failed)}")
    print(f"All {len(names)} cases are the same.")


def git(*arguments: object, folder: Path = ROOT) -> str:
    command = ["git", "-C", str(folder), *map(str, arguments)]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def install_revision(commit: str, folder: Path) -> None:
    """Build the package as of a commit, with its C extension, and install it into `folder`."""
    with tempfile.TemporaryDirectory() as temporary:
        archive = Path(temporary, "source.zip")
        source = Path(temporary, "source")
        git("archive", "--output", archive, commit)
        shutil.unpack_archive(archive, source)
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
        subprocess.run([*pip, "--target", folder, source], check=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=["*"], help="parts of names, or shell patterns (all cases)")
    add("--revision", default="HEAD", help="the git revision to compare with (HEAD)")
    add("--checkout", type=Path, help="use this checkout, with its extension built, instead")
    add("--cache", type=Path, help="keep the inputs and the revision's results in this folder")
    add("--keep", type=Path, help="keep the working tree's results in this folder")
    add("-x", "--exit-first", action="store_true", help="stop at the first case that differs")
    add("--list", action="store_true", help="show the cases and their steps")
    return parser.parse_args()


def main() -> None:
    arguments = parse_arguments()
    names = [n for n in CASES if any(fnmatchcase(n, f"*{part}*") for part in arguments.cases)]
    if not names:
        sys.exit("No case has such a name; see --list.")
    if arguments.list:
        for name in names:
            print(name, *CASES[name].definition().splitlines(), sep="\n    ")
        return
    if arguments.checkout:
        commit = git("rev-parse", "HEAD", folder=arguments.checkout)
    else:
        commit = git("rev-parse", f"{arguments.revision}^{{commit}}")
    with tempfile.TemporaryDirectory() as temporary_name:
        temporary = Path(temporary_name)
        cache = (arguments.cache or temporary).resolve() / commit[:12]
        cache.mkdir(parents=True, exist_ok=True)
        checkout = (arguments.checkout or cache / "checkout").resolve()
        if not checkout.exists():
            install_revision(commit, checkout)
        has_inputs = (cache / "inputs" / DEFINITION).exists()
        if not has_inputs and not run_forked(build_inputs, cache / "inputs"):
            sys.exit("The inputs could not be built.")
        (cache / "inputs" / DEFINITION).touch()
        if not run_forked(record_revision, checkout, names, cache):
            sys.exit(1)
        scratch = (arguments.keep or temporary).resolve()
        if not run_forked(check_working_tree, names, cache, scratch, arguments.exit_first):
            sys.exit(1)


if __name__ == "__main__":
    main()
