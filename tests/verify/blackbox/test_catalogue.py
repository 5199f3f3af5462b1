import inspect

import pytest
import torch

from truestep.verify.blackbox.catalogue import CATALOGUE

REFERENCES = {
    "adadelta": (torch.optim.Adadelta, {"rho": 0.8}),
    "adagrad": (torch.optim.Adagrad, {"lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    "adam": (torch.optim.Adam, {"betas": (0.8, 0.5), "amsgrad": True}),
    "adamw": (torch.optim.AdamW, {"betas": (0.8, 0.5), "amsgrad": True, "eps": 1e-3}),
    "sgd": (torch.optim.SGD, {"momentum": 0.9, "dampening": 0.2}),
}


def each(optimizers):
    return pytest.mark.parametrize("known", optimizers, ids=lambda known: known.cls.__name__)


def paths(cls):
    flags = {"foreach", "fused", "multi_tensor"} & set(inspect.signature(cls).parameters)
    return [{}, *({flag: True} for flag in sorted(flags))]


def run(cls, steps=6, **options):
    generator = torch.Generator().manual_seed(0)
    params = [torch.randn(size, generator=generator, dtype=torch.float64) for size in [(3, 4), (5, 2)]]
    optimizer = cls(params, **options)
    for _ in range(steps):
        for param in params:
            param.grad = torch.randn(param.shape, generator=generator, dtype=torch.float64)
        optimizer.step()
    return torch.cat([param.flatten() for param in params])


def variants(spec):
    common = {"lr": 0.1, "weight_decay": 0.1, "maximize": True}
    nesterov = [common | {"momentum": 0.9, "nesterov": True}] if spec == "sgd" else []
    return [{}, common | REFERENCES[spec][1], *nesterov]


@each([known for known in CATALOGUE if known.spec])
def test_an_optimizer_matches_torch_unless_its_rule_is_faulty(known):
    reference = REFERENCES[known.spec][0]
    for path in paths(known.cls):
        matches = all(
            torch.allclose(run(known.cls, **options, **path), run(reference, **options))
            for options in variants(known.spec)
        )
        assert matches == (known.fault is None), path


@each([known for known in CATALOGUE if not known.cls.__module__.endswith("_kernels")])
@torch.compiler.set_stance("force_eager")
def test_an_optimizer_takes_a_default_step_on_every_back_end(known):
    for path in paths(known.cls):
        assert run(known.cls, steps=1, **path).isfinite().all(), path


def test_names_are_unique_and_each_fault_has_its_own_line():
    faults = [known.fault for known in CATALOGUE if known.fault]
    assert len({known.cls.__name__ for known in CATALOGUE}) == len(CATALOGUE)
    assert len(set(faults)) == len(faults)
    assert not any("\n" in fault for fault in faults)
