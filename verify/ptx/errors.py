"""How an emulated launch ends if it does not return."""

from typing import Literal, TypeAlias

from truestep.impl.errors import KernelUnavailable
from truestep.verify.core.errors import Violation

Hazard: TypeAlias = Literal["race", "overrun", "misaligned", "unwritten", "assertion"]


class KernelFault(Violation):
    """A launch has done what is wrong on a GPU. `place` is the file and the line of the kernel's source."""

    def __init__(
        self, message: str, expected: str = "", actual: str = "", hazard: Hazard = "race", place: str = ""
    ) -> None:
        super().__init__(message, expected, actual)
        self.hazard, self.place = hazard, place


class NotEmulated(KernelUnavailable):
    """The emulator cannot run a kernel, so nothing is known about it."""


class TooLarge(NotEmulated):
    """One launch has more accesses than can be remembered. Smaller ones of the kernel can be checked."""
