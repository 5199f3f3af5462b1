"""`run`, `verify`, `bench` and `converge`."""

import functools
import json
import sys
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
        "interrupted": False,
    }
    page_path = options.out / ("index.html" if command == "run" else f"{command}.html")
    wanted = [(page_path, page.render), (options.json or options.out / f"{command}.json", _json)]
    if verification:
        wanted.append((options.junit or options.out / f"{command}.xml", junit.render))
        wanted.append((options.markdown or options.out / f"{command}.md", markdown.render))
    outputs.check_writable(*(path for path, _ in wanted))

    if verification:
        found |= verification.run()
    stopped_by: BaseException | None = KeyboardInterrupt() if found["interrupted"] else None
    try:
        if timing and not stopped_by:
            found |= timing.run()
        if convergence and not stopped_by:
            found["convergence"] = convergence.found
            convergence.run()
    except (Exception, KeyboardInterrupt) as error:  # What was found before it is still shown.
        if not (verification or found.get("convergence")):
            raise
        found["interrupted"], stopped_by = True, error
    found["verdict"] = overall = verdict.of_results(found)

    files = (
        {path: functools.partial(str, text) for path, text in verification.files.items()}
        if verification
        else {}
    )
    try:  # A full disk does not lose minutes of results, and neither does a closed pipe.
        terminal.show(found, brief=command == "run")
        sys.stdout.flush()
    finally:
        outputs.write_all(files | {path: functools.partial(render, found) for path, render in wanted[::-1]})
    print(f"Report: {page_path}")
    if stopped_by:
        raise stopped_by
    return overall


def _json(results: tables.Results) -> str:
    return json.dumps(results, indent=1, allow_nan=False) + "\n"
