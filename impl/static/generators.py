"""Random generators while a guard is open.

A draw that becomes part of the program is left to the runs, so recording gives it back to the generator.
Setting a seed is no operation, and Python's and NumPy's draws are none either. Both show in the generators'
states, and are refused.
"""

import contextlib
import pickle
import random
import threading
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from truestep.impl.static import context
from truestep.impl.static.core import Core
from truestep.impl.static.tape import Step

KINDS = (torch.Generator, random.Random, np.random.RandomState, np.random.Generator)
_SEEDED = (
    "A generator's seed or state was set while recording, which runs would not repeat. Set it outside "
    "program_guard: before the guard for the parameters, and before a run for that run's draws."
)
_UNKNOWN = (
    "A draw uses a generator that was made while recording, or that is out of the guard's sight. Runs would "
    "not make it again. Make it before program_guard, and keep it in a variable or in the module."
)


class _Stream:
    """One of torch's generators."""

    def __init__(self, generator: torch.Generator) -> None:
        self.generator = generator
        self.first = self.expected = self._state()
        self.seeded = False
        self.draws: list[tuple[torch.Tensor, Step | None]] = []
        """The state before each draw that may yet be given back."""

    def observe(self) -> None:
        state = self._state()
        if not _equal(state, self.expected):
            # A state that is new, and that no seed gives, may come from another thread's draws.
            earlier = any(_equal(state, x) for x in (self.first, *(x for x, _ in self.draws)))
            self.draws, self.expected = [], state
            self.seeded |= earlier or threading.active_count() == 1 or self.is_just_seeded()

    def drew(self, step: Step | None) -> None:
        self.draws.append((self.expected, step))
        self.expected = self._state()

    def advance(self) -> None:
        """Move on as a draw would, so that going back to an earlier seed or state shows."""
        with context.unobserved(), torch._C._DisableFuncTorch():
            torch.rand(1, generator=self.generator, device=self.generator.device)
        self.drew(None)

    def give_back(self, core: Core) -> None:
        self.observe()
        state = None
        while self.draws and ((step := self.draws[-1][1]) is None or step in core.recorded_steps):
            state, _ = self.draws.pop()
        if state is not None:
            self.set(state)

    def accept(self) -> None:
        self.expected, self.seeded, self.draws = self._state(), False, []

    def set(self, state: torch.Tensor) -> None:
        with context.unobserved():
            self.generator.set_state(state)
        self.expected = state

    def _state(self) -> torch.Tensor:
        with context.unobserved():
            return self.generator.get_state()

    def is_just_seeded(self) -> bool:
        with context.unobserved():
            fresh = torch.Generator(self.generator.device).manual_seed(self.generator.initial_seed())
            return _equal(self.expected, fresh.get_state())


class Generators:
    """The global ones, and those that the guard's caller and the modules hold."""

    def __init__(self, core: Core) -> None:
        self._core = core
        self._streams: dict[int, _Stream] = {}
        self._others: dict[int, tuple[Any, Any]] = {}
        """Python's and NumPy's, each with the state that it should be in."""
        self.unseeded = False
        """Whether the operating system has been asked for random numbers."""
        self.add([torch.default_generator, *torch.cuda.default_generators, random, np.random])

    def add(self, generators: Iterable[Any]) -> None:
        for x in generators:
            if isinstance(x, torch.Generator):
                if _address(x) not in self._streams:
                    stream = self._streams[_address(x)] = _Stream(x)
                    if context.in_forward() or stream.is_just_seeded():
                        stream.advance()
            elif id(x) not in self._others and not isinstance(x, random.SystemRandom):
                self._others[id(x)] = x, _state_of(x)

    def recorded(self, generator: torch.Generator | None, device: torch.device) -> None:
        """A draw has been added to the program."""
        stream, problem = self._stream(generator, device)
        if problem:
            raise NotImplementedError(problem)
        if stream:
            stream.advance()

    @contextlib.contextmanager
    def drawing(self, generator: torch.Generator | None, device: torch.device, step: Step) -> Iterator[None]:
        """Around a real draw, which the program may come to use."""
        stream, problem = self._stream(generator, device)
        step.problem = step.problem or problem
        if stream and not context.in_forward():
            stream.give_back(self._core)
        yield
        if stream:
            stream.drew(step)

    @contextlib.contextmanager
    def setting_up(self) -> Iterator[None]:
        """Around a draw of a tensor's first value. The seeds and draws so far were for that."""
        self.give_back()
        yield
        self.accept_others()
        for stream in self._streams.values():
            stream.accept()

    def accept_others(self) -> None:
        self.unseeded = False
        self._others = {key: (x, _state_of(x)) for key, (x, _) in self._others.items()}

    def check_others(self) -> None:
        used = [x for x, state in self._others.values() if _state_of(x) != state]
        names = [getattr(x, "__name__", None) or f"a {type(x).__qualname__}" for x in used]
        if names or self.unseeded:
            raise NotImplementedError(
                f"Numbers were drawn from {names[0] if names else 'a new generator'} while recording, and "
                "every run would reuse them. Draw with torch and choose with torch.where, or draw outside "
                "program_guard and feed them."
            )

    @contextlib.contextmanager
    def in_forward(self) -> Iterator[None]:
        """A forward leaves every generator as it was, whether or not it can be recorded."""
        before = {}
        for key, stream in self._streams.items():
            stream.observe()
            before[key] = stream.expected, stream.seeded, list(stream.draws)
            stream.advance()
        try:
            yield
            self.check_others()
            self.give_back()
            if any(x.seeded and not (key in before and before[key][1]) for key, x in self._streams.items()):
                raise NotImplementedError(_SEEDED)
        except BaseException:
            for key, stream in self._streams.items():
                state, stream.seeded, stream.draws = before.get(key, (stream.first, False, []))
                stream.set(state)
            self._restore_others()
            raise

    def give_back(self) -> None:
        for stream in self._streams.values():
            stream.give_back(self._core)

    def restore(self) -> None:
        for stream in self._streams.values():
            stream.set(stream.first)
        self._restore_others()

    def _restore_others(self) -> None:
        self.unseeded = False
        for generator, state in self._others.values():
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = pickle.loads(state)
            elif hasattr(generator, "set_state"):
                generator.set_state(pickle.loads(state))
            else:
                generator.setstate(state)

    def _stream(self, generator: Any, device: torch.device) -> tuple[_Stream | None, str | None]:
        if generator is None and device.type != "cpu":
            if not (own := getattr(getattr(torch, device.type, None), "default_generators", ())):
                return None, None
            self.add([generator := own[device.index or 0]])
        if (stream := self._streams.get(_address(generator or torch.default_generator))) is None:
            return None, _UNKNOWN
        stream.observe()
        return stream, _SEEDED if stream.seeded else None


def _address(generator: Any) -> int:
    """The dispatcher passes on another Python object for the same generator."""
    return int(generator._cdata)


def _state_of(generator: Any) -> Any:
    """Pickled where it has arrays, so that two can be compared."""
    if isinstance(generator, np.random.Generator):
        return pickle.dumps(generator.bit_generator.state)
    if hasattr(generator, "get_state"):
        return pickle.dumps(generator.get_state(legacy=False))
    return generator.getstate()


def _equal(first: torch.Tensor, second: torch.Tensor) -> bool:
    with context.unobserved():
        return torch.equal(first, second)
