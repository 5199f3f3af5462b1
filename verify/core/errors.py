"""The two ways in which a check ends early."""

import contextlib
import errno
from collections.abc import Iterator

from truestep.impl.errors import KernelUnavailable


class CannotRun(Exception):
    """The request or the machine is at fault, and nothing has been shown about the subject."""


class Violation(AssertionError):
    """The subject has been shown to be wrong."""

    def __init__(self, message: str, expected: str | None = None, actual: str | None = None) -> None:
        super().__init__(message)
        self.expected, self.actual = expected, actual


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextlib.contextmanager
def blaming(what: str, *, may_decline: bool = False) -> Iterator[None]:
    """An error on valid input is a fault, unless the machine lacks a compiler, memory or disk space.

    With `may_decline`, NotImplementedError says that the case does not apply.
    """
    try:
        yield
    except (CannotRun, KernelUnavailable, MemoryError, Violation):
        raise
    except Exception as error:
        import torch  # The command line starts without it.

        if is_full_disk(error):
            raise
        if isinstance(error, torch.OutOfMemoryError):
            raise CannotRun(f"The GPU ran out of memory ({what}): {error}") from error
        if may_decline and isinstance(error, NotImplementedError):
            from hypothesis.errors import UnsatisfiedAssumption  # Not in every pytest run of every user.

            raise UnsatisfiedAssumption(str(error)) from None
        actual = f"{type(error).__name__}: {' '.join(str(error).split())[:300]}"
        raise Violation(f"{what} raised {actual}", "no error", actual) from error
