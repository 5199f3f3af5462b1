"""Each rule, with one mistake planted in its source, is caught.

All back ends share a wrong rule and agree with each other. So each mistake must be caught by the oracle,
and by torch.optim too if that has the optimizer.
"""

import inspect

import pytest

from truestep.impl.optim import rules
from truestep.verify import runner
from truestep.verify.core import hypothesis_runner
from truestep.verify.optim import registry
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
            "grad + h.weight_decay * param",
            "grad + (1 - 2 * h.maximize) * h.weight_decay * param",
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
    "AdEMAMix": {
        "the slow average corrected": ("h.lr * alpha * slow", "h.lr * alpha * slow / (1 - beta3**h.step)"),
        "alpha grows for ever": ("(h.step / h.t_alpha).minimum(1)", "(h.step / h.t_alpha)"),
        "beta3 grows linearly": (
            "(1 / ((1 - share) * first + share / h.beta3.log())).exp()",
            "(h.beta1 + share * (h.beta3 - h.beta1))",
        ),
    },
    "ASGD": {
        "this step's rate": ('state.scalar("eta", h.lr),', '0 * state.scalar("eta", h.lr) + h.lr,'),
        "average begun late": ("h.step - h.t0", "h.step - h.t0 - 1"),
    },
    "CautiousAdamW": {
        "the old average decides": ('new["exp_avg"].sign()', 'state["exp_avg"].sign()'),
        "a zero agrees": ("grad > 0", "grad >= 0"),
        "not rescaled": ("maximum(agrees.mean(), 1e-3)", "maximum(agrees.mean(), 1)"),
    },
    "Lamb": {
        "always adapts": ("if h.weight_decay or h.always_adapt", "if True"),
        "always_adapt ignored": ("if h.weight_decay or h.always_adapt", "if h.weight_decay"),
        "trust not clipped": ("if h.trust_clip", "if False"),
        "a zero parameter stays": ("param_norm.minimum(update_norm) > 0", "update_norm > 0"),
        "decay outside the norm": ("update.norm()", "(update - h.weight_decay * param).norm()"),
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
    "ScheduleFreeAdamW": {
        "weighted by this step's rate": ("lr_max**h.weight_lr_power", "lr**h.weight_lr_power"),
        "r ignored": ("h.step**h.r * ", ""),
        "warm-up half a step late": ("h.step / h.warmup_steps", "(h.step - 0.5) / h.warmup_steps"),
        "z starts at zero": ('state.get("z", param)', 'state["z"]'),
        "decay at z": ("h.weight_decay * param", "h.weight_decay * z"),
    },
    "SGD": {
        "first buffer damped": ("velocity = grad\n", "velocity = (1 - h.dampening) * grad\n"),
        "dampening ignored": ("(1 - h.dampening) * grad", "grad"),
        "nesterov ignored": ("if h.nesterov else", "if False else"),
        "nesterov without momentum": ("grad + h.momentum * velocity", "grad + velocity"),
        "lr inside the buffer": ('{"momentum_buffer": velocity', '{"momentum_buffer": h.lr * velocity'),
        "never moves": ('{"param": param - h.lr * grad}', '{"param": param + 0 * grad}'),
    },
    "SparseAdam": {"eps after the correction": ("+ h.eps", "+ h.eps * sqrt(1 - h.beta2**h.step)")},
    "StableAdamW": {
        "no root": ("sqrt(maximum(mean_square, 1))", "maximum(mean_square, 1)"),
        "the rate may rise": ("maximum(mean_square, 1)", "maximum(mean_square, 0.5)"),
        "eps not squared": ("h.eps * h.eps", "h.eps"),
        "decay at the full rate": ("1 - rate * h.weight_decay", "1 - h.lr * h.weight_decay"),
    },
}


@pytest.mark.parametrize(("name", "mistake"), [(name, x) for name in MISTAKES for x in MISTAKES[name]])
def test_a_wrong_rule_is_caught_by_both_references(name, mistake, monkeypatch):
    entry = registry.find(f"truestep.impl.optim:{name}")
    source, (right, wrong) = inspect.getsource(rules), MISTAKES[name][mistake]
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
