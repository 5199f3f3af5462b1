"""Tells a back end that its class refuses on a device from one that is broken there."""

import dis
import re
import traceback
from collections.abc import Callable
from typing import Any

from truestep.bench.measure.harness import Checked, Unavailable
from truestep.bench.suites.workloads import parameters
from truestep.verify.core.build import Build
from truestep.verify.core.errors import CannotRun, Violation

_KIND_OF_DEVICE = re.compile(r"\b(cpu|cuda|gpu)s?\b", re.IGNORECASE)
_MIXED_DEVICES = re.compile(r"(same|expected) device")


def unless_refused(check: Callable[..., Checked], build: Build, device: str, **options: Any) -> Checked:
    """`check`, but if that fails and the class will not step even one plain matrix, it is unavailable."""
    try:
        return check(**options)
    except (Violation, CannotRun):
        if refusal := _refusal(build, device):
            raise Unavailable(f"it is unavailable on {device}, where its class says: {refusal}") from None
        raise


def _refusal(build: Build, device: str) -> str | None:
    params = parameters([(8, 8)], device=device)
    try:
        build(params).step()
    except Exception as error:
        message = str(error).strip()
        if _is_deliberate(error) and _KIND_OF_DEVICE.search(message) and not _MIXED_DEVICES.search(message):
            return message.partition("\n")[0].removesuffix(".")
    return None


def _is_deliberate(error: Exception) -> bool:
    """Whether `raise` or `assert` made it, or torch for lack of a kernel."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    raised = dis.opname[frame.f_code.co_code[frame.f_lasti]] == "RAISE_VARARGS"
    return raised or isinstance(error, NotImplementedError)
