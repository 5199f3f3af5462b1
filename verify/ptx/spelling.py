"""Takes an instruction's name apart, so that no modifier is passed over unread."""

import re
from collections.abc import Collection

from truestep.verify.ptx.errors import NotEmulated
from truestep.verify.ptx.operations import TYPES, Flag, Rounding, Type

_ROUNDINGS = {"rn": Rounding.NEAREST, "rz": Rounding.TO_ZERO, "rm": Rounding.DOWN, "rp": Rounding.UP}
_FLAGS = {
    "ftz": Flag.FLUSH,
    "sat": Flag.SATURATE,
    "satfinite": Flag.FINITE,
    "relu": Flag.RELU,
    "NaN": Flag.KEEP_NAN,
}


class Spelling:
    """Lowering takes the modifiers that it knows. An instruction with any left over is not emulated."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.opcode, *modifiers = name.split(".")
        kinds = [x for x in modifiers if x.removesuffix("x2") in TYPES]
        self._types = [TYPES[x.removesuffix("x2")] for x in kinds]
        self.pairs = [x.endswith("x2") for x in kinds]
        """For each type, whether a register holds two of it."""
        self.left = [x for x in modifiers if x not in kinds]

    @property
    def type(self) -> Type:
        """Of the operands."""
        self.require(bool(self._types))
        return self._types[-1]

    @property
    def result(self) -> Type:
        self.require(bool(self._types))
        return self._types[0]

    @property
    def is_mixed(self) -> bool:
        return len(self._types) > 1

    def take(self, *choices: str) -> str | None:
        found = next((x for x in self.left if x in choices), None)
        if found:
            self.left.remove(found)
        return found

    def one_of(self, choices: Collection[str]) -> str:
        if found := self.take(*choices):
            return found
        raise self.unknown()

    def ignore(self, pattern: str) -> None:
        self.left = [x for x in self.left if not re.fullmatch(pattern, x)]

    def flags(self, *allowed: str) -> Flag:
        return Flag(sum(_FLAGS[x] for x in allowed if self.take(x)))

    def rounding(self, suffix: str = "") -> Rounding | None:
        found = self.take(*(x + suffix for x in _ROUNDINGS))
        return _ROUNDINGS[found[:2]] if found else None

    def require(self, condition: bool) -> None:
        if not condition:
            raise self.unknown()

    def unknown(self) -> NotEmulated:
        return NotEmulated(f"the PTX instruction {self.name}")
