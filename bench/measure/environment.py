"""The hardware, versions and seed that a result belongs to."""

import datetime
import importlib.metadata
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

import truestep
from truestep.impl.errors import KernelUnavailable
from truestep.impl.runtime import native


def describe(device: str, seed: int) -> dict[str, Any]:
    return {
        "date": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "seed": seed,
        "device": device,
        "cpu": _cpu_name(),
        "cores": os.cpu_count(),
        "cpu_vectors": torch.backends.cpu.get_cpu_capability(),
        "gpu": None if device == "cpu" else torch.cuda.get_device_name(device),
        "system": f"{platform.system()} {platform.machine()}",
        "compiler": _compiler_version(),
        "python": platform.python_version(),
        "truestep": truestep.__version__,
        "torch": str(torch.__version__),
        **{name: _version(name) for name in ("triton", "numpy", "hypothesis")},
    }


def _cpu_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def _compiler_version() -> str | None:
    try:
        command = [*native.compiler(), "--version"]
    except KernelUnavailable:  # Someone else's optimizer can be verified without one.
        return None
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    return done.stdout.partition("\n")[0] or None


def _version(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None
