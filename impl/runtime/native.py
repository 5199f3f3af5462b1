"""Turns C source into a loaded library, and runs a C function on torch's threads."""

import ctypes
import functools
import os
import platform
import shlex
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch

from truestep.impl.errors import KernelUnavailable
from truestep.impl.runtime import kernel_cache

FLAGS = (
    "-std=c11",
    "-O3",
    "-march=native" if platform.machine().lower() in ("x86_64", "amd64") else "-mcpu=native",
    # Lets sqrt and selects vectorise. Unlike -ffast-math, neither changes a result.
    "-fno-math-errno",
    "-fno-trapping-math",
    # Without FMA an element's result is the same in a vector body, in a scalar tail and on a GPU.
    "-ffp-contract=off",
    "-pipe",
    "-fPIC",
    "-shared",
)
_REMEDY = "Install gcc or clang (Debian: apt install gcc), point CC at one, or pass fused=False."


def compiler() -> list[str]:
    """The command that compiles C: `CC`, or else the first of cc, gcc and clang on the path."""
    if chosen := os.environ.get("CC", "").strip():
        command = [chosen] if shutil.which(chosen) else shlex.split(chosen)
        if not shutil.which(command[0]):
            raise KernelUnavailable(f"The C compiler named by CC={chosen} was not found. {_REMEDY}")
        return command
    for name in ("cc", "gcc", "clang"):
        if shutil.which(name):
            return [name]
    raise KernelUnavailable(f"Fused kernels need a C compiler, and none is on PATH. {_REMEDY}")


def load(source: str) -> ctypes.CDLL:
    """Load the library built from `source`, compiling it unless the cache has it."""
    return _load(source, os.environ.get(kernel_cache.VARIABLE), os.environ.get("CC", ""))


@functools.cache
def _load(source: str, chosen_cache: str | None, chosen_compiler: str) -> ctypes.CDLL:
    """A change to either variable is followed. Only a miss looks for the folder, which is slow."""
    key = [source, chosen_compiler, *FLAGS, _cpu()]
    path = kernel_cache.fetch(kernel_cache.directory(), key, lambda: _compile(source))
    try:
        return ctypes.CDLL(str(path))
    except OSError as error:
        raise KernelUnavailable(
            f"A compiled kernel cannot be loaded: {error}. Set {kernel_cache.VARIABLE} to a folder from "
            "which programs may run, and check that CC builds for this machine."
        ) from None


def _compile(source: str) -> bytes:
    command = compiler()
    with tempfile.TemporaryDirectory(prefix="truestep-build-") as folder:
        code, library = Path(folder, "kernel.c"), Path(folder, "kernel.so")
        code.write_text(source, encoding="utf-8")
        try:
            done = subprocess.run(
                [*command, *FLAGS, str(code), "-o", str(library), "-lm"],
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                errors="backslashreplace",
            )
            if done.returncode == 0:
                return library.read_bytes()
            cause = done.stderr.strip()[-1000:] or f"exit status {done.returncode}"
        except OSError as error:
            cause = str(error)
    raise KernelUnavailable(
        f"The C compiler ({shlex.join(command)}) built no kernel: {cause}. "
        "Correct that, point CC at another compiler, or pass fused=False."
    )


@functools.cache
def _cpu() -> str:
    """What -march=native depends on. A home folder may be shared by unlike machines."""
    try:
        first_core = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    except OSError:
        return f"{platform.machine()} {platform.processor()} {platform.node()}"
    fields = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU implementer", "CPU part")
    return "\n".join([platform.machine(), *(line for line in first_core if line.startswith(fields))])


def run_on_threads(worker: Any, job: int, threads: int) -> None:
    """Call the C function `void worker(void *job)` once on each of `threads` threads, and wait."""
    argument = ctypes.c_void_p(job)
    if threads == 1:
        worker(argument)
    elif parallel := _torch_openmp():
        parallel(worker, argument, threads, 0)
    else:
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(worker, [argument] * threads))


@functools.cache
def _torch_openmp() -> Any:
    """The entry point of the OpenMP runtime that torch is linked with, or None.

    Linking a kernel with -fopenmp could load a second runtime, whose threads would compete with
    torch's spinning ones, and would need a compiler that has OpenMP.
    """
    return getattr(ctypes.CDLL(torch._C.__file__), "GOMP_parallel", None)
