"""Finds the classes that a request's targets name. Even their import happens in a worker."""

import contextlib
import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

from truestep.impl.spelling import did_you_mean
from truestep.verify.core import signature, targets
from truestep.verify.core.baseline import Baseline
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.pool import Job, Pool
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target

Context: TypeAlias = Callable[[], contextlib.AbstractContextManager[None]]


def resolve(
    pool: Pool, given: Sequence[Target], request: Request, around: Context = contextlib.nullcontext
) -> list[Target]:
    """Each class that the targets name, once. They are imported inside `around()`."""
    jobs = {
        each: Job(
            functools.partial(
                _expand, around, each, [] if request.factory or each not in given else list(request.fixed)
            )
        )
        for each in (*given, request.factory, request.against)
        if each
    }
    pool.start(pool.jobs if len(given) > 1 or not given[0].name else 1)
    pool.run(list(jobs.values()))
    for each, job in jobs.items():
        assert job.ended
        if job.ended.death and each in given:
            job.told = [each]  # It will die again, and that is a finding about it alone.
        elif job.ended.death:
            raise CannotRun(f"Importing {each.source} failed: it {job.ended.death}.")
        if problem := job.ended.error or job.ended.bug:
            raise CannotRun(problem)
    return list(dict.fromkeys(found for each in given for found in jobs[each].told))


def _expand(
    around: Context, each: Target, fixed: list[str], tell: Callable[[Any], None], announce: object
) -> None:
    with around():
        found = targets.expand(each)
    for name in fixed if each.name else ():  # In a whole module, some classes may lack the argument.
        cls = getattr(targets.load(each), each.name)
        if not (signature.accepts(cls, name) or name in signature.read(cls, {}).forwarded):
            known = list(signature.read(cls, {}).defaults)
            raise CannotRun(f"{each} has no argument {name!r} to set.{did_you_mean(name, known)}")
    tell(found)


def with_spellings(pool: Pool, baseline: Baseline, classes: Sequence[Target]) -> Baseline:
    """The baseline, knowing which of its lines name one of the classes in another way.

    A line's target is imported only if it shares its class's name or its package with one of the classes.
    """
    by_source: dict[str, dict[str, str]] = {}
    for text in {entry.target for entry in baseline.entries}:
        with contextlib.suppress(CannotRun):
            named = Target.parse(text)
            akin = [x for x in classes if x.name and (x.name == named.name or _root(x) == _root(named))]
            if akin and (named not in classes or any(x.name == named.name and x != named for x in akin)):
                source = named.source
                if named.is_file and not Path(source).expanduser().exists():  # The run may start elsewhere.
                    source = str(baseline.path.parent / source)
                by_source.setdefault(source, {})[text] = named.name
                for each in akin:
                    by_source.setdefault(each.source, {})[str(each)] = each.name
    jobs = [Job(functools.partial(_homes, source, names)) for source, names in sorted(by_source.items())]
    pool.run(jobs)
    return replace(baseline, homes={text: home for job in jobs for text, home in (job.told or {}).items()})


def _root(target: Target) -> str:
    """Its top-level package, or the name of its file."""
    return Path(target.source).stem if target.is_file else target.source.partition(".")[0]


def _homes(source: str, names: dict[str, str], tell: Callable[[Any], None], announce: object) -> None:
    module = targets.load(Target(source))
    tell({text: targets.home(module, name) for text, name in names.items() if hasattr(module, name)})
