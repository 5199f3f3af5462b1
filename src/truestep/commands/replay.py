"""`replay`."""

import json
from argparse import Namespace
from collections import Counter
from typing import Any

from truestep.reports import text
from truestep.verify.core import outputs
from truestep.verify.core.devices import usable_device
from truestep.verify.core.errors import CannotRun
from truestep.verify.core.results import Verdict
from truestep.verify.replay import Recording


def execute(options: Namespace) -> Verdict:
    device = usable_device(options.device)
    recordings = list(map(Recording.read, options.files))
    if options.json and options.json.resolve() in (path.resolve() for path in options.files):
        raise CannotRun(f"--json would overwrite the recordings in {options.json}. Choose another file.")
    outputs.check_writable(*filter(None, [options.json]))
    found: list[dict[str, Any]] = []
    total: Counter[str] = Counter()
    for recording in recordings:
        results = []
        for result in recording.results(device):
            results.append(result)
            if result.verdict != "same":
                print(text.printable(f"{result.verdict:<11}{result.name}: {result.reason}"), flush=True)
        total += (counts := Counter(result.verdict for result in results))
        tally = (
            ", ".join(f"{count} {verdict}" for verdict, count in counts.most_common()) or "nothing to replay"
        )
        print(
            text.printable(
                f"{recording.path} ({recording.upstream}), {text.counted(len(results), 'case')}: {tally}."
            )
        )
        cases = [result._asdict() for result in results]
        found.append({"file": str(recording.path), "upstream": recording.upstream, "cases": cases})
    if options.json:
        stored = {"format": 1, "command": "replay", "files": found}
        outputs.write(options.json, json.dumps(stored, indent=1) + "\n")
    if total["differs"]:
        return "fault"
    if total["unreadable"]:
        raise CannotRun(f"{text.counted(total['unreadable'], 'case')} could not be read.")
    return "pass" if all(file["cases"] for file in found) else "untested"
