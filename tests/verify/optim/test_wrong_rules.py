"""Each rule, with one mistake planted in its source, is caught.

All back ends share a wrong rule and agree with each other. So each mistake must be caught by the oracle,
and by torch.optim too if that has the optimizer.
"""

import inspect

import pytest

from truestep.impl.optim import rules
from truestep.verify import runner
from truestep.verify.core import hypothesis_runner
from truestep.verify.optim.checks import checks_for

MISTAKES = {
    "Adadelta": {
        "eps outside the root": ("/ sqrt(square_avg + h.eps)", "/ (sqrt(square_avg) + h.eps)"),
        "stale average": ("/ sqrt(square_avg + h.eps)", '/ sqrt(state["square_avg"] + h.eps)'),
        "lr inside the accumulator": ("* delta * delta", "* h.lr * h.lr * delta * delta"),
        "rho reversed": (
            'h.rho * state["acc_delta"] + (1 - h.rho)',
            '(1 - h.rho) * state["acc_delta"] + h.rho',
        ),
        "lr ignored": ("param - h.lr * delta", "param - delta"),
        "maximize ignored": ("grad = -grad", "pass"),
    },
    "Adagrad": {
        "decay a step early": ("(h.step - 1) * h.lr_decay", "h.step * h.lr_decay"),
        "initial value ignored": ('state.get("sum", h.initial_accumulator_value)', 'state["sum"]'),
        "eps inside the root": ("(sqrt(total) + h.eps)", "sqrt(total + h.eps)"),
        "eps as a floor": ("(sqrt(total) + h.eps)", "maximum(sqrt(total), h.eps)"),
        "weight decay ignored": ("if l2 and h.weight_decay:", "if False:"),
        "state misnamed": ('{"sum": total, "param"', '{"sum": total, "total": total, "param"'),
    },
    "Adam": {
        "no first correction": ("h.lr / (1 - h.beta1**h.step)", "h.lr"),
        "correction a step late": ("h.beta2**h.step", "h.beta2 ** (h.step + 1)"),
        "eps corrected too": ("* correction + h.eps)", "* correction + h.eps * correction)"),
        "eps doubled": ("* correction + h.eps)", "* correction + 2 * h.eps)"),
        "maximum not stored": (
            'second_moment = new["max_exp_avg_sq"] =',
            'new["max_exp_avg_sq"] = state["max_exp_avg_sq"]; second_moment =',
        ),
        "maximum not used": ('second_moment = new["max_exp_avg_sq"] =', 'new["max_exp_avg_sq"] ='),
        "decay flipped by maximize": (
            "+ h.weight_decay * param",
            "+ (1 - 2 * h.maximize) * h.weight_decay * param",
        ),
        "one part in 100,000": ("step_size * exp_avg", "1.00001 * step_size * exp_avg"),
    },
    "AdamW": {
        "decay coupled as well": ("l2=not h.decoupled_weight_decay", "l2=True"),
        "decay without lr": ("(1 - h.lr * h.weight_decay)", "(1 - h.weight_decay)"),
        "decay after the update": (
            "step_size = h.lr /",
            "step_size = h.lr * (1 - h.lr * h.weight_decay) /",
        ),
        "decay by division": ("param * (1 - h.lr * h.weight_decay)", "param / (1 + h.lr * h.weight_decay)"),
        "betas confused": ("1 - h.beta1**h.step", "1 - h.beta2**h.step"),
    },
    "Adamax": {
        "eps outside the maximum": ("abs(grad) + h.eps)", "abs(grad)) + h.eps"),
        "no absolute value": ("abs(grad) + h.eps", "grad + h.eps"),
    },
    "ASGD": {
        "this step's rate": ('state.scalar("eta", h.lr),', '0 * state.scalar("eta", h.lr) + h.lr,'),
        "average begun late": ("h.step - h.t0", "h.step - h.t0 - 1"),
    },
    "Lion": {
        "one beta for both": (
            'blend = h.beta1 * state["exp_avg"] + (1 - h.beta1)',
            'blend = h.beta2 * state["exp_avg"] + (1 - h.beta2)',
        ),
        "coupled decay": ("l2=False", "l2=True"),
    },
    "NAdam": {
        "no look ahead": ("(h.step, h.step + 1)", "(h.step, h.step)"),
        "product forgotten": (
            'stored(state.scalar("mu_product", 1) *',
            'stored((0 * state.scalar("mu_product", 1) + 1) *',
        ),
    },
    "RAdam": {
        "the paper's threshold": ("adaptive = rho > 5", "adaptive = rho > 3"),
        "not rectified": ("where(adaptive, rectifier, 1)", "where(adaptive, sqrt(1 - faded), 1)"),
    },
    "RMSprop": {
        "eps inside the root": ("(sqrt(variance) + h.eps)", "sqrt(variance + h.eps)"),
        "mean not squared": ("mean * mean", "abs(mean)"),
    },
    "Rprop": {
        "no rest after a turn": ("where(turned, 0, grad)", "where(turned, grad, grad)"),
        "no upper limit": (".clamp(least, most)", ".clamp(least)"),
    },
    "SGD": {
        "first buffer damped": ("velocity = grad\n", "velocity = (1 - h.dampening) * grad\n"),
        "dampening ignored": ("(1 - h.dampening) * grad", "grad"),
        "nesterov ignored": ("if h.nesterov else", "if False else"),
        "nesterov without momentum": ("grad + h.momentum * velocity", "grad + velocity"),
        "lr inside the buffer": ('{"momentum_buffer": velocity', '{"momentum_buffer": h.lr * velocity'),
        "never moves": ('{"param": param - h.lr * grad}', '{"param": param + 0 * grad}'),
    },
}


@pytest.mark.parametrize(("name", "mistake"), [(name, x) for name in MISTAKES for x in MISTAKES[name]])
def test_a_wrong_rule_is_caught_by_both_references(name, mistake, entries, monkeypatch):
    entry, source, (right, wrong) = entries[name], inspect.getsource(rules), MISTAKES[name][mistake]
    own = inspect.getsource(entry.cls._rule)
    place = own if right in own else source  # Otherwise it is in a helper.
    assert place.count(right) == 1
    planted = {}
    exec(source.replace(place, place.replace(right, wrong)), planted)
    monkeypatch.setattr(entry.cls, "_rule", planted[entry.cls._rule.__name__])
    monkeypatch.setattr(hypothesis_runner, "SHRINK_ATTEMPTS", 1)
    claims = [f"{name} (loop): oracle, float32", f"{name} (loop): torch.optim"]
    outcomes = list(runner.run_all([check for check in checks_for(entry) if str(check.claim) in claims]))
    assert [outcome.verdict for outcome in outcomes] == ["fault"] * (2 if entry.peer else 1)
    assert not any(" raised " in outcome.reason for outcome in outcomes), "the mistake is a mere crash"
