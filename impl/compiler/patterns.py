"""Traces a new rule under each pattern of options that it can tell apart, so that a mistake shows at once."""

import functools
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from truestep.impl.compiler.graph import Node
from truestep.impl.compiler.program import Program, Switches
from truestep.impl.compiler.tracing import Options, Rule, State, trace_afresh

MOST_PATTERNS = 512
"""Those nearest to the defaults come first."""

_Pattern: TypeAlias = Mapping[str, bool | str | None]


def check(rule: Rule, defaults: Switches) -> None:
    """Raises what the rule raises with its defaults, and any misuse of the language under other options."""
    _check_state_keys(rule.__name__, list(_variants(rule, dict(defaults))))


class _Watched:
    """Options that note what the rule does with those that are None or strings by default."""

    def __init__(
        self, h: Options, defaults: _Pattern, asked: dict[str, None], strings: dict[str, Any]
    ) -> None:
        self._h, self._defaults, self._asked, self._strings = h, defaults, asked, strings

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._h, name)
        if not isinstance(self._defaults.get(name, False), bool):
            self._asked[name] = None
        if not isinstance(value, str):
            return value
        watched = _String(value)
        watched.compared_with = self._strings.setdefault(name, {value: None})
        return watched


class _String(str):
    compared_with: dict[str, None]
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if type(other) is str:
            self.compared_with[other] = None
        return super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return self.__eq__(other) is not True


def _variants(rule: Rule, defaults: _Pattern) -> Iterator[list[Program]]:
    asked: dict[str, None] = {}
    strings: dict[str, dict[str, None]] = {}

    @functools.wraps(rule)
    def watched(param: Node, grad: Node, state: State, h: Any) -> Mapping[str, Node]:
        options: Any = _Watched(h, defaults, asked, strings)
        return rule(param, grad, state, options)

    all_on = {name: x if isinstance(x, str) else True for name, x in defaults.items()}
    pending: deque[_Pattern] = deque([{}, all_on])
    """Each has the options that are settled. The others are at their defaults, and are varied from there."""
    for count in range(MOST_PATTERNS):
        if not pending:
            return
        settled = dict(pending.popleft())
        asked.clear()
        try:
            yield _over_steps(watched, tuple({**defaults, **settled}.items()), asked)
        except Exception as error:
            if not count:
                raise
            # Any other error may be the rule's answer to options that make no sense together.
            if isinstance(error, TypeError | AttributeError) and "NoneType" not in str(error):
                error.add_note(f"That is with {_described(settled, defaults)}.")
                raise
        for name in [name for name in asked if name not in settled and name != "maximize"]:
            default = defaults[name]
            values = strings[name] if isinstance(default, str) else [True, False]
            pending += [{**settled, name: x} for x in values if x != default]
            settled[name] = default


def _described(settled: _Pattern, defaults: _Pattern) -> str:
    words = {True: "on", False: "off or zero"}
    changed = {name: x for name, x in settled.items() if x != defaults[name] and name != "maximize"}
    return " and ".join(
        f"{name} {words[x] if isinstance(x, bool) else repr(x)}" for name, x in changed.items()
    )


def _over_steps(rule: Rule, switches: Switches, asked: dict[str, None]) -> list[Program]:
    """The rule with no state, and then with all that it made or looked for."""
    first = trace_afresh(rule, switches, frozenset(), asked)
    if not first.absent:
        return [first]
    keys = frozenset([*first.state_keys, *first.per_tensor_keys, *first.numbers, *first.absent])
    return [first, trace_afresh(rule, switches, keys, asked)]


def _check_state_keys(name: str, variants: list[list[Program]]) -> None:
    """Refuse state that would keep its first value for ever, as after a slip in the spelling of its key.

    A rule may leave a key alone under some options, or on some steps, if it returns it under others, and does
    not return another in its place.
    """
    read = {key for variant in variants for x in variant for key in (*x.initial, *x.absent)}
    returned = list(map(_returned, variants))
    for variant, own in zip(variants, returned, strict=True):
        for key in sorted({key for x in variant for key in x.unreturned | x.absent} - own):
            elsewhere = [keys for keys in returned if key in keys]
            instead = ", ".join(map(repr, sorted(own.difference(read, *elsewhere))))
            if instead or not elsewhere:
                raise TypeError(
                    f"{name} uses the state {key!r} but does not return it, so it never changes."
                    + (f" It returns {instead}, which it never reads." if instead else "")
                    + f" Return its new value under {key!r}, or its old one if it is meant to stay."
                )


def _returned(programs: list[Program]) -> set[str]:
    return {key for x in programs for key in (*x.outputs, *x.numbers) if key not in (*x.unreturned, "param")}
