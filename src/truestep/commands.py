"""What `run`, `verify` and `bench` do."""

import itertools
import json
from argparse import Namespace
from typing import Any

import torch

from truestep.bench import environment
from truestep.bench import sweep as bench
from truestep.bench.suites.workloads import WORKLOADS
from truestep.reports import files, page, tables, terminal
from truestep.verify import registry, results
from truestep.verify import sweep as verify
from truestep.verify.subject import usable_device

FORMAT = 1


def execute(options: Namespace) -> results.Verdict:
    """Run a parsed command. Whatever is wrong with the request is found before the long work starts."""
    command, seed = options.command, options.seed
    device = usable_device(options.device)
    entries = registry.select(options.targets)
    cases = [] if command == "verify" else _cases(options, device)
    found: dict[str, Any] = {
        "format": FORMAT,
        "command": command,
        "environment": environment.describe(device, seed),
    }
    page_path = options.out / ("index.html" if command == "run" else f"{command}.html")
    json_path = options.json or options.out / f"{command}.json"
    files.check_writable(page_path, json_path)

    if command != "bench":
        jobs = options.jobs or verify.default_jobs()
        with terminal.progress("verify") as progress:
            outcomes = verify.sweep(
                entries, device=device, seed=seed, thorough=options.thorough, jobs=jobs, progress=progress
            )
        found |= results.to_json(outcomes, options.out / "reproducers")
    if command != "verify":
        effort = bench.QUICK if command == "run" else bench.CAREFUL
        with terminal.progress("bench") as progress:
            found |= bench.sweep(entries, cases, device=device, effort=effort, seed=seed, progress=progress)

    try:
        files.write(json_path, json.dumps(found, indent=1, allow_nan=False) + "\n")
        files.write(page_path, page.render(found))
    finally:  # A full disk does not lose minutes of results, and neither does a closed pipe.
        terminal.show(found, brief=command == "run")
    print(f"Report: {page_path}")
    return tables.verdict(found)


def _cases(options: Namespace, device: str) -> list[bench.Case]:
    workloads, usual = options.workload or WORKLOADS, torch.get_num_threads()
    dtypes, threads = ["float32"], [usual]
    if options.command == "bench":
        dtypes = options.dtype or dtypes
        threads = options.threads or ([1, usual] if device == "cpu" else threads)
    return list(dict.fromkeys(itertools.starmap(bench.Case, itertools.product(workloads, dtypes, threads))))
