"""Which devices this machine has, and how many threads torch uses."""

import contextlib
from collections.abc import Iterator

import torch

from truestep.verify.core.errors import CannotRun

NO_TRITON = "Triton is not installed; it exists for Linux only"


@contextlib.contextmanager
def using_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    if count != before:
        torch.set_num_threads(count)
    try:
        yield
    finally:
        if count != before:
            torch.set_num_threads(before)


def usable_device(name: str) -> str:
    """The name in its normal form, if this machine has the device."""
    kind, _, index = name.partition(":")
    if kind not in ("cpu", "cuda") or (":" in name and not (index.isascii() and index.isdecimal())):
        raise CannotRun(f"Unknown device {name!r}. Use cpu, cuda or cuda:N.")
    if kind == "cpu":
        return "cpu"
    if not torch.cuda.is_available():
        cause = "it finds no GPU" if torch.version.cuda else "it was built without CUDA"
        raise CannotRun(
            f"The device {name} needs CUDA, but with torch {torch.__version__} there is none: {cause}. "
            "Use --device cpu, or a CUDA build of torch on a machine with a GPU."
        )
    if int(index or 0) >= (count := torch.cuda.device_count()):
        raise CannotRun(f"There is no device {name}. Use cuda:0 to cuda:{count - 1}.")
    return f"cuda:{int(index or 0)}"
