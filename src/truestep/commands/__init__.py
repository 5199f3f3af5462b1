"""What each command does, once its arguments are parsed."""

from argparse import Namespace

from truestep.commands import run, selftest, upgrades
from truestep.verify.probe.findings import Verdict

_COMMANDS = {"selftest": selftest.execute, "record": upgrades.record, "changes": upgrades.changes}


def execute(options: Namespace) -> Verdict:
    return _COMMANDS.get(options.command, run.execute)(options)
