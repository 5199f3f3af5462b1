"""The default programs, and the guard that replaces them."""

import contextlib
from collections.abc import Iterator

from torch.jit._fuser import optimized_execution

from truestep.impl.static import capture, context, patches
from truestep.impl.static.program import Program
from truestep.impl.static.recording import Recording

context.defaults.append(context.Pair(Program()._core, Program()._core))


def default_main_program() -> Program:
    """The one that `data` and `parameter` add to on this thread."""
    return context.main().owner  # type: ignore[no-any-return]


def default_startup_program() -> Program:
    """The one that gets the first values of parameters and buffers on this thread."""
    return context.startup().owner  # type: ignore[no-any-return]


@contextlib.contextmanager
def program_guard(main: Program, startup: Program | None = None) -> Iterator[None]:
    """Record into `main` on this thread. Without `startup`, the current startup program stays."""
    for name, given in (("main", main), ("startup", main if startup is None else startup)):
        if not isinstance(given, Program):
            raise TypeError(f"{name} must be a Program, not {given!r:.60}.")
    if main is startup:
        raise ValueError("main and startup must be two programs, or every run would start the training anew.")
    outer = context.local.recording
    recording = Recording(main._core, context.startup() if startup is None else startup._core)
    with contextlib.ExitStack() as stack:
        if outer is None:
            stack.enter_context(patches.applied())
            stack.enter_context(capture.Capture())
            stack.enter_context(optimized_execution(False))  # Or it would hide derivatives.
        elif not (outer.running or outer.modules):
            outer.pause()
            stack.callback(outer.resume)
        stack.enter_context(context.watching(False))
        stack.callback(setattr, context.local, "recording", outer)
        context.local.recording = recording
        recording.resume()
        stack.push(lambda kind, error, traceback: recording.close(error))
        with context.watching(True):
            yield
