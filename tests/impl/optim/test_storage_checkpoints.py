"""Saving, loading and converting state that has a format."""

import copy
import itertools
import pickle

import pytest
import torch
from stored_runs import (
    FLAGS,
    FORMATS,
    assert_same_bits,
    make,
    new_params,
    options_of,
    params_of,
    run,
    snapshot,
    through_a_file,
)

from truestep.impl import optim
from truestep.verify.optim.registry import ENTRIES
from truestep.verify.oracle.storage import decode_blocks

SHAPES = [(2, 64), (67,)]
STATE_FORMATS = [None, "float32", "bfloat16", "8bit"]
DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}


def copies(optimizer):
    return [param.clone() for param in params_of(optimizer)]


def values(state, key):
    if key in state:
        return state[key].double().flatten()
    return torch.tensor(
        decode_blocks(state[f"{key}_codes"].numpy(), state[f"{key}_scales"].numpy())
    ).flatten()


def assert_converted(new, old, state_format, dtype):
    """No value has moved by more than the format's coarsest spacing allows."""
    for key in ("exp_avg", "exp_avg_sq"):
        if state_format == "8bit":
            assert key not in new
            share, floor = 2**-3, 2**-7
        else:
            assert f"{key}_codes" not in new
            assert f"{key}_scales" not in new
            assert new[key].dtype == DTYPES.get(state_format, dtype)
            share, floor = torch.finfo(new[key].dtype).eps, 0
        before = values(old, key)
        assert ((values(new, key) - before).abs() <= share * before.abs() + floor * before.abs().max()).all()


def resumes():
    usual = [(name, x, "loop") for name in ("AdamW", "SGD") for x in FORMATS]
    usual += [("Lamb", "8bit+kahan", "fused"), ("Lion", "bfloat16", "loop"), ("Adagrad", "8bit", "loop")]
    for case in itertools.product([entry.name for entry in ENTRIES], FORMATS, ["loop", "fused"]):
        refused = case[0] in ("ASGD", "ScheduleFreeAdamW") and "8bit" in case[1]
        if not refused and (case[2] == "loop" or case[1] in ("8bit+kahan", "stochastic")):
            yield pytest.param(*case, marks=() if case in usual else pytest.mark.deep)


@pytest.mark.parametrize(("name", "stored_as", "flags"), list(resumes()))
def test_a_resume_is_exact_to_the_bit(name, stored_as, flags):
    options = {**FORMATS[stored_as], **FLAGS[flags]}
    whole = run(make(name, new_params(), **options), 2)
    successors = [copy.deepcopy(whole), pickle.loads(pickle.dumps(whole))]
    for given, checkpoint in (
        (options, through_a_file(whole.state_dict())),
        (FLAGS[flags], through_a_file(whole.state_dict())),
        (options, whole.state_dict()),  # It has the very tensors, which must be copied.
    ):
        successors.append(make(name, copies(whole), **given))
        successors[-1].load_state_dict(checkpoint)
    expected = snapshot(run(whole, range(2, 4)))
    for successor in successors:
        assert_same_bits(snapshot(run(successor, range(2, 4))), expected)
        assert options_of(successor) == options_of(whole)
    assert_same_bits(snapshot(whole), expected)


@pytest.mark.parametrize("dtype", DTYPES.values())
@pytest.mark.parametrize("new", STATE_FORMATS[1:])
@pytest.mark.parametrize("old", ["torch", *STATE_FORMATS[1:]])
def test_any_checkpoint_loads_into_any_format(old, new, dtype):
    params = new_params(dtype, SHAPES)
    source = run(torch.optim.AdamW(params) if old == "torch" else make("AdamW", params, state_format=old), 3)
    before = snapshot(source)
    target = make("AdamW", copies(source), state_format=new, rounding="kahan")
    target.load_state_dict(source.state_dict())
    for loaded, saved in zip(snapshot(target), before, strict=True):
        assert_converted(loaded, saved, new, dtype)
    assert [x["step"] for x in snapshot(run(target, 1))] == [4, 4]
    assert_same_bits(snapshot(source), before)


@pytest.mark.parametrize(("old", "new"), list(itertools.permutations(STATE_FORMATS, 2)))
@pytest.mark.parametrize("dtype", DTYPES.values())
def test_a_format_that_is_set_in_a_group_holds_from_the_next_step(old, new, dtype):
    """Left in bfloat16 and rounded to nearest, the state of a float32 parameter would stall."""
    optimizer = run(make("AdamW", new_params(dtype, SHAPES), state_format=old), 3)
    before = snapshot(optimizer)
    optimizer.param_groups[0].update(state_format=new, betas=(1 - 1e-12, 1 - 1e-12), lr=0.0)
    for converted, earlier in zip(snapshot(run(optimizer, 1)), before, strict=True):
        assert_converted(converted, earlier, new, dtype)
    assert optimizer.state_dict()["param_groups"][0]["storage_version"] == 1


def test_the_compensation_goes_with_kahan_rounding():
    source = run(make("SGD", new_params(), rounding="kahan"), 2)
    target = make("SGD", copies(source), rounding="stochastic")
    target.load_state_dict(source.state_dict())
    source.param_groups[0]["rounding"] = "stochastic"
    assert_same_bits(snapshot(run(target, 1)), snapshot(run(source, 1)))
    assert snapshot(target)[0].keys() == {"param", "step", "momentum_buffer"}


def edited(key, edit):
    return lambda checkpoint: checkpoint["state"][1].update({key: edit(checkpoint["state"][1][key])})


def cast_whole(checkpoint):
    checkpoint["state"][1] = {key: x.float() for key, x in checkpoint["state"][1].items()}


DAMAGES = {
    "a later version": (lambda x: x["param_groups"][0].update(storage_version=2), "storage_version 2"),
    "an unknown format": (lambda x: x["param_groups"][0].update(rounding="up"), "Invalid rounding"),
    "no scales": (lambda x: x["state"][1].pop("exp_avg_scales"), "'exp_avg_scales' must be"),
    "no codes": (lambda x: x["state"][1].pop("exp_avg_codes"), "'exp_avg_codes' must be"),
    "short codes": (edited("exp_avg_codes", lambda x: x[:-1]), r"shape \(67,\)"),
    "short scales": (edited("exp_avg_scales", lambda x: x[:-1]), r"shape \(2, 2\)"),
    "signed codes": (edited("exp_avg_codes", lambda x: x.view(torch.int8)), "uint8"),
    "codes in a list": (edited("exp_avg_codes", lambda x: x.tolist()), "uint8"),
    "all in floats": (cast_whole, "uint8"),
    "a short compensation": (edited("param_compensation", lambda x: x[:1]), "'param_compensation' must"),
    "a compensation in floats": (edited("param_compensation", lambda x: x[:, 0].float()), "uint8"),
    "a negative count": (edited("step", lambda x: -x), "0 or more"),
    "another model's": (lambda x: x["state"].update({1: x["state"][0]}), "made for this model"),
}


@pytest.mark.parametrize("name", ["AdamW", "Lion"])
@pytest.mark.parametrize("damage", DAMAGES)
def test_a_damaged_checkpoint_is_refused_and_changes_nothing(name, damage):
    edit, says = DAMAGES[damage]
    source = run(make(name, new_params(shapes=SHAPES), **FORMATS["8bit+kahan"]), 1)
    edit(checkpoint := through_a_file(source.state_dict()))
    target = run(make(name, new_params(shapes=SHAPES), lr=0.5), 1)
    before, options = snapshot(target), options_of(target)
    with pytest.raises(ValueError, match=says):
        target.load_state_dict(checkpoint)
    assert_same_bits(snapshot(target), before)
    assert options_of(target) == options


@pytest.mark.parametrize("flags", ["loop", "fused"])
@pytest.mark.parametrize("damage", list(DAMAGES)[2:-1])
def test_damaged_state_is_refused_by_the_step_and_changes_nothing(damage, flags):
    edit, says = DAMAGES[damage]
    optimizer = run(make("AdamW", new_params(shapes=SHAPES), **FORMATS["8bit+kahan"], **FLAGS[flags]), 3)
    edit(checkpoint := optimizer.state_dict())
    optimizer.state[params_of(optimizer)[1]] = checkpoint["state"][1]
    before = snapshot(optimizer)
    with pytest.raises(optim.StepRefused, match=says):
        optimizer.step()
    assert_same_bits(snapshot(optimizer), before)


def test_a_format_that_the_rule_cannot_use_is_refused_in_a_checkpoint():
    checkpoint = run(torch.optim.RMSprop(new_params(), centered=True), 1).state_dict()
    with pytest.raises(ValueError, match="root of a difference"):
        make("RMSprop", new_params(), state_format="8bit").load_state_dict(checkpoint)


@pytest.mark.parametrize("flags", FLAGS)
@pytest.mark.parametrize("name", [x.name for x in ENTRIES if x.peer and x.name != "ASGD"])
def test_torchs_class_does_not_go_on_from_8_bit_state(name, flags):
    source = run(make(name, new_params(torch.float32, SHAPES), state_format="8bit"), 1)
    checkpoint = through_a_file(source.state_dict())
    checkpoint["param_groups"][0].update(FLAGS[flags])
    theirs = getattr(torch.optim, name)(copies(source))
    theirs.load_state_dict(checkpoint)
    with pytest.raises((KeyError, AttributeError, TypeError)):
        run(theirs, 1)
    assert all(map(torch.equal, params_of(theirs), params_of(source)))


def test_a_checkpoints_state_may_be_put_in_place_without_loading():
    """As ZeroRedundancyOptimizer does."""
    whole = run(make("SGD", new_params(), state_format="8bit"), 2)
    successor = make("SGD", params := copies(whole), state_format="8bit")
    for index, state in through_a_file(whole.state_dict())["state"].items():
        successor.state[params[index]] = state
    assert_same_bits(snapshot(run(successor, 2)), snapshot(run(whole, 2)))


@pytest.mark.parametrize("stored_as", ["float32", "bfloat16"])
def test_torchs_class_goes_on_from_state_in_a_dtype(stored_as):
    ours = run(make("AdamW", new_params(torch.float32), state_format=stored_as), 2)
    theirs = torch.optim.AdamW(copies(ours))
    theirs.load_state_dict(through_a_file(ours.state_dict()))
    torch.testing.assert_close(params_of(run(theirs, 1)), params_of(run(ours, 1)))
