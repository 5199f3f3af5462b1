"""`run`, `verify`, `bench` and `converge`."""

import json
from argparse import Namespace
from typing import Any

from truestep.bench import verdict
from truestep.bench.measure import environment
from truestep.commands.converging import Convergence
from truestep.commands.timing import Timing
from truestep.commands.verifying import Verification
from truestep.reports.run import junit, markdown, page, tables, terminal
from truestep.verify.core import outputs
from truestep.verify.core.devices import usable_device
from truestep.verify.core.results import Verdict

FORMAT = 1


def execute(options: Namespace) -> Verdict:
    """Whatever is wrong with the request is found before the long work starts."""
    command = options.command
    device = usable_device(options.device)
    verification = Verification(options) if command in ("run", "verify") else None
    timing = Timing(options, device) if command in ("run", "bench") else None
    convergence = Convergence(options, device) if command in ("run", "converge") else None
    found: dict[str, Any] = {
        "format": FORMAT,
        "command": command,
        "environment": environment.describe(device, options.seed),
    }
    page_path = options.out / ("index.html" if command == "run" else f"{command}.html")
    wanted = [(page_path, page.render), (options.json or options.out / f"{command}.json", _json)]
    if verification:
        wanted.append((options.junit or options.out / f"{command}.xml", junit.render))
        wanted.append((options.markdown or options.out / f"{command}.md", markdown.render))
    outputs.check_writable(*(path for path, _ in wanted))

    interrupted = False
    if verification:
        found |= verification.run()
        interrupted = verification.interrupted
    try:
        if timing and not interrupted:
            found |= timing.run()
        if convergence and not interrupted:
            found["convergence"] = convergence.found
            convergence.run()
    except KeyboardInterrupt:
        if not (verification or found.get("convergence")):
            raise
        interrupted = True
    found["interrupted"] = interrupted
    found["verdict"] = overall = verdict.of_results(found)

    try:
        for path, render in reversed(wanted):
            outputs.write(path, render(found))
    finally:  # A full disk does not lose minutes of results, and neither does a closed pipe.
        terminal.show(found, brief=command == "run")
    print(f"Report: {page_path}")
    if interrupted:
        raise KeyboardInterrupt
    return overall


def _json(results: tables.Results) -> str:
    return json.dumps(results, indent=1, allow_nan=False) + "\n"
