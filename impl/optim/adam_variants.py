"""Variants of Adam that torch.optim lacks, with their usual packages' defaults. The rules are in rules.py."""

from torch import Tensor
from torch.optim.optimizer import ParamsT

from truestep.impl.optim import other_checkpoints, rules
from truestep.impl.optim.base import with_own_options
from truestep.impl.optim.checked_optimizer import defaults_from
from truestep.impl.optim.options import KINDS, Range
from truestep.impl.optim.other_checkpoints import ReadsOtherCheckpoints


@with_own_options
class AdEMAMix(ReadsOtherCheckpoints):
    """AdamW with a second, slow average of the gradients. State: step, exp_avg, exp_avg_slow, exp_avg_sq.

    `alpha` and the third beta warm up over `t_alpha` and `t_beta3` steps, as in bitsandbytes.
    """

    _rule = rules.ademamix
    _other_packages = other_checkpoints.ADEMAMIX
    _kinds = {  # noqa: RUF012
        **KINDS,
        "betas": {f"beta{i + 1}": Range(f"beta parameter at index {i}", high=1) for i in range(3)},
        "t_alpha": Range("t_alpha value", optional=True),
        "t_beta3": Range("t_beta3 value", optional=True),
    }

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float, float] = (0.9, 0.999, 0.9999),
        alpha: float = 5.0,
        t_alpha: int | None = None,
        t_beta3: int | None = None,
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class CautiousAdamW(ReadsOtherCheckpoints):
    """As timm's `AdamWLegacy(caution=True)`: an element moves only if its gradient agrees with its average.

    State: step, exp_avg, exp_avg_sq.
    """

    _rule = rules.cautious_adamw
    _other_packages = other_checkpoints.CAUTIOUS_ADAMW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class Lamb(ReadsOtherCheckpoints):
    """As timm's `Lamb`, which clips the gradients by default. State: step, exp_avg, exp_avg_sq."""

    _rule = rules.lamb
    _other_packages = other_checkpoints.LAMB
    _kinds = {**KINDS, "trust_clip": bool, "always_adapt": bool}  # noqa: RUF012
    _clipping_eps = 0.0
    _always_in_groups = ("max_grad_norm",)

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-6,
        weight_decay: float = 1e-2,
        *,
        trust_clip: bool = False,
        always_adapt: bool = False,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = 1.0,
    ) -> None:
        super().__init__(params, defaults_from(locals()))


@with_own_options
class StableAdamW(ReadsOtherCheckpoints):
    """As optimi's `StableAdamW`: a tensor's rate falls when its gradients outgrow their second moment.

    State: step, exp_avg, exp_avg_sq. Both averages are kept with their bias corrected.
    """

    _rule = rules.stable_adamw
    _other_packages = other_checkpoints.STABLE_ADAMW

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.99),
        weight_decay: float = 1e-2,
        eps: float = 1e-6,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        state_format: str | None = None,
        rounding: str = "nearest",
        max_grad_norm: float | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))
