"""State that shares its memory with other state, or with the update that is computed from it."""

from collections.abc import Iterable

from truestep.verify.blackbox.case import InputCase
from truestep.verify.blackbox.experiments import PARAMETERS
from truestep.verify.blackbox.program import Experiment, block
from truestep.verify.blackbox.relations.base import Relation

_WATCH = '''
class Averages(TorchDispatchMode):
    """Follows each state tensor through a step: it is decayed, takes in a new term, and should then rest."""

    def __init__(self, state, rates, step):
        super().__init__()
        self.rates, self.step, self.alive = rates, step, list(state)
        self.stage = {x.data_ptr(): "old" for x in state}
        self.decay, self.average, self.by, self.used = {}, {}, {}, set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name, first = func.overloadpacket.__name__.removeprefix("_foreach_"), (args or [None])[0]
        rows = [args]
        if isinstance(first, list) and func.__name__.startswith("_foreach_"):
            rows = [[x[i] if isinstance(x, list) else x for x in args] for i in range(len(first))]
        for row in rows:
            self.before(name, row)
        result = func(*args, **(kwargs or {}))
        for row, made in zip(rows, result if isinstance(result, list) else [result] * len(rows)):
            self.after(name.rstrip("_"), row, row[0] if name.endswith("_") else made)
        return result

    def key(self, x):
        return x.data_ptr() if type(x) is torch.Tensor and x.layout == torch.strided else None

    def before(self, name, row):
        keys = list(map(self.key, row))
        self.used.update(key for key in keys[name.endswith("_") :] if key in self.by)
        if keys and self.stage.get(keys[0]) == "average" and self.spoils(name, row):
            self.average.setdefault(keys[0], row[0].clone())
            self.by.setdefault(keys[0], name)

    def spoils(self, name, row):
        if name not in ("mul_", "div_"):
            return name in ("sign_", "sgn_", "sqrt_", "rsqrt_", "reciprocal_")
        if torch.is_tensor(row[1]) and row[1].numel() > 1:
            return True
        correction = 1 - self.decay.get(self.key(row[0]), 1) ** self.step
        numbers = [*(self.rates if name == "mul_" else ()), correction, correction and 1 / correction]
        return any(abs(abs(row[1]) - x) < 1e-6 * x for x in numbers if x != 1)

    def after(self, name, row, made):
        if (key := self.key(made)) is None or not row:
            return
        stages = [self.stage.get(self.key(x)) for x in row]
        if name == "mul" and stages[0] == "old" and torch.as_tensor(row[1]).numel() == 1:
            self.stage[key], self.decay[key] = "decayed", abs(float(row[1]))
        elif name == "lerp" and "old" in stages[:2]:
            self.stage[key], self.decay[key] = "average", 1 - float(torch.as_tensor(row[2]).mean())
        elif name in ("add", "sub", "addcmul", "addcdiv") and "decayed" in stages[:2]:
            self.stage[key], self.decay[key] = "average", self.decay[self.key(row[stages.index("decayed")])]
        elif name in ("copy", "zero", "fill") or (key in self.by and self.restored(key, made)):
            self.stage[key] = stages[1] if name == "copy" else None
            self.by.pop(key, None)
        elif made is row[0] and stages[0] in ("old", "decayed"):
            self.stage[key] = None  # It is stored in another form, such as its root, and converted back.
        if key in self.stage:
            self.alive.append(made)  # Or another tensor would get its address.

    def restored(self, key, x):
        return x.shape == self.average[key].shape and torch.allclose(x, self.average[key], 1e-4, 0)


def state_of(optimizer, params):
    found = results(optimizer, params)
    return {name: x for name, x in found.items() if name[0] == "'" and x.numel() > 1 and not x.is_sparse}
'''


class ChangedThroughUpdate(Relation):
    """`update = exp_avg` and then `update.sign_()` change the average for all later steps.

    Every back end and dtype may do so alike, so the operations of the last step are watched. It counts only
    if the changed tensor is then read, and is not put back.
    """

    name = "memory"
    fault = "it computes the update in place in a moving average of its state, and so corrupts that average"
    feature = "overwritten-state"
    needs_gradients = True
    sparing = True

    def cases(self) -> Iterable[InputCase]:
        source = self.source
        yield from source.cross(source.few_options)
        yield from (self.base.but(options=x, steps=2) for x in source.single_options[1:])

    def experiment(self, case: InputCase) -> Experiment | None:
        if case.steps < 2:
            return None
        rates = '[float(x["lr"]) for x in getattr(optimizer, "param_groups", ()) if x.get("lr") is not None]'
        step = self.runner.driver.step
        watched = block(
            "else",
            f"watch = Averages(state_of(optimizer, params).values(), {rates}, step + 1)",
            block("with watch", step),
        )
        finish = """
found = {"the number of overwritten averages": torch.tensor(0)}
for name, x in state_of(optimizer, params).items():
    if (key := watch.key(x)) in watch.by and key in watch.used:
        found[f"the change that {watch.by[key]}() makes to {name}"] = x - watch.average[key].view_as(x)
return collections.defaultdict(lambda: torch.tensor(0.0), found)
"""
        steps = f"{block('if step < len(gradients) - 1', step)}\n{watched}"
        run = self.runner.plain(case, first=_WATCH, step=steps, finish=finish)
        imports = "import collections\nfrom torch.utils._python_dispatch import TorchDispatchMode"
        return Experiment(case, run, imports=imports)

    def applies(self, case: InputCase) -> bool:
        """An error that only the watching brings about says nothing of the subject."""
        return self.runner.differs(self.experiment(case))


class SharedState(Relation):
    name = "memory"
    fault = "two tensors of its state, or one and a parameter, are the same memory and overwrite each other"
    feature = "aliased-state"
    sparing = True

    _SEPARATE = """
owners = {p.data_ptr() for p in params}
for state in getattr(optimizer, "state", {}).values():
    for key, x in state.items() if isinstance(state, dict) else ():
        if type(x) is torch.Tensor and x.layout == torch.strided and x.numel() > 1:
            if x.data_ptr() in owners and any(x.shape == p.shape for p in params):
                state[key] = x.clone()
            owners.add(x.data_ptr())
"""

    def cases(self) -> Iterable[InputCase]:
        same_shape = self.base.but(shapes=self.base.shapes[:1] * 2)
        return self.source.cross(self.source.few_options[:2], [same_shape])

    def experiment(self, case: InputCase) -> Experiment | None:
        expected = self.runner.plain(case, "with a copy in place of the alias", after=self._SEPARATE)
        return Experiment(case, self.runner.plain(case), expected, PARAMETERS)
