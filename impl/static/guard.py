"""The default programs, and the guard that replaces them."""

import contextlib
from collections.abc import Iterator

from truestep.impl.static import capture, context, modules
from truestep.impl.static.program import Program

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
    guards = context.local.guards
    mode = contextlib.nullcontext() if guards else capture.Capture()
    depth = len(guards)
    guards.append(context.Pair(main._core, context.startup() if startup is None else startup._core))
    try:
        with modules.watched(), mode:
            yield
    finally:
        del guards[depth:]
