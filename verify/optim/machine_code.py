"""Compiles a Triton kernel for real GPUs, and inspects what the emulator cannot show."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Mapping
from typing import Any
from unittest import mock

from torch import Tensor

from truestep.impl.optim.backends import fused_triton
from truestep.impl.runtime import triton_runtime
from truestep.verify import ptx
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.optim.step_recorder import StepRecorder
from truestep.verify.optim.subject import Subject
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
    """Each kernel that steps the scenario is exact, and moves its widest tensors 128 bits at a time."""
    recorder = StepRecorder(subject, scenario)
    for step in range(scenario.steps):
        recorder.set_up(step)
        with mock.patch.object(triton_runtime, "launch", wraps=triton_runtime.launch) as launch:
            changes = recorder.step()
    *reading, writing = (call.args[0] for call in launch.call_args_list)
    (param,) = recorder.params
    grad = _accesses(param, param)
    counts = [grad, *(_accesses(x, param) for x in recorder.optimizer.state[param].values())]
    # A thread has as many adjacent elements of each tensor, so only the widest fill 128 bits.
    written = sum(x for x in counts if x == max(counts))
    read = written + grad * (grad == max(counts))
    # A pass that only reads takes at least the gradient.
    needs = {source: {"LDG": grad} for source in reading} | {writing: {"LDG": read, "STG": written}}
    for capability in [scenario.capability] if scenario.capability else CAPABILITIES:
        for source, needed in needs.items():
            with blaming(f"compiling {subject} for sm_{capability}"):
                code = triton_runtime.compile_for(source, fused_triton.signature(source), capability).asm
            found = wide_accesses(code, capability)
            for instruction, count in needed.items():
                if found[instruction] < count:
                    raise Violation(
                        f"the code for sm_{capability} has {found[instruction]} 128-bit {instruction} "
                        f"instructions, where a block of its tensors needs {count}"
                    )
        evidence.judged += 1
    evidence.moved += changes[0].moved


def _accesses(tensor: Tensor, param: Tensor) -> int:
    """How many times 128 bits a thread has of a tensor, at the least."""
    bytes_each = tensor.nbytes // (param.numel() * (1 + param.is_complex()))
    return int(fused_triton.FusedTriton.block * bytes_each // (16 * 32 * triton_runtime.OPTIONS["num_warps"]))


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
