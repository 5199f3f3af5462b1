"""What trainers do to an optimizer between steps. An action takes it, a parameter and a number."""

import copy
import pickle
from collections import OrderedDict, defaultdict

import torch
from torch import Tensor

NUMBERS = ("step", "eta", "mu", "mu_product")
ACTIONS = []


def action(function):
    ACTIONS.append(function)
    return function


def params_of(optimizer):
    return [param for group in optimizer.param_groups for param in group["params"]]


def group_of(optimizer, param):
    return next(group for group in optimizer.param_groups if any(x is param for x in group["params"]))


def tensors_of(optimizer, param):
    return {key: x for key, x in sorted(optimizer.state.get(param, {}).items()) if isinstance(x, Tensor)}


def new_param(size, n):
    return torch.randn(size, 3, generator=torch.Generator().manual_seed(n)).requires_grad_()


def _write(state, key, value, n):
    """Every way in which an entry can get a new value."""
    old, way = state[key], n % 6
    if not isinstance(old, Tensor):
        state[key] = int(value)
        return
    new = torch.as_tensor(value).to(old.dtype).expand(old.shape).clone()
    if way == 0:
        old.copy_(new)
    elif way == 1:
        old.data.copy_(new)
    elif way == 2:
        old.numpy()[...] = new.numpy()
    elif way == 3:
        old.data = new
    elif way == 4:
        old.set_(new)
    else:
        state[key] = new


@action
def set_the_count(optimizer, param, n):
    if "step" in (state := optimizer.state.get(param, {})):
        _write(state, "step", n // 6, n)


@action
def scale_the_state(optimizer, param, n):
    for key, tensor in tensors_of(optimizer, param).items():
        if key != "step":
            _write(optimizer.state[param], key, tensor * (0.5 if key in NUMBERS else 1), n)
            if key not in NUMBERS and n % 2:
                optimizer.state[param][key][0] = 0


@action
def give_the_count_another_form(optimizer, param, n):
    if "step" in tensors_of(optimizer, param):
        dtype = (torch.float32, torch.float64, torch.int64)[n % 3]
        count = int(optimizer.state[param]["step"])
        optimizer.state[param]["step"] = torch.full((1,) * (n % 2), count, dtype=dtype)


@action
def lay_the_state_out_by_columns(optimizer, param, n):
    for key, tensor in tensors_of(optimizer, param).items():
        if tensor.dim() == 2:
            optimizer.state[param][key] = tensor.t().contiguous().t()


@action
def share_the_state(optimizer, param, n):
    for tensor in tensors_of(optimizer, param).values():
        tensor.share_memory_()


@action
def offload_the_state(optimizer, param, n):
    for each, state in optimizer.state.items():
        optimizer.state[each] = {key: copy.deepcopy(value) for key, value in state.items()}


@action
def list_the_state_in_another_order(optimizer, param, n):
    if param in optimizer.state:
        optimizer.state[param] = dict(reversed(optimizer.state.pop(param).items()))


@action
def keep_the_state_in_another_mapping(optimizer, param, n):
    if optimizer.state.get(param):
        optimizer.state[param] = (OrderedDict, dict)[n % 2](optimizer.state[param])


@action
def keep_something_in_the_state(optimizer, param, n):
    if optimizer.state.get(param):
        optimizer.state[param]["slow_buffer"] = param.detach().clone()


@action
def reset_the_state(optimizer, param, n):
    if n % 4 == 0:
        optimizer.state.pop(param, None)
    elif n % 4 == 1:
        optimizer.state.clear()
    elif n % 4 == 2:
        optimizer.state = defaultdict(dict)
    else:
        optimizer.__setstate__({"state": defaultdict(dict)})


@action
def change_an_option(optimizer, param, n):
    group = group_of(optimizer, param)
    choices = {
        "lr": [0.0, 0.02, torch.tensor(0.0625)],
        "weight_decay": [0, 0.2],
        "maximize": [False, True],
        "betas": [(0.5, 0.9), [0.0, 0.5]],
        "eps": [1e-2] * isinstance(group.get("eps"), float),
        "momentum": [0, 0.5] if "dampening" in group or group.get("momentum") else [],
    }
    changes = [(name, value) for name, values in choices.items() if name in group for value in values]
    group.update([changes[n % len(changes)]])


@action
def follow_a_schedule(optimizer, param, n):
    """Groups come to have equal options or cease to, and a list changes in place."""
    for i, group in enumerate(optimizer.param_groups):
        group["lr"] = 0.01 * (1 + n % 3) + 0.004 * i * (n % 2)
        if isinstance(group.get("betas"), list):
            group["betas"][0] = 0.2 * (n % 4)


@action
def give_each_parameter_a_group(optimizer, param, n):
    optimizer.param_groups = [
        {**copy.deepcopy(group | {"params": None}), "params": [x]}
        for group in optimizer.param_groups
        for x in group["params"]
    ]


@action
def keep_an_option_of_its_own(optimizer, param, n):
    for options in (optimizer.defaults, *optimizer.param_groups):
        options.setdefault(("rho", "alpha", "etas", "t0", "lambd", "step")[n % 6], "its own")


@action
def add_a_group(optimizer, param, n):
    optimizer.add_param_group({"params": [added := new_param(2, n)], "lr": 0.03})
    optimizer.state.pop(added, None)  # Whether Adagrad makes it now depends on the release of torch.


@action
def append_a_parameter(optimizer, param, n):
    group_of(optimizer, param)["params"].append(new_param(4, n))


@action
def move_a_parameter_to_another_group(optimizer, param, n):
    group, other = group_of(optimizer, param), optimizer.param_groups[n % len(optimizer.param_groups)]
    group["params"] = [x for x in group["params"] if x is not param]
    other["params"].insert(0, param)


@action
def reverse_the_groups(optimizer, param, n):
    optimizer.param_groups = optimizer.param_groups[::-1]


@action
def densify_or_prune(optimizer, param, n):
    """As Gaussian splatting does: a new parameter with other rows takes over the state."""
    rows = torch.arange(1 + n % 5) % len(param)
    state, params = optimizer.state.pop(param, None), group_of(optimizer, param)["params"]
    params[[x is param for x in params].index(True)] = new = param.detach()[rows].requires_grad_()
    if state:
        keep = (*NUMBERS, "col_var")
        optimizer.state[new] = {key: x if key in keep else x[rows % len(x)] for key, x in state.items()}


@action
def replace_the_parameters_data(optimizer, param, n):
    param.data = (param.t().contiguous().t() if n % 2 else param.clone()) * 0.5


@action
def swap_the_parameter_with_a_copy(optimizer, param, n):
    """As `Module.to` and `load_state_dict` do under torch's swap_module_params_on_conversion."""
    param.grad = None
    torch.utils.swap_tensors(param, (param.detach() * 0.5).requires_grad_())


@action
def cast_the_model(optimizer, param, n):
    param.grad, dtype = None, (torch.float32, torch.float64)[n % 2]
    param.data = param.to(dtype)
    for key, tensor in tensors_of(optimizer, param).items() if n % 3 else ():
        optimizer.state[param][key] = tensor.to(dtype)


@action
def keep_gradients_in_another_dtype(optimizer, param, n):
    param.grad = None
    param.grad_dtype = (torch.float32, torch.float64)[n % 2]


@action
def go_on_with_a_copy(optimizer, param, n):
    optimizer.zero_grad()  # torch cannot copy a tensor whose gradient has another dtype.
    return copy.deepcopy(optimizer) if n % 2 else pickle.loads(pickle.dumps(optimizer))
