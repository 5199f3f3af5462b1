"""Stands in for Triton's CUDA driver: the real JIT compiles for sm_90, and launches on the emulator."""

import ctypes
import functools
import operator
import re
import struct
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import triton
import triton.testing
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.autotuner import Autotuner
from triton.runtime.cache import get_cache_manager

from truestep.verify.ptx import interpreter, launches, tensors
from truestep.verify.ptx.errors import KernelFault, NotEmulated
from truestep.verify.ptx.machine import Kernel

CAPABILITY = 90
PROPERTIES = {"max_shared_mem": 232448, "max_num_regs": 65536, "multiprocessor_count": 132, "warpSize": 32}
"""An H100's."""
_DEVICE = -1
"""Triton keeps kernels by device, so a process that also has a GPU does not mix them up."""
_MOST_BLOCKS = (2**31 - 1, 65535, 65535)


class _Launcher:
    """Triton makes one for each compiled kernel, and calls it for each launch."""

    def __init__(self, source: Any, metadata: Any) -> None:
        self._metadata, self._file = metadata, source.fn.fn.__code__.co_filename
        self._function, self._signature = source.fn, dict(source.signature)
        self._parameters = [
            (name, kind) for name, kind, _ in _flattened(self._signature, list(self._signature.values()))
        ]

    @functools.cached_property
    def _ptx(self) -> str:
        (path,) = Path(get_cache_manager(self._metadata.hash).cache_dir).glob("*.ptx")
        ptx = path.read_text("utf-8")
        if f'"{self._file}"' not in ptx:  # The cache gives the PTX of an equal kernel in another file.
            ptx = re.sub(r'(\.file\s+1\s+)"[^"]*"', lambda found: f'{found[1]}"{self._file}"', ptx)
        return ptx

    @functools.cached_property
    def _types(self) -> str:
        """Those of the parameters, and the PTX's suffixes."""
        instructions = re.findall(r"^\s*(?:cvt|mma|wgmma)\.\S+", self._ptx, re.MULTILINE)
        return " ".join({*map(str, self._signature.values()), *instructions})

    @functools.cached_property
    def _kernel(self) -> Kernel | str:
        """Or the reason why there is none."""
        metadata = self._metadata
        if metadata.num_ctas > 1:
            return f"the kernel {metadata.name} cannot be emulated: it runs in clusters of blocks"
        names = [name for name, _ in self._parameters]
        pointers = [i for i, (_, kind) in enumerate(self._parameters) if kind.startswith("*")]
        try:
            return Kernel(self._ptx, names, pointers, metadata.num_warps, metadata.shared)
        except NotEmulated as error:
            return str(error)

    def __call__(self, x: int, y: int, z: int, *rest: Any) -> None:
        """`rest` has a stream, the function, two kinds of metadata and two hooks before the arguments."""
        grid = operator.index(x), operator.index(y), operator.index(z)
        if not all(0 <= size <= most for size, most in zip(grid, _MOST_BLOCKS, strict=True)):
            raise RuntimeError(f"A GPU refuses the grid {grid}: its largest is {_MOST_BLOCKS}.")
        launches.log.count += 1
        try:
            if isinstance(kernel := self._kernel, str):
                return self._interpret(grid, rest[6:], reason=kernel)
            launches.log.longest = max(launches.log.longest, len(kernel))
            values, extents = [], {}
            for i, (_, kind, argument) in enumerate(_flattened(self._signature, rest[6:])):
                if kind.startswith("*"):
                    extents[i] = tensors.extent(argument)
                values.append(extents[i][0] if i in extents else _bits(kind, argument))
            kernel.launch(grid, values, extents)
        except (KernelFault, NotEmulated) as error:
            launches.log.failure = launches.log.failure or error
            raise

    def _interpret(self, grid: tuple[int, int, int], arguments: Sequence[Any], reason: str) -> None:
        named = dict(zip(self._signature, arguments, strict=True))
        if not (launches.log.may_interpret and interpreter.run(self._function, self._types, grid, named)):
            raise NotEmulated(reason)
        launches.log.interpreted[reason] = None


def _flattened(signature: dict[str, Any], arguments: Sequence[Any]) -> Iterator[tuple[str, str, Any]]:
    """The kernel's parameters, each with its name, type and value. A tuple gives one for each element."""
    for (name, kind), argument in zip(signature.items(), arguments, strict=True):
        if isinstance(kind, tuple):
            yield from _flattened({f"{name}[{i}]": x for i, x in enumerate(kind)}, argument)
        elif kind != "constexpr":
            yield name, kind, argument


def _bits(kind: str, value: Any) -> int:
    if kind[0] in "iu":
        return int(value) % 2**64
    if kind == "fp64":
        return int.from_bytes(struct.pack("<d", value), "little")
    single = int.from_bytes(bytes(ctypes.c_float(value)), "little")
    if kind == "fp16":
        return int(torch.tensor(value, dtype=torch.float16).view(torch.uint16))
    return single >> 16 if kind == "bf16" else single


def _run_once(call: Callable[[], Any], *_: Any, quantiles: Sequence[float] | None = None, **__: Any) -> Any:
    """So the autotuner runs and checks each configuration, and then keeps the first."""
    call()
    return [1.0] * len(quantiles) if quantiles else 1.0


def _tune_without_disk(tuner: Any, key: Any, configs: Any, tune: Callable[[], None]) -> bool:
    """These are no timings, and a GPU must not find them in Triton's cache."""
    tune()
    return False


class _Driver:
    def __init__(self) -> None:
        self._launchers: dict[str, _Launcher] = {}

    def launcher_cls(self, source: Any, metadata: Any) -> _Launcher:
        """Triton asks again at each launch, since it has been given no module."""
        if metadata.hash not in self._launchers:
            self._launchers[metadata.hash] = _Launcher(source, metadata)
        return self._launchers[metadata.hash]

    @property
    def utils(self) -> "_Driver":
        return self

    def get_current_target(self) -> Any:
        return GPUTarget("cuda", CAPABILITY, 32)

    def get_current_device(self) -> int:
        return _DEVICE

    def get_current_stream(self, device: int = _DEVICE) -> int:
        return 0

    def get_active_torch_device(self) -> torch.device:
        return torch.device("cpu")

    def get_benchmarker(self) -> Callable[..., Any]:
        return _run_once

    def get_device_properties(self, device: int) -> dict[str, int]:
        return PROPERTIES

    def set_printf_fifo_size(self, size: int) -> None:
        """What a kernel prints is dropped."""

    def load_binary(self, *_: Any) -> tuple[None, None, int, int, int]:
        """A module, a function, registers, spills and the most threads. With no module, none is unloaded."""
        return None, None, 32, 0, 1024


WITHOUT_PTXAS = (
    (CUDABackend, "make_cubin", lambda *_: b""),
    (CUDABackend, "hash", lambda _: "PTX only"),  # So that no GPU is given such a kernel from the cache.
)


def replacements() -> list[tuple[object, str, object]]:
    """The attributes of Triton to set while it is emulated."""
    return [
        (triton.runtime.driver, "_active", _Driver()),
        (triton.knobs.runtime.knob_descriptors["interpret"], "get", lambda: False),
        (triton.testing, "do_bench", _run_once),
        (triton.testing, "do_bench_cudagraph", _run_once),
        (Autotuner, "check_disk_cache", _tune_without_disk),
    ]
