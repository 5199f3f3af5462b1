import io
import sys

import pytest

from truestep.reports import console
from truestep.reports.run import terminal

LOOP = "SGD (loop): oracle, float16"


@pytest.mark.parametrize(
    ("arguments", "headline"),
    [
        ({}, "No fault was found in truestep."),
        ({"failing": {LOOP: "untested"}}, "Not everything could be checked in truestep's SGD."),
        (
            {"failing": {LOOP: "fault", "SGD (foreach): loop": "untested"}},
            "A fault was found in truestep's SGD.",
        ),
        ({"own_timing": "fault"}, "A fault was found in truestep's SGD."),
        ({"own_timing": "untested"}, "Not everything could be checked in truestep's SGD."),
    ],
)
def test_the_verdict_counts_our_faults_and_not_torchs(results, arguments, headline, capsys):
    terminal.show(results(**arguments), brief=True)
    assert capsys.readouterr().out.splitlines()[-1] == headline


def test_the_tables(results, capsys):
    terminal.show(results({LOOP: "fault"}), brief=False)
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    for expected in (
        "loop FAULT",
        "fused-triton (emulated) 0.75",
        "resnet50, float32, 2 threads",
        "SGD truestep fused-cpu 10 ms ±10% 2.50× torch foreach 9.0 90% 0.0",
        "SGD torch foreach 25 ms ±20% 1.00× torch foreach 3.6 36% 2.0 3",
        "SGD torch fused wrong result",
        "FAULT oracle truestep.impl.optim:SGD",
        "SGD (loop): it went astray",
    ):
        assert expected in lines


def test_a_reason_stays_text(results, capsys):
    reason = "[bold red]at [0, 1][/] :smile: {0}"
    terminal.show(results({LOOP: "fault"}, reason + "\x1b[2J"), brief=True)
    shown = capsys.readouterr().out
    assert shown.count(reason) == 2
    assert "\x1b" not in shown


@pytest.mark.parametrize("is_terminal", [False, True])
def test_progress_shows_on_a_terminal_only(is_terminal, monkeypatch):
    stream = io.StringIO()
    stream.isatty = lambda: is_terminal
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setenv("TERM", "xterm")
    with console.progress("verify") as progress:
        progress("Adam [loop]", 3, 7)
    assert ("3/7" in stream.getvalue() and "Adam [loop]" in stream.getvalue()) == is_terminal
    assert bool(stream.getvalue()) == is_terminal
