"""What each command does, once its arguments are parsed."""

import importlib
from argparse import Namespace

from truestep.verify.core.results import Verdict

# Loaded on demand: `gate` and `report` need no torch, and the others no asv.
_COMMANDS = {
    "gate": "gate.execute",
    "bisect": "gate.bisect",
    "replay": "replay.execute",
    "report": "report.execute",
    "selftest": "selftest.execute",
    "record": "upgrades.record",
    "changes": "upgrades.changes",
}


def execute(options: Namespace) -> Verdict:
    module, function = _COMMANDS.get(options.command, "run.execute").split(".")
    verdict: Verdict = getattr(importlib.import_module(f"{__name__}.{module}"), function)(options)
    return verdict
