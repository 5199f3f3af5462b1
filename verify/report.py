"""Reports a violation as a finding with a reproducer, and runs that reproducer.

Reproducers that users have stored import `reproduce` from here.
"""

import dataclasses
import pprint
from collections.abc import Callable
from typing import Any

from truestep.verify.core import worker
from truestep.verify.core.errors import CannotRun, Violation
from truestep.verify.core.evidence import Evidence
from truestep.verify.core.hypothesis_runner import Failure
from truestep.verify.core.results import Finding, Result

_GONE = "The fault is gone."
_SCRIPT = '''"""Exits 1 while the fault is there, and 0 once it is fixed."""

{imports}

example = {example}
raise SystemExit(truestep.reproduce({arguments}))
'''


def script(subject: str, name: str, example: Any, imports: str = "", **options: Any) -> str:
    """A reproducer. `subject` is source code, which may use a name that `imports` binds."""
    arguments = [subject, repr(name), "example", *(f"{key}={value!r}" for key, value in options.items())]
    return _SCRIPT.format(
        imports=f"import truestep\n{imports}".strip(),
        example=pprint.pformat(_plain(example), width=100, sort_dicts=False).replace("\n", "\n" + " " * 10),
        arguments=", ".join(arguments),
    )


def _plain(example: Any) -> Any:
    """Dataclasses become dicts of the fields that differ from their defaults."""
    if isinstance(example, tuple):
        return tuple(map(_plain, example))
    if not dataclasses.is_dataclass(example):
        return example
    values = [(field, getattr(example, field.name)) for field in dataclasses.fields(example)]
    return {field.name: _plain(value) for field, value in values if value != field.default}


def fault(name: str, failure: Failure[Any], opening: str = "", **fields: Any) -> Finding:
    """`fields` are further fields of the Finding."""
    violation = failure.violation
    summary = f"{opening}{violation}"
    fields = {"input": repr(_plain(failure.example)), **fields}
    return Finding(
        "fault",
        name,
        summary[0].upper() + summary[1:],
        right=violation.expected,
        seen=violation.actual,
        **fields,
    )


def conclude(
    result: Result, name: str, evidence: Evidence, failure: Failure[Any] | None, **options: str
) -> None:
    """Add a built-in component's property to its result. `options` are those of `truestep.reproduce`."""
    tally = result.tallies[name] = evidence.tally(found_fault=failure is not None)
    if failure:
        source = script(repr(result.target), name, failure.example, **options)
        result.findings.append(fault(name, failure, script=source))
    elif gap := tally.gap():
        result.findings.append(Finding("untested", name, gap[0].upper() + gap[1:]))


def reproduce(test: Callable[..., None], *arguments: Any) -> int:
    """Check one property on one example. Returns an exit status."""
    try:
        test(*arguments, Evidence())
    except Violation as violation:
        print(violation)
        return 1
    print(_GONE)
    return 0


def in_a_child(attempt: Callable[[], int]) -> int:
    """Runs a reproducer whose fault was a crash or a hang. Returns an exit status."""
    told: list[int] = []
    ended = worker.supervise(lambda tell, announce: tell(attempt()), worker.Limits(), told.append)
    if not (told or ended.death):
        raise CannotRun(ended.error or ended.bug)
    print(f"It {ended.death}." if ended.death else "It returns, with a wrong result." if told[0] else _GONE)
    return 1 if ended.death else told[0]
