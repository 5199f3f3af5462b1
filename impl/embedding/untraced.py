"""Keeps torch.compile out of code that reads addresses or the state of autograd's engine."""

import functools
from collections.abc import Callable
from typing import ParamSpec, TypeVar

import torch
from torch._C._dynamo import eval_frame

P = ParamSpec("P")
R = TypeVar("R")


def untraced(function: Callable[P, R]) -> Callable[P, R]:
    """As `torch.compiler.disable`, which would import the compiler and take a second to do so."""
    disabled: Callable[P, R] = torch._disable_dynamo(function)  # type: ignore[attr-defined]

    @functools.wraps(function)
    @not_compiled_alone
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return (disabled if torch.compiler.is_compiling() else function)(*args, **kwargs)

    return call


def not_compiled_alone(function: Callable[P, R]) -> Callable[P, R]:
    """A hook that runs within a compiled function, but is not traced with it, would be compiled by itself."""
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))
    return function
