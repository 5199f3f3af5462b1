import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from truestep.verify.optim.registry import ENTRIES


def test_two_ranks_equal_one_process_through_a_save_and_a_resume(python, tmp_path):
    def rank(number):
        return python(Path(__file__).with_name("ranks.py"), number, tmp_path, GLOO_SOCKET_IFNAME="lo")

    with ThreadPoolExecutor(2) as pool:
        both = list(pool.map(rank, range(2)))
    assert [done.returncode for done in both] == [0, 0], "\n".join(done.stderr[-3000:] for done in both)
    for done in both:
        found = json.loads(done.stdout.splitlines()[-1])
        assert len(found) > 2 * len(ENTRIES)
        assert {case: difference for case, difference in found.items() if difference} == {}
