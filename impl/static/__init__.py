"""Programs that are built first, with their backward pass as more operations, and then read or run."""

from truestep.impl.static.backward import append_backward, gradients, minimize
from truestep.impl.static.guard import default_main_program, default_startup_program, program_guard
from truestep.impl.static.inputs import data, parameter
from truestep.impl.static.program import Program
from truestep.impl.static.variable import Variable

__all__ = [
    "Program",
    "Variable",
    "append_backward",
    "data",
    "default_main_program",
    "default_startup_program",
    "gradients",
    "minimize",
    "parameter",
    "program_guard",
]
