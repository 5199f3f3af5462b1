"""Compiles the Triton kernels that a case launches for real GPUs, and inspects them."""

from collections.abc import Sequence
from typing import Any
from unittest import mock

import torch
from torch import Tensor

from truestep.impl.runtime import triton_runtime
from truestep.verify.core.errors import Violation, blaming
from truestep.verify.core.evidence import Evidence
from truestep.verify.embedding.case import Case
from truestep.verify.embedding.driver import Build, EmbeddingDriver
from truestep.verify.optim.machine_code import wide_accesses

_POINTERS = {torch.int64: "*i64", torch.float32: "*fp32", torch.float64: "*fp64"}


def compiles_well(build: Build, device: str, case: Case, capability: int, evidence: Evidence) -> None:
    """Each is exact, and moves rows 128 bits at a time where their dimensions allow it."""
    driver = EmbeddingDriver(build, case, device)
    with mock.patch.object(triton_runtime, "launch", wraps=triton_runtime.launch) as launch:
        evidence.moved += driver.step(0).moved
    aligned = not any(dim % 8 for _, dim in case.settings.tables)
    for source, arguments in {call.args[0]: call.args[3:] for call in launch.call_args_list}.items():
        with blaming(f"compiling for sm_{capability}"):
            code = compiled(source, arguments, capability)
        for instruction, count in wide_accesses(code, capability).items():
            if aligned and not count and not (instruction == "STG" and _less_than_a_vector(source)):
                raise Violation(
                    f"the code for sm_{capability} has no 128-bit {instruction}: {source.splitlines()[0]}"
                )
        evidence.judged += 1


def compiled(source: str, arguments: Sequence[Any], capability: int) -> Any:
    """The stages of a kernel's compilation for these arguments, by name."""
    kinds = [_POINTERS[x.dtype] if isinstance(x, Tensor) else "i32" for x in arguments]
    signature = dict(zip(triton_runtime.load(source, False).arg_names, kinds, strict=True))
    return triton_runtime.compile_for(source, signature, capability).asm


def _less_than_a_vector(source: str) -> bool:
    """Whether a program's results are fewer than its threads could store as vectors."""
    return "tl.arange(0, 1)\n" in source or "Sums each row" not in source
