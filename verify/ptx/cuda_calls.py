"""Stands in for the calls of `torch.cuda` that surround a launch, such as `with torch.cuda.device(p.device)`.

Only modules that use Triton get the stand-ins. `is_available()` and `Tensor.is_cuda` stay false.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
import triton

from truestep.verify.ptx.driver import CAPABILITY, PROPERTIES

_MAJOR, _MINOR = divmod(CAPABILITY, 10)
_NAME = f"emulated sm_{CAPABILITY}"
_DEVICE = SimpleNamespace(
    name=_NAME,
    major=_MAJOR,
    minor=_MINOR,
    multi_processor_count=PROPERTIES["multiprocessor_count"],
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=PROPERTIES["max_num_regs"],
    shared_memory_per_block_optin=PROPERTIES["max_shared_mem"],
    total_memory=80 << 30,
    warp_size=32,
)
_ANSWERS = {
    "set_device": None,
    "synchronize": None,
    "current_device": 0,
    "current_stream": SimpleNamespace(cuda_stream=0, synchronize=lambda: None),
    "is_current_stream_capturing": False,
    "get_device_capability": (_MAJOR, _MINOR),
    "get_device_name": _NAME,
    "get_device_properties": _DEVICE,
}


def _uses_triton(names: dict[str, Any]) -> bool:
    """Whether a module has Triton or a kernel, or imports from a module that has."""
    if names.get("__name__", "").partition(".")[0] == "torch":
        return False
    values = list(names.values())
    others = [vars(x) for x in values if inspect.ismodule(x) and not x.__name__.startswith("torch")]
    others += [x.__globals__ for x in values if inspect.isfunction(x)]
    everything = (x for each in (names, *others) for x in list(each.values()))
    return any(x is triton or issubclass(type(x), triton.KernelInterface) for x in everything)


def _stand_in(real: Callable[..., Any], answer: object) -> Callable[..., Any]:
    users: set[str] = set()

    @functools.wraps(real)
    def call(*arguments: Any, **keywords: Any) -> Any:
        names = sys._getframe(1).f_globals
        if (module := names.get("__name__", "")) in users or _uses_triton(names):
            users.add(module)
            return answer
        return real(*arguments, **keywords)

    return call


def _ignoring_the_cpu(real: Callable[..., None]) -> Callable[..., None]:
    def build(guard: Any, device: Any) -> None:
        """With a negative index, torch's guard does nothing."""
        names_a_gpu = isinstance(device, str | torch.device) and torch.device(device).type != "cpu"
        real(guard, device if names_a_gpu else -1)

    return build


def replacements() -> list[tuple[object, str, object]]:
    return [
        (torch.cuda.device, "__init__", _ignoring_the_cpu(torch.cuda.device.__init__)),
        *((torch.cuda, name, _stand_in(getattr(torch.cuda, name), x)) for name, x in _ANSWERS.items()),
    ]
