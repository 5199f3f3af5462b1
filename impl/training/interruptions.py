"""Keeps a run that an exception has cut short from being saved or continued with half of a step."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator

_NOTICE = b"\nStopping once this step has ended. Press Ctrl-C again to stop now, and lose the step.\n"


class Interruptions:
    """`whole` is set before the work that it guards, so no handler has to run for a save to be refused."""

    def __init__(self) -> None:
        self.whole = True
        """Whether the run stands where a checkpoint can describe it: between steps, with no hook half run."""
        self.held: BaseException | None = None
        """A Ctrl-C or a failed write of a row, which is raised once the run is whole."""
        self._damaged = False
        """Whether an earlier run ended while it was not whole."""

    def refusal(self) -> str | None:
        if self.whole and not self._damaged:
            return None
        return (
            "an exception has left part of a step or of a hook in the loop's state. Go on from a checkpoint "
            "with load(path), or start from the module's weights as they are with a new Loop(module)."
        )

    def forget(self) -> None:
        self.whole, self._damaged = True, False

    @contextlib.contextmanager
    def during_a_run(self) -> Iterator[None]:
        """The first Ctrl-C waits for `raise_held`. A handler that the program has set stays in charge."""
        self._damaged |= not self.whole
        self.whole, self.held, process = True, None, os.getpid()

        def handler(*_: object) -> None:
            if isinstance(self.held, KeyboardInterrupt):
                raise KeyboardInterrupt
            self.held = KeyboardInterrupt()
            if os.getpid() == process:  # A loader's forked workers inherit this, and so finish their batches.
                with contextlib.suppress(OSError):
                    os.write(2, _NOTICE)

        in_charge = (
            threading.current_thread() is threading.main_thread()
            and signal.getsignal(signal.SIGINT) is signal.default_int_handler
        )
        try:
            if in_charge:
                signal.signal(signal.SIGINT, handler)
            yield
        except BaseException:
            self.held = None  # Its traceback would keep the run's frames alive.
            raise
        finally:
            if signal.getsignal(signal.SIGINT) is handler:
                signal.signal(signal.SIGINT, signal.default_int_handler)
        self.raise_held()

    def hold(self, error: BaseException) -> None:
        self.held = self.held or error

    def raise_held(self) -> None:
        if self.held:
            raise self.held
