"""Compiles a model for Arm's Ethos-U NPU with Vela, and reads what Vela made of it."""

import csv
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

from ...errors import import_extra
from ...graph.ir import Operation
from ...graph.ops import op_display_name
from ...state import ModelState

TITLE = "Ethos-U55-128 at 500 MHz"
_VELA_OPTIONS = {
    "--accelerator-config": "ethos-u55-128",
    "--config": "Arm/vela.ini",
    "--system-config": "Ethos_U55_High_End_Embedded",
    "--memory-mode": "Shared_Sram",
    "--optimise": "Size",  # The default spends all the SRAM that it can on speed.
}
_NPU_OPERATOR = "ethos-u"


class VelaResult(NamedTuple):
    """The estimates of Vela, and the operators that it leaves to the CPU."""

    error: str | None = None
    size: int | None = None  # Of the compiled file.
    arena: int | None = None
    latency: float | None = None  # Of the part on the NPU, in seconds.
    cpu_operators: tuple[str, ...] = ()


def compile_with_vela(path: Path) -> VelaResult:
    """Compile a TFLite file. The results are written beside it."""
    import_extra("ethosu.vela", "device", "--target ethos-u")
    folder = path.parent / "vela"
    options = [word for pair in _VELA_OPTIONS.items() for word in pair]
    process = subprocess.run(
        [sys.executable, "-m", "ethosu.vela", path, "--output-dir", folder, *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        check=False,
    )
    compiled_path = folder / f"{path.stem}_vela.tflite"
    summaries = list(folder.glob("*_summary_*.csv"))
    if process.returncode or not (compiled_path.exists() and summaries):
        return VelaResult(error=(process.stdout.strip().splitlines() or ["Vela failed"])[-1])
    with summaries[0].open(encoding="utf-8", newline="") as file:
        summary = next(csv.DictReader(file))
    compiled = ModelState.open(compiled_path.name, compiled_path.read_bytes()).file
    on_cpu = [op for op in compiled.subgraphs[0].operations if not is_on_npu(op)]
    uses_npu = len(on_cpu) < len(compiled.subgraphs[0].operations)
    return VelaResult(
        size=len(compiled.data),
        arena=round(float(summary["sram_memory_used"]) * 1024) if uses_npu else None,
        latency=float(summary["inference_time"]) if uses_npu else None,
        cpu_operators=tuple(map(op_display_name, on_cpu)),
    )


def is_on_npu(operation: Operation) -> bool:
    return operation.options.get("code") == _NPU_OPERATOR
