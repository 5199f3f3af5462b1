"""Planted faults and their sound twins, in PTX. `%r0` is the thread and `%r1` the block."""

import contextlib

import pytest
import torch

from truestep.verify.ptx import KernelFault, NotEmulated, machine

FIRST = "setp.eq.u32 %p0, %r0, 0;"
OWN = "mad.lo.u32 %r2, %r1, 64, %r0; mad.wide.u32 %rd0, %r2, 4, %at0; mad.wide.u32 %rd1, %r2, 4, %at1;"
COUNT = ["ld.global.b32 %r3, [%at0];", "add.u32 %r4, %r3, 1; @%p0 st.global.b32 [%at0], %r4;"]
USE = "st.global.b32 [%rd1], %r3;"
PARTIAL = "add.u32 %r4, %r2, 1; st.global.b32 [%rd1], %r4;"
READ_FIRST_PARTIAL = "ld.global.b32 %r6, [%at1+252]; @%p0 st.global.b32 [%at0+4], %r6;"


def ticket(ordering):
    return (
        f"@%p0 atom.global.{ordering}.add.u32 %r5, [%at0], 1; @%p0 st.shared.b32 [smem], %r5; bar.sync 0; "
        "ld.shared.b32 %r5, [smem]; setp.ne.u32 %p1, %r5, 1; @%p1 ret;"
    )


def locked(taking):
    return [
        f"@!%p0 ret; SPIN: {taking} setp.ne.u32 %p1, %r5, 0; @%p1 bra SPIN;",
        "ld.global.b32 %r3, [%at1]; add.u32 %r3, %r3, 1; st.global.b32 [%at1], %r3;",
        "atom.global.acq_rel.exch.b32 %r6, [%at0], 0;",
    ]


SHARE = ["shl.b32 %r5, %r0, 2; add.u32 %r4, %r0, 1; st.shared.b32 [%r5], %r4;"]
SWAP = "xor.b32 %r5, %r5, 128; ld.shared.b32 %r3, [%r5];"
ADD = "atom.global.acq_rel.add.u32 %r9, [%at0+8], 1;"
WAIT = "WAIT: ld.acquire.gpu.global.b32 %r5, [%at0]; setp.lt.u32 %p1, %r5, 2; @%p1 bra WAIT;"

# Each has the number of blocks, the lines, and for a fault the hazard and the line that is blamed.
KERNELS = {
    "a scalar that warps load and one stores": (1, [*COUNT, USE], "race", 1),
    "the same with a barrier": (1, [COUNT[0], "bar.sync 0;", COUNT[1], USE]),
    "the same where the other warp drops it": (1, COUNT),
    "a barrier does not order blocks": (2, [COUNT[0], "bar.sync 0;", COUNT[1], USE], "race", 3),
    "a load before a later warp's store": (
        1,
        [COUNT[0], "setp.eq.u32 %p1, %r0, 63; @%p1 st.global.b32 [%at0], 9;", USE],
        "race",
        1,
    ),
    "a value that only steers a branch": (
        1,
        [*COUNT, "setp.ne.u32 %p1, %r3, 0; @%p1 ret; st.global.b32 [%rd1], 5;"],
        "race",
        1,
    ),
    "blocks that store different values": (2, ["@%p0 st.global.b32 [%at0], %r1;"], "race", 1),
    "lanes that store different values": (1, ["st.global.b32 [%at0], %r0;"], "race", 1),
    "everyone stores the same value": (2, ["st.global.b32 [%at0], 1;"]),
    "neighbours store single bytes": (2, ["mad.wide.u32 %rd2, %r2, 1, %at0; st.global.b8 [%rd2], %r2;"]),
    "atomics": (2, [ADD]),
    "a sum that is read while it is added to": (2, [ADD, "ld.global.b32 %r3, [%at0+8];", USE], "race", 2),
    "a sum that only the last block reads": (
        2,
        [ADD, "bar.sync 0; setp.eq.u32 %p1, %r1, 0; @%p1 ret;", "ld.global.b32 %r3, [%at0+8];", USE],
        "race",
        3,
    ),
    "a float sum so far": (2, ["atom.global.acq_rel.add.f32 %r3, [%at0], 1.0;", USE], "race", 1),
    "a sum that the first block clears": (
        2,
        ["setp.eq.u32 %p1, %r2, 0; @%p1 st.global.b32 [%at0+8], 0; bar.sync 0;", ADD],
        "race",
        2,
    ),
    "an unused atomic orders nothing": (
        2,
        [PARTIAL, f"bar.sync 0; {ADD} bar.sync 0;", READ_FIRST_PARTIAL],
        "race",
        3,
    ),
    "the last block by ticket": (2, [PARTIAL, "bar.sync 0;", ticket("acq_rel"), READ_FIRST_PARTIAL]),
    "a ticket before the other warp is done": (
        2,
        [PARTIAL, ticket("acq_rel"), READ_FIRST_PARTIAL],
        "race",
        3,
    ),
    "a relaxed ticket": (2, [PARTIAL, "bar.sync 0;", ticket("relaxed"), READ_FIRST_PARTIAL], "race", 4),
    "a relaxed ticket with fences": (
        2,
        [PARTIAL, "bar.sync 0; membar.gl;", ticket("relaxed"), "membar.gl;", READ_FIRST_PARTIAL],
    ),
    "a lock": (3, locked("atom.global.acq_rel.cas.b32 %r5, [%at0], 0, 1;")),
    "a lock that is not taken": (2, locked("mov.u32 %r5, 0;"), "race", 2),
    "a barrier of the whole grid": (
        2,
        [PARTIAL, "bar.sync 0; @%p0 red.release.gpu.global.add.u32 [%at0], 1;", WAIT, READ_FIRST_PARTIAL],
    ),
    "shared memory with no barrier": (1, [*SHARE, SWAP, USE], "race", 2),
    "warps that store different values in it": (1, ["st.shared.b32 [smem], %r0;"], "race", 1),
    "lanes that do, as after a reduction": (1, ["st.shared.b32 [smem], %laneid;"]),
    "a race that reaches it is blamed on its cause": (
        1,
        [*COUNT, "st.shared.b32 [smem], %r3; bar.sync 0; ld.shared.b32 %r3, [smem];", USE],
        "race",
        1,
    ),
    "shared memory with a barrier": (2, [*SHARE, "bar.sync 0;", SWAP, USE]),
    "unwritten shared memory": (2, ["ld.shared.b32 %r3, [smem+8];", USE], "unwritten", 1),
    "under a maximum, which drops NaN": (
        1,
        ["ld.shared.b32 %r3, [smem];", "max.f32 %r3, %r3, 1.0;", USE],
        "unwritten",
        1,
    ),
    "unwritten and dropped": (1, ["ld.shared.b32 %r3, [smem];", "selp.b32 %r3, 1, %r3, 1;", USE]),
    "beyond shared memory": (1, ["st.shared.b32 [smem+256], 1;"], "overrun", 1),
    "a load that ends in the next tensor": (3, ["ld.global.b32 %r3, [%rd0+4];"], "overrun", 1),
    "a pointer that a loop advances into it": (
        1,
        [
            "mov.b64 %rd2, %rd0;",
            "MORE: ld.global.b32 %r3, [%rd2];",
            "add.s64 %rd2, %rd2, 256; add.u32 %r4, %r4, 1; setp.lt.u32 %p1, %r4, 4; @%p1 bra MORE;",
        ],
        "overrun",
        2,
    ),
    "a store before the start": (1, ["st.global.b32 [%rd1+-4], 1;"], "overrun", 1),
    "the same under a mask": (1, ["@!%p0 st.global.b32 [%rd1+-4], 1;"]),
    "a misaligned vector": (1, ["ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%at0+760];"], "misaligned", 1),
    "a null pointer": (1, ["ld.global.b64 %rd2, [%at0];", "ld.global.b32 %r3, [%rd2];"], "overrun", 2),
    "an aligned vector": (1, ["ld.global.v4.b32 {%r4, %r5, %r6, %r7}, [%at0+752];"]),
    "a trap": (1, ["setp.eq.u32 %p1, %r0, 40;", "@%p1 trap;"], "assertion", 2),
}


@pytest.mark.parametrize("name", KERNELS)
def test_a_planted_fault_is_found_at_its_line_and_its_twin_passes(run, name):
    blocks, lines, *fault = KERNELS[name]
    lines, views = [f"{FIRST} {OWN} {lines[0]}", *lines[1:]], torch.zeros(2, 192, dtype=torch.int32)
    with pytest.raises(KernelFault) if fault else contextlib.nullcontext() as caught:
        run(lines, *views, warps=2, blocks=blocks, shared=256)
    if caught:
        assert [caught.value.hazard, int(caught.value.place.removeprefix("kernel.py:"))] == fault


def test_a_replay_leaves_the_launchs_own_results(run):
    count = torch.tensor([5], dtype=torch.int32)
    run([FIRST, *COUNT], count, warps=4)
    assert count.item() == 6


def test_an_address_from_a_table_may_be_in_any_live_tensor_but_not_past_it(run):
    target = torch.zeros(33, dtype=torch.int32)
    lines = ["ld.global.b64 %rd0, [%at0]; mad.wide.u32 %rd0, %r0, 4, %rd0; st.global.b32 [%rd0], %r0;"]
    run(lines, torch.tensor([target.data_ptr() + 4]))
    assert target[1:].tolist() == list(range(32))
    with pytest.raises(KernelFault, match="outside a tensor"):
        run(lines, torch.tensor([target.data_ptr() + 8]))


def test_a_launch_with_too_much_to_remember_is_not_emulated(run, monkeypatch):
    monkeypatch.setattr(machine, "MOST_BYTES", 100_000)
    with pytest.raises(NotEmulated, match="too large"):
        run([OWN, "st.global.b32 [%rd0], 1;"], *torch.zeros(2, 64 * 500), warps=2, blocks=500)
