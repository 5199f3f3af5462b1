import ctypes
import json
import random
import subprocess
import sys

import pytest

from truestep.bench.gate import link, pairs, rounds
from truestep.bench.gate.builds import Build
from truestep.bench.gate.cases import Case
from truestep.bench.gate.worker import turns


class Child:
    def __init__(self, side, log, timing=None, **each_call):
        self.side, self.log, self.timing = side, log, timing or {"warm_up": -1, "most_calls": 0}
        self.each_call = {"value": 1e-3, "cpu": 1e-3, "own_cpu": 1e-3, "faults": 0, "queued": 0} | each_call

    def reply(self):
        return {"timing": self.timing}

    def ask(self, calls, core, warming_up):
        self.log.append((self.side, calls))
        return {key: calls * x for key, x in {**self.each_call, "elapsed": self.each_call["value"]}.items()}

    def waiting_share(self):
        return 0.25

    def core(self):
        return 0

    def pause(self):
        pass


def measure(base, head, **shared):
    log = []
    children = {side: Child(side, log, **shared, **own) for side, own in (("base", base), ("head", head))}
    pair = pairs.measure(children, 0.5, random.Random(0))
    return pair["head"].value / pair["base"].value, log


def test_the_sides_make_equal_calls_and_go_first_equally_often():
    ratio, log = measure({}, {"value": 3e-3})
    assert ratio == pytest.approx(3)
    assert [x for side, x in log if side == "base"] == [x for side, x in log if side == "head"]
    firsts = [side for side, _ in log[::2]]
    assert firsts.count("base") == firsts.count("head") > 10


def test_a_sleep_counts_and_waiting_for_a_core_does_not():
    assert measure({}, {"value": 2e-3})[0] == pytest.approx(2)
    assert measure({}, {"value": 2e-3, "queued": 1e-3})[0] == pytest.approx(1)


def test_waiting_behind_its_own_threads_counts():
    assert measure({}, {"value": 2e-3, "queued": 1e-3, "cpu": 2e-3})[0] == pytest.approx(2)


def test_a_benchmark_of_one_call_is_called_once():
    _, log = measure({}, {}, timing={"warm_up": 0, "most_calls": 1})
    assert sorted(log) == [("base", 1), ("head", 1)]


def test_a_slow_case_waits_for_the_quick_ones():
    quick, slow = (Case(name, 0.05, {}) for name in ("quick", "slow"))
    assert rounds.whose_turn([quick, slow], {"quick": 1, "slow": 30}, 60) == [quick]
    assert rounds.whose_turn([quick, slow], {"quick": 20, "slow": 30}, 60) == [quick, slow]
    assert rounds.whose_turn([slow], {"quick": 1, "slow": 30}, 60) == [slow]


HEAP = """
import ctypes, random, runpy, sys
libc = ctypes.CDLL(None)
libc.malloc.restype, libc.free.argtypes = ctypes.c_size_t, [ctypes.c_size_t]
align, rng = runpy.run_path(sys.argv[1])["_align_heap"], random.Random(sys.argv[2])
for block in [libc.malloc(rng.randrange(24, 50_000)) for _ in range(200)][::2]:
    libc.free(block)
align(int(sys.argv[3]))
print([libc.malloc(size) % 4096 for size in (20_000, 700, 3000)])
"""


@pytest.mark.skipif(not hasattr(ctypes.CDLL(None), "mallinfo2"), reason="needs glibc 2.33")
def test_buffers_are_aligned_by_the_offset_and_not_by_the_gaps_in_the_heap(python):
    def places(gaps, offset):
        return json.loads(python("-S", "-c", HEAP, turns.__file__, gaps, offset).stdout)

    assert places("these", 48) == places("those", 48) == [(x + 48) % 4096 for x in places("these", 0)]


ADDRESSES = """
def preload(suite, addresses, ready): ready()
def discover(suite, request, announce):
    import ctypes, _decimal
    return [id(_decimal.Decimal), hash("text"), ctypes.CDLL(None).personality(0xFFFFFFFF) & 0x40000]
"""


def test_workers_with_one_seed_have_the_same_addresses_and_hashes(tmp_path):
    if subprocess.run(["setarch", "-R", "true"], capture_output=True).returncode:
        pytest.skip("This container does not let address randomisation be turned off.")

    def python(arguments, folder, defaults):
        return subprocess.Popen([sys.executable, "-S", *arguments], cwd=folder, env=defaults, process_group=0)

    def seen(seed):
        with link.Worker(Build(python, tmp_path, tmp_path, tmp_path, calls, None), "base", seed) as worker:
            worker.preload([])
            worker.forks_safely(60)
            with worker.child(60, tmp_path, task="discover", request=None) as child:
                return child.reply()["found"]

    (calls := tmp_path / "calls.py").write_text(ADDRESSES)
    first, again, other = map(seen, (11_111, 11_111, 99_999))
    assert first == again
    assert (first[0] != other[0], first[1] != other[1], first[2]) == (True, True, 0)
