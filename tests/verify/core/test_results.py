import pytest

from truestep.verify.core.results import Finding, Result, Tally, merged, overall

TESTED, IDLE = Tally(examples=5, moved=5), Tally(examples=5)
REQUIRED, MISSED = Tally(examples=5, moved=5, required=True), Tally(examples=5, required=True)
ABSENT = Tally(inapplicable="it has no such option")


def result(*tallies, **fields):
    return Result(
        "target", tallies={str(i): x for i, x in enumerate(tallies)}, **{"finished": True, **fields}
    )


@pytest.mark.parametrize(
    ("tallies", "verdict"),
    [
        ([], "untested"),
        ([ABSENT], "untested"),
        ([TESTED, ABSENT, ABSENT], "pass"),
        ([TESTED, TESTED, IDLE], "pass"),
        ([TESTED, IDLE], "untested"),
        ([REQUIRED, ABSENT], "pass"),
        ([TESTED, TESTED, TESTED, MISSED], "untested"),
        ([TESTED, Tally(inapplicable="the reference has other options", required=True)], "untested"),
        ([REQUIRED, REQUIRED, REQUIRED, TESTED, IDLE], "untested"),
        ([Tally(examples=10, discarded=9, moved=1)], "untested"),
    ],
)
def test_the_pass_rule(tallies, verdict):
    assert result(*tallies).verdict == verdict
    assert result(*tallies, finished=False).verdict == "untested"
    assert result(*tallies, findings=[Finding("fault", "0", "It is wrong")]).verdict == "fault"


def test_a_merged_result_passes_only_if_each_of_its_tasks_does():
    assert merged([result(REQUIRED), result(REQUIRED)]).tallies["0"].examples == 10
    assert merged([result(REQUIRED), result(REQUIRED)]).verdict == "pass"
    assert merged([result(REQUIRED), result(MISSED), result(REQUIRED)]).verdict == "untested"
    assert merged([result(REQUIRED), result(finished=False)]).verdict == "untested"


@pytest.mark.parametrize(
    ("verdicts", "expected"),
    [
        (["pass", "pass"], "pass"),
        (["pass", "untested"], "untested"),
        (["untested", "fault", "pass"], "fault"),
        ([], "untested"),
    ],
)
def test_the_overall_verdict(verdicts, expected):
    assert overall(verdicts) == expected
