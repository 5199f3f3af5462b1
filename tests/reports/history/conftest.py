import json

import pytest

from truestep import cli

COLUMNS = ["result", "params", "version", "started_at", "duration", "stats_ci_99_a", "stats_ci_99_b"]
COLUMNS += ["stats_q_25", "stats_q_75"]


class History:
    """A folder of asv results. Commit n's hash is n, repeated."""

    def __init__(self, root):
        self.folder, self.out = root / "my results", root / "out"

    def add(self, number, results, machine="box", env="py3.11", **more):
        data = {
            "version": 2,
            "commit_hash": f"{number:04d}" * 10,
            "date": 1_700_000_000_000 + number * 3_600_000,
            "env_name": env,
            "params": {"machine": machine},
            "result_columns": COLUMNS,
            "results": results,
        }
        return self.write(f"{machine}/{number}-{env}.json", json.dumps(data | more))

    def series(self, values, **where):
        """`values` has a list of results for each benchmark."""
        for number, row in enumerate(zip(*values.values(), strict=True)):
            self.add(number, {name: [[x]] for name, x in zip(values, row, strict=True)}, **where)

    def write(self, name, text):
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return path

    def report(self):
        assert cli.main(["report", str(self.folder), "--out", str(self.out)]) == 0
        return (self.out / "summary.md").read_text()


@pytest.fixture
def history(tmp_path):
    return History(tmp_path)
