"""Makes .venv, installs this checkout into it, and runs programs there."""

import os
import subprocess
import sys
import venv
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
FOLDER = ROOT / ".venv"
PYTHON = FOLDER / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*arguments):
    """Ends this script if the program fails."""
    if status := subprocess.run([PYTHON, *arguments], cwd=ROOT, check=False).returncode:
        sys.exit(status)


def install(extras=""):
    """Installing compiles the C loops, so it is left out until something has changed."""
    if not PYTHON.exists():
        venv.create(FOLDER, with_pip=True, symlinks=os.name != "nt")
    kernels, stamp = ROOT / "onert_train/kernels", FOLDER / "installed"
    sources = ROOT / "pyproject.toml", ROOT / "setup.py", *sorted(kernels.rglob("*.[ch]"))
    state = f"{zlib.crc32(b''.join(path.read_bytes() for path in sources))} {extras}"
    if not (
        stamp.exists() and stamp.read_text().startswith(state) and any(kernels.glob("_native*"))
    ):
        run("-m", "pip", "install", "--quiet", "--editable", f".[{extras}]" if extras else ".")
        stamp.write_text(state)
    # pip leaves an editable checkout uncompiled, as each run does under PYTHONDONTWRITEBYTECODE.
    run("-m", "compileall", "-q", "onert_train")
