"""Which modules a pattern needs. Leaving one out that has a match would leave its cases unmeasured."""

import pytest

from truestep.bench.gate.sources.asv import outline
from truestep.verify.core.errors import CannotRun

SUITE = {
    "__init__": "",
    "base": "class Common:\n    params = ['small']\n    def time_shared(self, size): pass",
    "graphs": "from .base import Common\nclass Paths(Common):\n    def time_walk(self, size): pass",
    "plain": "def time_parse(): pass\ndef track_size(): return 1",
    "env/site": "def time_parse(): pass",
    "deep/__init__": "",
    "deep/io": "import lib\nclass Read:\n    params = lib.FORMATS\n    def time_read(self, kind): pass",
}
ALL = {"base", "graphs", "plain", "deep", "deep.io"}


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.py").write_text(text)
    return folder


@pytest.mark.parametrize(
    ("pattern", "needed"),
    [
        ("time_parse", {"plain"}),
        ("time_shared", {"base", "graphs"}),
        (r"^graphs\.Paths\.time_walk.*small", {"graphs"}),
        ("graphs.Paths.time_walk('small')", {"graphs"}),
        ("time_parse|time_read", {"plain", "deep", "deep.io"}),
        ("plain.(time|track)_", {"plain"}),
        ("time_parses?", {"plain"}),
        ("gra.*time_walk$", {"graphs"}),
        (r"\w+time_read\(x|time_parse", {"plain", "deep", "deep.io"}),
        ("(time_parse|time_read)?", ALL),
        ("(?i)time_PARSE", ALL),
        ("small", {"base", "graphs", "deep", "deep.io"}),
        ("csv", {"deep", "deep.io"}),
        ("(?i)PARSE", ALL),
        (".*walk", ALL),
        ("(", ALL),
    ],
)
def test_only_modules_that_can_match_are_imported(tmp_path, pattern, needed):
    assert ALL - set(outline.left_out([write(tmp_path, SUITE)], [pattern])) == needed
    assert outline.left_out([tmp_path], []) == []


@pytest.mark.parametrize(
    "source",
    [
        "for name in ('a', 'b'): globals()[f'time_{name}'] = print",
        "class Made: pass\nsetattr(Made, 'time_' + 'x', print)",
        "from lib.benchmarks import *",
        "import lib\nclass Mine(lib.Base): pass",
        "def it(): pass\nit.benchmark_name = 'time_' + 'x'",
        "Made = type('Made', (), lib.METHODS)",
        "def syntax error",
    ],
)
def test_a_module_that_may_make_up_names_is_imported(tmp_path, source):
    write(tmp_path, {**SUITE, "made": source})
    assert "made" not in outline.left_out([tmp_path], ["time_parse"])
    assert "made" in outline.left_out([tmp_path], ["plain.time_parse"])
    assert len(outline.check_patterns(tmp_path, ["time_x"])) == 1


def test_a_mistyped_pattern_is_refused_unless_a_parameter_may_match_it(tmp_path):
    write(tmp_path, SUITE)
    assert outline.check_patterns(tmp_path, ["time_walk", "small", "Read"]) == []
    for pattern in ("time_prase", "plain.tiem_parse"):
        with pytest.raises(CannotRun, match=r"No benchmark matches .* Did you mean (plain\.)?time_parse"):
            outline.check_patterns(tmp_path, [pattern])
    assert outline.check_patterns(tmp_path, ["Pahts"])[0].endswith("compute. Did you mean Paths?")
