"""The GPU's name, without loading torch.

This is also this repository's asv plugin, which asv loads from the checkout, so it stands alone.
"""

import subprocess
from typing import Any


def gpu_name() -> str:
    try:
        command = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=30, check=True)
    except (OSError, subprocess.SubprocessError):
        return "none"
    return ", ".join(done.stdout.strip().splitlines()) or "none"


def setup() -> None:
    """Has asv record the GPU among a machine's facts, and so in every result file."""
    from asv.machine import Machine

    load = Machine.load

    def load_with_gpu(*arguments: Any, **options: Any) -> Any:
        machine = load(*arguments, **options)
        machine.gpu = gpu_name()
        return machine

    Machine.load = load_with_gpu
