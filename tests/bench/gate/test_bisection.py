"""`bisect`, first with stand-ins for the measurements, and then whole."""

import itertools
import json
import math

import pytest

from truestep import cli
from truestep.bench.gate import bisection, builds, comparison, revisions
from truestep.bench.gate.cases import Benchmark, Case
from truestep.bench.gate.outcome import CaseOutcome, CaseVerdict, Measurement, Outcome
from truestep.bench.gate.pairs import Reading
from truestep.reports import bisect
from truestep.verify.core.errors import CannotRun


@pytest.mark.parametrize("count", [1, 2, 7, 20])
def test_the_range_is_the_narrowest_that_the_commits_which_build_allow(count):
    for first, start, length in itertools.product(range(count), range(count), (0, 1, 4)):
        broken, tried, ranges = set(range(start, min(start + length, count - 1))), [], []

        def judge(index, first=first, broken=broken, tried=tried):
            tried.append(index)
            return "broken" if index in broken else "slow" if index >= first else "good"

        bisection.narrow(count, judge, ranges.append)
        low = max((x + 1 for x in range(first) if x not in broken), default=0)
        assert ranges[-1] == range(low, min(x for x in range(first, count) if x not in broken) + 1)
        assert len(tried) == len(set(tried)) <= math.ceil(math.log2(count)) + 3 * len(broken)


class History:
    """A commit's cost is the product of the numbers in its files. A file may also say "broken" or "noisy"."""

    def __init__(self, toy, monkeypatch):
        self.toy, self.names = toy, itertools.count()
        monkeypatch.setattr(comparison, "compare", self.compare)

    def commit(self, *factors):
        for factor in factors:
            (self.toy.root / "state").write_text(factor if isinstance(factor, str) else "")
            number = 1 if isinstance(factor, str) else factor
            self.toy.commit(files={f"{next(self.names)}-{number}.cost": ""})
        return self.toy.git("rev-parse", "HEAD").strip()

    def resolve(self, base, head, outputs):
        both = (revisions.Revision(x, self.toy.git("rev-parse", x).strip(), 0) for x in (base, head))
        self.revisions = revisions.Revisions(*both, None, self.toy.root)
        return self.revisions

    def compare(self, source, request, stage):
        def cost(revision):
            files = self.toy.git("ls-tree", "--name-only", revision.commit).split()
            return math.prod(float(x.partition("-")[2][:-5]) for x in files if x.endswith(".cost"))

        state = self.toy.git("show", f"{self.revisions.head.commit}:state")
        if state == "broken":
            raise builds.BuildFailed("head", self.revisions.head, "no compiler")
        ratio = cost(self.revisions.head) / cost(self.revisions.base)
        verdict = CaseVerdict["UNDECIDED" if state == "noisy" else "SLOWER" if ratio > 1.05 else "PASS"]
        case = Case("it", 0.05, dict.fromkeys(revisions.SIDES, Benchmark(0, 1, "seconds")))
        case.pairs.append({"base": Reading(1, 1, 0), "head": Reading(ratio, 1, 0)})
        measured = Measurement([CaseOutcome(case, verdict, "noise", ratio, ratio / 1.02, ratio * 1.02)])
        return Outcome(builds.Builds(self.revisions, [], {}, []), None, measured, "", 1, 1, [])

    def bisect(self, good, bad="HEAD"):
        self.found = bisection.Search(self, [], None, None, bisect.show_step).run(good, bad)
        bisect.show(self.found)
        assert bisect.headline(self.found)[:12] in bisect.markdown(self.found)
        return json.loads(bisect.as_json(self.found))


@pytest.fixture
def history(toy, monkeypatch):
    return History(toy, monkeypatch)


def test_the_first_of_two_slow_commits_is_found_among_broken_ones(history):
    good, slow = history.commit(1), history.commit(1, "broken", "broken", 1, 1.2)
    history.commit("broken", 1, 3)
    assert history.bisect(good)["commit"] == slow


@pytest.mark.parametrize(("state", "cause"), [("broken", "cannot be measured"), ("noisy", "noise")])
def test_a_commit_that_cannot_be_judged_beside_the_slow_one_leaves_a_range(history, state, cause):
    good, unknown, slow = history.commit(1), history.commit(1, state), history.commit(2)
    history.commit(1)
    found = history.bisect(good)
    assert (found["commit"], found["verdict"], found["candidates"]) == (None, "untested", [unknown, slow])
    assert cause in bisect.headline(history.found)


@pytest.mark.parametrize("factor", [1.01, 1.022])
def test_a_creep_is_not_blamed_on_the_commit_that_reaches_the_threshold(history, factor):
    good = history.commit(1)
    history.commit(*[factor] * 8)
    found = history.bisect(good)
    assert found["commit"] is None
    assert len(found["candidates"]) > 1


def test_a_merge_is_followed_into_its_branch_whatever_the_branch_lacked(history):
    fork = history.commit(1)
    good = history.commit(0.5)
    history.toy.git("checkout", "-b", "side", fork)
    slow = history.commit(1, 1, 1.5)
    history.commit(1)
    history.toy.git("checkout", "main")
    history.commit(1)
    history.toy.git("merge", "--no-edit", "side")
    history.commit(1)
    assert history.bisect(good)["commit"] == slow


def test_no_commit_is_named_if_the_bad_one_is_not_slower_or_is_the_older(history):
    good, bad = history.commit(1), history.commit(1, 1)
    found = history.bisect(good)
    assert (found["commit"], found["verdict"]) == (None, "pass")
    with pytest.raises(CannotRun, match="does not descend"):
        history.bisect(bad, good)


def test_the_command_steps_over_a_commit_that_does_not_build(toy):
    install = (toy.root / "install.py").read_text()
    toy.commit(package="COST = 0.01", suite="def track_it(): return toy.COST")
    toy.commit("Slow down", package="COST = 0.02")
    slow = toy.git("rev-parse", "HEAD").strip()
    toy.commit(files={"install.py": "exit(1)"})
    toy.commit(files={"install.py": install})
    toy.commit()
    assert cli.main(["bisect", *toy.command("HEAD~4", "HEAD", "--bench", "track_it")[1:]]) == 1
    found = json.loads((toy.out / "bisect.json").read_text())
    assert (found["format"], found["commit"]) == (1, slow)
    assert [x["result"] for x in found["steps"]] == ["slow", "broken", "slow", "slow"]
    assert not (toy.root / "results").exists()
