import os
import sys
from pathlib import Path

SCENARIOS = [
    "in_backward",
    "deferred",
    "unused_parameters",
    "no_broadcast_of_buffers",
    "static_graph_and_checkpoint",
    "copy_of_the_wrapper",
    "tables_alone",
    "accumulation_scaling_and_clipping",
    "stochastic_rounding",
    "refusals_come_on_every_rank",
    "tables_that_stay_on_their_rank",
    "reduced_by_hand",
    "sharded",
]


def test_two_gloo_ranks_train_as_one_process(python):
    script = Path(__file__).with_name("two_ranks.py")
    ran = python(script, *SCENARIOS, PYTHONPATH=os.pathsep.join(sys.path), GLOO_SOCKET_IFNAME="lo")
    assert ran.returncode == 0, ran.stdout + ran.stderr
    assert ran.stdout.count("passed on rank") == 2 * len(SCENARIOS)
