"""Finds the classes that a request's targets name. Even their import happens in a worker."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from truestep.impl.spelling import did_you_mean
from truestep.verify.core import signature, targets
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.pool import Job, Pool
from truestep.verify.core.request import Request
from truestep.verify.core.targets import Target


def resolve(pool: Pool, given: Sequence[Target], request: Request) -> list[Target]:
    """Each class that the targets name, once."""
    jobs = {
        each: Job(
            functools.partial(
                _expand, each, [] if request.factory or each not in given else list(request.fixed)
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


def _expand(each: Target, fixed: list[str], tell: Callable[[Any], None], announce: object) -> None:
    found = targets.expand(each)
    for name in fixed if each.name else ():  # In a whole module, some classes may lack the argument.
        cls = getattr(targets.load(each), each.name)
        if not (signature.accepts(cls, name) or name in signature.read(cls, {}).forwarded):
            known = list(signature.read(cls, {}).defaults)
            raise CannotRun(f"{each} has no argument {name!r} to set.{did_you_mean(name, known)}")
    tell(found)
