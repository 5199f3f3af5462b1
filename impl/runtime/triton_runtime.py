"""Generated Triton source as a kernel: launched on a GPU, run on the CPU, or only compiled."""

import functools
import hashlib
import linecache
import os
import shutil
import subprocess
import sysconfig
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from truestep.impl.errors import KernelUnavailable

KERNEL = "truestep_step"
"""The function that every source defines."""

# Triton's defaults for these differ between versions. With no FMA and no flush to zero, a GPU rounds as
# the C kernel does.
OPTIONS = {"num_warps": 4, "enable_fp_fusion": False, "enable_reflect_ftz": False}

emulator: Callable[[], AbstractContextManager[None]] | None = None
"""The verifier sets this to a context in which compiled kernels run on CPU tensors."""


def interprets(device: torch.device) -> bool:
    """Whether a launch falls to Triton's interpreter, as that of `triton=True` does outside the verifier."""
    return device.type == "cpu" and emulator is None


def launch(source: str, device: torch.device, programs: int, *arguments: Any) -> None:
    if device.type == "cpu" and emulator:
        kernel = load(source, False)
        with emulator():
            kernel[(programs,)](*arguments, **OPTIONS)
    elif device.type == "cpu":
        with np.errstate(all="ignore"):  # Lanes outside the mask compute on anything.
            load(source, True)[(programs,)](*arguments)
    else:
        with torch.cuda.device(device):
            _start_driver()
            try:
                load(source, False)[(programs,)](*arguments, **OPTIONS)
            except (OSError, subprocess.CalledProcessError) as error:  # Triton 3.6 builds each launcher in C.
                raise _launcher_refusal(error) from error


def compile_for(source: str, signature: Mapping[str, str], capability: int) -> Any:
    """Compile a kernel's source for a CUDA compute capability such as 90. This needs no GPU."""
    triton = _triton()
    aligned = {(i,): [["tt.divisibility", 16]] for i, kind in enumerate(signature.values()) if kind[0] == "*"}
    code = triton.compiler.ASTSource(load(source, False), dict(signature), attrs=aligned)
    target = triton.backends.compiler.GPUTarget("cuda", capability, 32)
    try:
        return triton.compile(code, target=target, options=OPTIONS)
    except OSError as error:
        raise _cache_refusal(error) from error


def _start_driver() -> Any:
    """Triton's link to the GPU, which it builds with the C compiler. No kernel is to blame if that fails."""
    if torch.version.hip:  # Triton has no `enable_reflect_ftz` there, so OPTIONS would be refused.
        raise KernelUnavailable(
            "Fused GPU kernels are for NVIDIA GPUs, and this torch is built for ROCm. Pass fused=False."
        )
    driver = _triton().runtime.driver
    try:
        return driver.active
    except Exception as error:
        raise _launcher_refusal(error) from error


def _launcher_refusal(error: Exception) -> KernelUnavailable:
    chosen, headers = os.environ.get("CC"), Path(sysconfig.get_path("include"))
    if chosen is not None and not shutil.which(chosen):
        cause = (
            f"it runs CC={chosen!r} as the name of one program, and there is no such program. "
            "Set CC to a compiler or a script, with no arguments"
        )
    elif isinstance(error, subprocess.CalledProcessError) and not (headers / "Python.h").exists():
        cause = f"Python.h is not in {headers}. Install Python's headers (Debian: apt install python3-dev)"
    elif isinstance(error, OSError):
        return _cache_refusal(error)
    else:
        cause = " ".join(str(error).split()).removesuffix(".")
    return KernelUnavailable(f"Triton cannot launch kernels here: {cause}. Or pass fused=False.")


def _cache_refusal(error: OSError) -> KernelUnavailable:
    return KernelUnavailable(
        f"Triton could not build a kernel: {error}. If that is in its cache, set TRITON_CACHE_DIR to a "
        "writable folder. Or pass fused=False."
    )


@functools.cache
def load(source: str, interpreted: bool) -> Any:
    """The source as a launchable kernel. Triton keeps what it compiles in its own cache.

    The wrapper is chosen here and not by TRITON_INTERPRET, since the interpreter would read a table of
    device addresses as host memory.
    """
    triton = _triton()
    name = f"<truestep kernel {hashlib.sha256(source.encode()).hexdigest()[:16]}>"
    linecache.cache[name] = (len(source), None, source.splitlines(keepends=True), name)  # For inspect.
    namespace: dict[str, Any] = {"__name__": "truestep_kernel"}
    exec(compile(source, name, "exec"), namespace)
    wrapper = triton.runtime.interpreter.InterpretedFunction if interpreted else triton.JITFunction
    return wrapper(namespace[KERNEL])


def _triton() -> Any:
    try:
        import triton
        import triton.runtime.interpreter
    except ImportError as error:
        raise KernelUnavailable(
            f"Fused CUDA kernels need Triton, which cannot be imported ({error}). On Linux, run "
            "`pip install triton`; elsewhere, pass fused=False."
        ) from None
    return triton
