"""`selftest`."""

import dataclasses
import json
from argparse import Namespace

from truestep.commands import workers
from truestep.reports import console
from truestep.verify.blackbox import selftest
from truestep.verify.blackbox.catalogue import CATALOGUE
from truestep.verify.blackbox.task import task
from truestep.verify.core import outputs
from truestep.verify.core.request import Request
from truestep.verify.core.results import Verdict
from truestep.verify.core.tasks import TaskQueue


def execute(options: Namespace) -> Verdict:
    optimizers = workers.shard(options, CATALOGUE)
    outputs.check_writable(*filter(None, [options.json]))
    with workers.pool(options) as pool, console.progress("selftest") as progress:
        tasks = [task(*each) for each in selftest.work(optimizers, Request(seed=options.seed))]
        subjects = TaskQueue(pool, tasks).run(progress)
    scores = list(map(selftest.score, optimizers, subjects))
    for score in scores:
        print(f"{score.result:<12}{score.name:<30}{', '.join(score.found) or score.planted or ''}".rstrip())
    print(f"\n{selftest.summary(scores)}")
    if options.json:
        found = {
            "format": 1,
            "command": "selftest",
            "seed": options.seed,
            "specimens": list(map(dataclasses.asdict, scores)),
        }
        outputs.write(options.json, json.dumps(found, indent=1) + "\n")
    return selftest.verdict(scores)
