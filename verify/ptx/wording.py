"""Says what a launch did wrong, in the terms of the kernel's source."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from truestep.verify.ptx.decoding import Program
from truestep.verify.ptx.errors import Hazard, KernelFault, NotEmulated, TooLarge
from truestep.verify.ptx.operations import Op, Space, Stop
from truestep.verify.ptx.tensors import Extent

_VERBS = {Op.LOAD: "loads", Op.STORE: "stores to", Op.ATOMIC: "atomically updates"}
_SPACES: Mapping[int, str] = {Space.SHARED: "shared", Space.LOCAL: "local"}
_EXPECTED: Mapping[Hazard, str] = {
    "race": "a barrier, an atomic operation or a separate launch orders the two accesses",
    "overrun": "every access that is not masked lies inside its tensor",
    "misaligned": "an access of N bytes has an address that is a multiple of N",
    "unwritten": "shared memory is written before it is read",
    "assertion": "the kernel's assertions hold",
}


class Access(NamedTuple):
    at: int
    """The operation."""
    block: int
    warp: int

    def __str__(self) -> str:
        return f"warp {self.warp} of block {self.block}"


@dataclass(frozen=True)
class Stopped:
    program: Program
    tensors: Mapping[int, tuple[str, Extent]]
    """By the position of the parameter."""
    key: int
    """The address, with the space in its highest byte."""
    access: Access
    other: Access
    """The write that it races with, if any."""

    def error(self, stop: Stop) -> KernelFault | NotEmulated:
        if stop == Stop.TOO_LARGE:
            return TooLarge(f"a launch of the kernel {self.program.name} is too large to emulate")
        hazard, headline, detail = self._explained(stop)
        line = self.program.lines[self.access.at]
        message = f"the emulated kernel {self.program.name} {headline} at {self._source(self.access)}"
        return KernelFault(f"{message}: {detail}", _EXPECTED[hazard], detail, hazard, str(line))

    def _explained(self, stop: Stop) -> tuple[Hazard, str, str]:
        if stop == Stop.TRAPPED:
            return "assertion", "fails an assertion", f"it does not hold in {self.access}"
        operation = self.program.operations[self.access.at]
        act = f"{self.access} {_VERBS[operation.op]} {self._place()}"
        if stop == Stop.OUTSIDE:
            return "overrun", f"goes outside {'its memory' if self._space() else 'a tensor'}", act
        if stop == Stop.MISALIGNED:
            size = operation.alignment
            detail = f"{act}, {size} bytes at once, at an address that is no multiple of {size}"
            return "misaligned", "has a misaligned access", detail
        if stop == Stop.UNWRITTEN:
            detail = f"{act}, which nothing has written, and the result depends on it"
            return "unwritten", "reads unwritten shared memory", detail
        if self.access == self.other:
            return "race", "has a race between threads", f"{act} from several threads, with different values"
        between = "warps" if self.access.block == self.other.block else "blocks"
        other = f"{self.other} {_VERBS[self.program.operations[self.other.at].op]} it"
        detail = f"{act}, and {other} at {self._source(self.other)}. Nothing orders the two"
        return (
            "race",
            f"has a race between {between}",
            f"{detail}, and the result depends on which comes first",
        )

    def _source(self, access: Access) -> str:
        line = self.program.lines[access.at]
        return f"{line} (`{line.text}`)" if line.text else str(line)

    def _space(self) -> str | None:
        """Unless it is global."""
        is_global = self.program.operations[self.access.at].space == Space.GLOBAL
        return None if is_global else _SPACES.get(self.key >> 56)

    def _place(self) -> str:
        """Never the address itself, which differs from run to run."""
        operation = self.program.operations[self.access.at]
        if space := self._space():
            return f"byte {self.key % (1 << 24)} of {space} memory"
        holding = (x for x in self.tensors.values() if x[1][0] <= self.key < x[1][1])
        if not (found := self.tensors.get(operation.tensor) or next(holding, None)):
            return "an address that it has computed or read from a table"
        name, (start, end) = found
        offset = (self.key - start + 2**63) % 2**64 - 2**63
        return f"byte {offset} of `{name}`" + (
            "" if 0 <= offset < end - start else f", which has {end - start} bytes"
        )
