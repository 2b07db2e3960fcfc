"""Makes .venv, installs this checkout into it, and runs programs there."""

import os
import subprocess
import sys
import venv
import zlib
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
VENV = ROOT / ".venv"
PYTHON = VENV / ("Scripts/python.exe" if os.name == "nt" else "bin/python")


def run(*arguments):
    """Run the environment's Python in the checkout. Exit with its status if it fails."""
    if status := subprocess.run([PYTHON, *arguments], cwd=ROOT, check=False).returncode:
        sys.exit(status)


def install(extras=""):
    """Install the checkout. That compiles the C kernels, so it is skipped if nothing changed."""
    if not PYTHON.exists():
        venv.create(VENV, with_pip=True, symlinks=os.name != "nt")
    kernels = ROOT / "onert_train/kernels"
    stamp = VENV / "installed"
    sources = ROOT / "pyproject.toml", ROOT / "setup.py", *sorted(kernels.rglob("*.[ch]"))
    fingerprint = f"{zlib.crc32(b''.join(path.read_bytes() for path in sources))} {extras}"
    # By prefix, so that an installation with extras also serves a call without them.
    is_current = stamp.exists() and stamp.read_text().startswith(fingerprint)
    if not is_current or not any(kernels.glob("_native*")):
        run("-m", "pip", "install", "--quiet", "--editable", f".[{extras}]" if extras else ".")
        stamp.write_text(fingerprint)
    # pip writes no bytecode for an editable install, nor do runs under PYTHONDONTWRITEBYTECODE.
    run("-m", "compileall", "-q", "onert_train")
