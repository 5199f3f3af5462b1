"""`run`, `verify` and `bench`."""

import itertools
import json
from argparse import Namespace
from typing import Any

import torch

from truestep.bench import contenders, environment, shapes
from truestep.bench import sweep as bench
from truestep.bench.suites.workloads import WORKLOADS
from truestep.commands.verifying import Verification
from truestep.impl import native
from truestep.reports import console, files, junit, markdown, page, tables, terminal
from truestep.verify.probe import request
from truestep.verify.probe.findings import Verdict
from truestep.verify.subject import usable_device

FORMAT = 1


def execute(options: Namespace) -> Verdict:
    """Whatever is wrong with the request is found before the long work starts."""
    command, seed = options.command, options.seed
    device = usable_device(options.device)
    verification = None if command == "bench" else Verification(options)
    if command != "verify":
        fields = contenders.fields(options.targets, request.assignments(options.set))
        cases = _cases(options, device)
        native.compiler()
    found: dict[str, Any] = {
        "format": FORMAT,
        "command": command,
        "environment": environment.describe(device, seed),
    }
    page_path = options.out / ("index.html" if command == "run" else f"{command}.html")
    outputs = [(page_path, page.render), (options.json or options.out / f"{command}.json", _json)]
    if verification:
        outputs.append((options.junit or options.out / f"{command}.xml", junit.render))
        outputs.append((options.markdown or options.out / f"{command}.md", markdown.render))
    files.check_writable(*(path for path, _ in outputs))

    interrupted = False
    if verification:
        found |= verification.run()
        interrupted = verification.interrupted
    if command != "verify" and not interrupted:
        effort = bench.QUICK if command == "run" else bench.CAREFUL
        try:
            with console.progress("bench") as progress:
                found |= bench.sweep(
                    fields,
                    cases,
                    device=device,
                    effort=effort,
                    compiled=options.compile,
                    seed=seed,
                    progress=progress,
                )
        except KeyboardInterrupt:
            if not verification:
                raise
            interrupted = True
    found["interrupted"] = interrupted

    try:
        for path, render in reversed(outputs):
            files.write(path, render(found))
    finally:  # A full disk does not lose minutes of results, and neither does a closed pipe.
        terminal.show(found, brief=command == "run")
    print(f"Report: {page_path}")
    if interrupted:
        raise KeyboardInterrupt
    return tables.verdict(found)


def _json(results: tables.Results) -> str:
    return json.dumps(results, indent=1, allow_nan=False) + "\n"


def _cases(options: Namespace, device: str) -> list[bench.Case]:
    workloads, usual = options.workload or WORKLOADS, torch.get_num_threads()
    dtypes, threads = ["float32"], [usual]
    if options.command == "bench":
        dtypes = options.dtype or dtypes
        threads = options.threads or ([1, usual] if device == "cpu" else threads)
    found = {workload: shapes.read(workload) for workload in workloads}
    distinct = dict.fromkeys(itertools.product(found, dtypes, threads))
    cases = [bench.Case(workload, dtype, count, found[workload]) for workload, dtype, count in distinct]
    for case in cases:
        case.check_room(device)
    return cases
