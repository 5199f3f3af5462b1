"""The two ways in which a check ends early."""

import contextlib
from collections.abc import Iterator

from truestep.impl.errors import KernelUnavailable


class CannotRun(Exception):
    """The request or the machine is at fault, and nothing has been shown about the subject."""


class Violation(AssertionError):
    """The subject has been shown to be wrong."""


@contextlib.contextmanager
def blaming(what: str, *, may_decline: bool = False) -> Iterator[None]:
    """An error on valid input is a fault. Only NotImplementedError says that the case does not apply."""
    try:
        yield
    except KernelUnavailable:
        raise
    except Exception as error:
        if may_decline and isinstance(error, NotImplementedError):
            from hypothesis.errors import UnsatisfiedAssumption  # Not in every pytest run of every user.

            raise UnsatisfiedAssumption(str(error)) from None
        raise Violation(
            f"{what} raised {type(error).__name__}: {' '.join(str(error).split())[:300]}"
        ) from None
