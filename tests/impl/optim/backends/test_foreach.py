import pytest
import torch

from truestep.bench.measure import footprint
from truestep.impl import optim
from truestep.impl.optim.backends import foreach
from truestep.verify.optim.registry import ENTRIES

SIZE = 10_000
CASES = [
    (x, options)
    for x in ENTRIES
    if x.peer
    and x.name != "Rprop"  # Its choices have no foreach call. torch's are masked writes, uncounted here.
    for options in ({}, x.timed_with, {"weight_decay": 0.1}, *x.variants)
]


def cost(cls, param, options):
    """The `_foreach` calls of a step, and how many lists of temporaries it holds at once.

    torch's Nesterov step writes its temporary over the user's gradients, which counts as one.
    """
    params = [param(size=(SIZE,)) for _ in range(4)]
    optimizer = cls(params, foreach=True, **options)
    for _ in range(2):
        optimizer.step()
    found = footprint.measure(optimizer.step, "cpu")
    overwritten = bool((params[0].grad != 1).any())
    assert not (overwritten and cls.__module__.startswith("truestep"))
    return found.foreach_calls, round(found.peak_extra_bytes / (4 * SIZE * 4)) + overwritten


@pytest.mark.parametrize(("entry", "options"), CASES, ids=[f"{x.name}-{'-'.join(o)}" for x, o in CASES])
def test_no_more_calls_or_temporaries_than_torch(entry, options, param):
    (calls, temporaries), (torch_calls, torch_temporaries) = (
        cost(cls, param, options) for cls in (entry.cls, entry.peer)
    )
    assert 0 < calls <= torch_calls
    assert temporaries <= torch_temporaries


def test_half_precision_is_widened_a_portion_at_a_time(param):
    weight = param(size=(1 << 22,), dtype=torch.bfloat16)
    optimizer = optim.SGD([weight], lr=0.5, foreach=True)
    assert footprint.measure(optimizer.step, "cpu").peak_extra_bytes < weight.nbytes
    assert weight.unique().tolist() == [0.5]


def test_small_half_precision_tensors_are_joined_and_each_gets_its_own_result(param):
    shapes = [(), (0, 2), (3, 2), (5, 2), (2, 3), (foreach.PACKED + 1,), *[(7,)] * 70]
    starts = [torch.randint(-8, 8, (2, *shape)).bfloat16() for shape in shapes]
    params = [param(*start.clone()) for start in starts]
    params[2].data = params[2].t().contiguous().t()
    optim.SGD(params, lr=0.5, foreach=True).step()
    torch.testing.assert_close(params, [x[0] - 0.5 * x[1] for x in starts], rtol=0, atol=0)
