"""Compiles a Triton kernel for real GPUs, and inspects what the emulator cannot show."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any

import torch

from truestep.impl.optim.backends import fused_triton
from truestep.impl.optim.base import RuleOptimizer
from truestep.impl.runtime import triton_runtime
from truestep.verify import ptx
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.step_recorder import StepRecorder
from truestep.verify.optim.subject import Subject
from truestep.verify.oracle import SCALAR_STATE
from truestep.verify.scenario import Scenario

CAPABILITIES = (80, 90, 100)

# Read in PTX. In SASS an exact root or quotient also starts from an approximation, and then refines it.
_INEXACT = re.compile(r"\b(?:\w+\.approx|div\.full|\w+(?:\.\w+)*\.ftz)[.\w]*")
_WIDE_ACCESS = r"\b{}\.E(?:\.\w+)*\.128\b"


def warm_up() -> None:
    """Before its first compilation in a process, Triton hashes its own library, which is slow."""
    ptx.warm_up()
    with contextlib.suppress(ImportError):
        from triton.runtime.cache import triton_key

        triton_key()


def compiles_well(subject: Subject, scenario: Scenario, evidence: Evidence) -> None:
    """The kernel that steps the scenario is exact, and moves every tensor 128 bits at a time."""
    recorder = StepRecorder(subject, scenario)
    for step in range(scenario.steps):
        recorder.set_up(step)
        changes = recorder.step()
    assert isinstance(recorder.optimizer, RuleOptimizer)
    written = len(changes[0].after.keys() - SCALAR_STATE)
    for capability in [scenario.capability] if scenario.capability else CAPABILITIES:
        with blaming(f"compiling {subject} for sm_{capability}"):
            source = recorder.optimizer.kernel_source()
            code = triton_runtime.compile_for(source, fused_triton.SIGNATURE, capability).asm
        accesses = wide_accesses(code, capability)
        block_bytes = fused_triton.FusedTriton.block * getattr(torch, scenario.dtype).to_real().itemsize
        per_tensor = block_bytes // (16 * 32 * triton_runtime.OPTIONS["num_warps"])
        for instruction, tensors in (("LDG", written + 1), ("STG", written)):
            if (found := accesses[instruction]) < tensors * per_tensor:
                raise Violation(
                    f"the code for sm_{capability} has {found} 128-bit {instruction} instructions, "
                    f"where a block of {tensors} tensors needs {tensors * per_tensor}"
                )
        evidence.judged += 1
    evidence.moved += changes[0].moved


def wide_accesses(code: Mapping[str, Any], capability: int) -> dict[str, int]:
    """How many 128-bit loads ("LDG") and stores ("STG") compiled code has. Raises if it is inexact."""
    if inexact := _INEXACT.search(code["ptx"]):
        raise Violation(f"the code for sm_{capability} has the inexact instruction {inexact[0]}")
    sass = _disassemble(code["cubin"])
    return {name: len(re.findall(_WIDE_ACCESS.format(name), sass)) for name in ("LDG", "STG")}


def _disassemble(cubin: bytes) -> str:
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout
