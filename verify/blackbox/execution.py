"""Executes a generated run, and records what it returned or raised."""

import contextlib
import copy
import functools
import gc
import importlib.util
import io
import os
import random
import re
import sys
import textwrap
import traceback
import weakref
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor
from torch.autograd import profiler

from truestep.impl.errors import KernelUnavailable
from truestep.verify.blackbox import program
from truestep.verify.blackbox.reach.tracer import LineTracer
from truestep.verify.core.errors import CannotRun, is_full_disk
from truestep.verify.core.evidence import flat
from truestep.verify.ptx import KernelFault, NotEmulated, launches
from truestep.verify.ptx.errors import TooLarge

Tensors: TypeAlias = tuple[list[Tensor], list[list[Tensor | None]]]

NOT_EMULATED = "the emulator"
"""The site of a launch that could not be emulated."""

_GENERATED = "<experiment>"
_TRITON_COMPILER = re.compile(r"triton[/\\]compiler[/\\]compiler\.py$")
_TORCH = Path(torch.__file__).parent
_UNSUPPORTED = re.compile(
    r"not implemented for|not supported|n[o']t support|only support|unsupported (dtype|device)"
    r"|not compiled with|no (NVIDIA|CUDA|active) driver|active drivers|requires? (a )?(CUDA|GPU)"
    r"|cpu tensor\?|process group has not been initialized",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Completed:
    results: Mapping[str, Tensor]
    optimizer: Any
    params: list[Tensor]
    random: bool
    """Whether it drew random numbers."""
    emulated: bool
    """Whether it launched a Triton kernel on the emulator."""
    _values: dict[str, np.ndarray] = field(default_factory=dict)

    def values(self, key: str) -> np.ndarray:
        """A result as a float64 vector. Many experiments share a run, so each is converted once."""
        if key not in self._values:
            self._values[key] = flat(self.results[key])
        return self._values[key]


@dataclass(frozen=True)
class Raised:
    message: str
    site: str
    """Where in the subject, or else in which line of the experiment."""
    refusal: bool
    """Whether the subject, or torch, said on purpose that it does not take this."""
    in_constructor: bool
    in_subject: bool
    unsupported: bool = False
    """Whether the refusal says that a feature is lacking, rather than that the input is wrong."""
    line: str = ""
    """The subject's line of source at the site."""
    kernel_fault: KernelFault | None = None
    in_compiler: bool = False
    """Whether Triton could not compile a kernel."""

    @property
    def is_slip(self) -> bool:
        """Whether the subject's code names a variable, an attribute or a key of its own that is not there."""
        names = re.match(r"(Name|UnboundLocal|Attribute)Error: (?!.*NoneType)", self.message)
        lacks_a_key = re.match(r"KeyError: '", self.message) and not self.in_constructor
        return self.in_subject and not self.refusal and bool(names or lacks_a_key)

    @property
    def is_meant(self) -> bool:
        """Whether it is a refusal. A constructor's error counts as one, unless it is a slip."""
        return self.refusal or (self.in_constructor and not self.is_slip)

    @property
    def place(self) -> str:
        """The same for errors that have one cause."""
        return f"{self.message.partition(':')[0]} at {self.site}"


class Executor:
    """The namespace of a subject's experiments."""

    def __init__(self) -> None:
        modules = (copy, gc, importlib, io, os, random, sys, torch, weakref)
        self.names: dict[str, Any] = {module.__name__: module for module in modules}
        exec(_compiled("\n".join(program.HELPERS.values())), self.names)
        self.tracer = LineTracer()
        self.uses_compile = False
        """Whether the subject has been seen to call code that torch.compile would compile."""
        self.launches = 0
        """Of Triton kernels, on the emulator."""
        self.emulated_backends: set[str | None] = set()
        """Those that have been seen to launch one."""
        self.not_emulated: dict[str, None] = {}
        """The reasons why kernels could not be, in the order in which they came up."""
        self._imported: set[str] = set()
        self._step: tuple[type, object] | None = None
        self._last: tuple[Any, list[Tensor]] = (None, [])
        self._other_random_state = _other_random_state()
        results = self.names["results"]

        def remembering(optimizer: Any, params: list[Tensor]) -> Any:
            self._last = (optimizer, params)
            return results(optimizer, params)

        self.names["results"] = remembering

    def obstacles(self) -> list[str]:
        """Why kernels have not been checked."""
        interpreted = launches.log.interpreted
        instead = "Other properties were checked in Triton's interpreter, which cannot show bfloat16"
        return [
            *(f"{reason}. {instead}" for reason in interpreted),
            *(reason for reason in self.not_emulated if reason not in interpreted),
        ]

    @property
    def launch_context(self) -> str:
        """The code of the context in which a reproducer launches kernels, if it needs one."""
        if launches.log.interpreted:
            return "emulating(or_interpreting=True)"
        return "emulating()" if self.launches else ""

    def load(self, imports: str) -> None:
        if imports not in self._imported:
            exec(_compiled(imports), self.names)
            self._imported.add(imports)
            self._other_random_state = _other_random_state()

    def keep_step(self, cls: type) -> None:
        """torch's `__setstate__` wraps the `step` of the whole class. That breaks every instance of one that
        never calls `Optimizer.__init__`, so a copy or a load in one run must not reach the next."""
        self._step = cls, vars(cls).get("step")

    def restore_step(self) -> None:
        if self._step and vars(cls := self._step[0]).get("step") is not self._step[1]:
            if self._step[1] is None:
                delattr(cls, "step")
            else:
                setattr(cls, "step", self._step[1])  # noqa: B010

    def inputs(self, code: str) -> Tensors:
        # torch.manual_seed would also queue work for every other kind of device, at several times the cost.
        names = dict(self.names)
        exec(_compiled(code.replace("torch.manual_seed", "torch.default_generator.manual_seed")), names)
        return names["starts"], names["gradients"]

    def run(
        self, source: str, inputs: Tensors, *, float64_default: bool = False, watched: bool = True
    ) -> Completed | Raised:
        """`source` defines the function `run`. A launch that fails decides, even if the subject goes on."""
        before = launches.log.count
        ran = self._run(source, inputs, float64_default, watched)
        self.launches += launches.log.count - before
        if isinstance(failure := launches.log.take_failure(), TooLarge):
            return Raised(str(failure), "a large launch", True, False, False, unsupported=True)
        if isinstance(failure, NotEmulated):
            self.not_emulated[str(failure)] = None
            return Raised(str(failure), NOT_EMULATED, True, False, False, unsupported=True)
        if failure:
            site = f"{failure.place} ({failure.hazard})"
            return Raised(
                f"KernelFault: {failure}", site, False, False, True, kernel_fault=failure.with_traceback(None)
            )
        return ran

    def _run(self, source: str, inputs: Tensors, float64_default: bool, watched: bool) -> Completed | Raised:
        made: dict[str, Callable[..., Mapping[str, Tensor]]] = {}
        exec(_compiled(source), self.names, made)
        self._last, launched = (None, []), launches.log.count
        before = _torch_random_state(), self._other_random_state
        torch.set_default_dtype(torch.float64 if float64_default else torch.float32)
        record_function = profiler.record_function
        profiler.record_function = _not_recorded  # type: ignore[misc, assignment]
        try:
            with self.tracer.watching() if watched else contextlib.nullcontext():
                results = dict(made["run"](*inputs))
        except NotEmulated as error:
            return _raised(error, source)
        except KernelUnavailable as error:
            raise CannotRun(str(error)) from None
        except Exception as error:
            if is_full_disk(error):
                raise
            return _raised(error, source)
        finally:
            profiler.record_function = record_function  # type: ignore[misc]
            torch.set_default_dtype(torch.float32)
            torch.set_grad_enabled(True)
            self.restore_step()
            self._other_random_state = _other_random_state()  # Slow to read, and only a run can change it.
        optimizer, params = self._last
        drew = before != (_torch_random_state(), self._other_random_state) or _holds_generator(optimizer)
        return Completed(results, optimizer, params, drew, launches.log.count > launched)


@contextlib.contextmanager
def _not_recorded(*arguments: Any, **keywords: Any) -> Iterator[None]:
    """torch labels every step for its profiler, which on small tensors is a large part of the step's time."""
    yield


@functools.lru_cache(maxsize=512)
def _compiled(source: str) -> Any:
    return compile(source, _GENERATED, "exec")


def _torch_random_state() -> list[bytes]:
    devices = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    return [state.numpy().tobytes() for state in (torch.get_rng_state(), *devices)]


def _other_random_state() -> tuple[object, ...]:
    numpys: Any = np.random.get_state()
    return (random.getstate(), numpys[1].tobytes(), numpys[2])


def _holds_generator(optimizer: Any) -> bool:
    kinds = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState)
    return any(isinstance(value, kinds) for value in getattr(optimizer, "__dict__", {}).values())


def _raised(error: Exception, source: str) -> Raised:
    frames = traceback.extract_tb(error.__traceback__)[1:]
    lines = source.splitlines()
    own_line = lines[(frames[0].lineno or 1) - 1].strip() if frames else ""
    theirs = [frame for frame in frames if _is_subjects(frame.filename)]
    if any(frame.name == "compile" and _TRITON_COMPILER.search(frame.filename) for frame in frames):
        return _not_compiled(error, [x for x in theirs if "triton" not in Path(x.filename).parts[-3:-1]])
    site = f"{Path(theirs[-1].filename).name}:{theirs[-1].lineno}" if theirs else own_line
    # A message makes it a refusal, and so does asking for a GPU. torch.optim's checks speak for a subject.
    line = (theirs[-1].line or "") if theirs and theirs[-1] is frames[-1] else ""
    deliberate = bool(re.match(r"(if .*: *)?(raise|assert)\b", line) and (str(error) or "cuda" in line))
    message = " ".join(re.sub(r"\b0x[0-9a-f]+|\x1b\[[\d;]*m", "", str(error)).split())
    message = "".join(x if x.isprintable() else repr(x)[1:-1] for x in message)
    lacking = NotImplementedError | ImportError | torch.OutOfMemoryError
    unsupported = isinstance(error, lacking) or bool(_UNSUPPORTED.search(message))
    return Raised(
        f"{type(error).__name__}: {textwrap.shorten(message, 200, placeholder=' …')}".rstrip(": "),
        site,
        deliberate or unsupported,
        own_line.startswith("optimizer = "),
        bool(theirs),
        unsupported,
        (theirs[-1].line or "") if theirs else "",
    )


def _not_compiled(error: BaseException, frames: list[traceback.FrameSummary]) -> Raised:
    """Triton's errors begin with the kernel's source, and have what is wrong in the last of their causes."""
    while error.__cause__:
        error = error.__cause__
    text = textwrap.shorten(getattr(error, "error_message", None) or str(error), 200, placeholder=" …")
    asserted = type(error).__name__ == "CompileTimeAssertionFailure"
    site = f"{Path(frames[-1].filename).name}:{frames[-1].lineno}" if frames else "Triton's compiler"
    message = f"CompilationError: Triton cannot compile its kernel: {text}"
    return Raised(message, site, asserted, False, bool(frames), in_compiler=True)


def _is_subjects(filename: str) -> bool:
    path = Path(filename)
    if filename.startswith("<") or (
        path.is_relative_to(Path(os.__file__).parent) and "site-packages" not in path.parts
    ):
        return False
    return not path.is_relative_to(_TORCH) or path.is_relative_to(_TORCH / "optim")
