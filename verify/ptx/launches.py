"""What the emulator has run in this process. A subject may catch the errors that a launch raises."""

from dataclasses import dataclass, field

from truestep.verify.ptx.errors import KernelFault, NotEmulated


@dataclass
class Log:
    is_open: bool = False
    """Whether launches are being emulated."""
    count: int = 0
    longest: int = 0
    """The operations of the longest kernel, since this was last set to 0."""
    failure: KernelFault | NotEmulated | None = None
    """The first since one was last taken."""
    may_interpret: bool = False
    interpreted: dict[str, None] = field(default_factory=dict)
    """The reasons why launches went to Triton's interpreter, in the order in which they came up."""

    def take_failure(self) -> KernelFault | NotEmulated | None:
        failure, self.failure = self.failure, None
        return failure


log = Log()
