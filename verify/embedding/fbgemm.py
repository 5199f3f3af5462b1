"""FBGEMM's training operator behind the arguments of `TableBatchedEmbedding`."""

import importlib.util
import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from truestep.verify.core.errors import CannotRun

_TYPES = {torch.float32: "FP32", torch.float16: "FP16", torch.bfloat16: "BF16"}


def installed() -> bool:
    return importlib.util.find_spec("fbgemm_gpu") is not None


def load() -> Any:
    try:
        with warnings.catch_warnings(action="ignore"):
            return importlib.import_module("fbgemm_gpu.split_table_batched_embeddings_ops_training")
    except Exception as error:  # Beside another torch, its libraries fail in many ways.
        raise CannotRun(
            f"FBGEMM cannot be imported ({type(error).__name__}: {error}). Beside torch 2.13, install "
            "fbgemm-gpu-cpu==1.8.0, which is truestep's extra `fbgemm`."
        ) from None


class Fbgemm(torch.nn.Module):
    lacks = (
        *("odd-dims", "table-unused", "float64", "float64-output", "adagrad+variable-batch"),
        *(
            f"{optimizer}+{option}"
            for optimizer in ("sgd", "adagrad")
            for option in ("l2", "decoupled", "max_norm")
        ),
    )
    """What FBGEMM does not offer."""

    def __init__(
        self,
        tables: Sequence[tuple[int, int]],
        optimizer: str,
        lr: float,
        eps: float = 1e-8,
        pooling: str = "sum",
        feature_table_map: Sequence[int] | None = None,
        weight_decay: float = 0.0,
        weight_decay_mode: str = "l2",
        max_norm: float | None = None,
        max_gradient: float | None = None,
        stochastic_rounding: bool = True,
        dtype: torch.dtype = torch.float32,
        output_dtype: torch.dtype = torch.float32,
        device: str = "cpu",
    ) -> None:
        super().__init__()
        ops = load()
        place = (ops.EmbeddingLocation.HOST, ops.ComputeDevice.CPU)
        if device != "cpu":
            place = (ops.EmbeddingLocation.DEVICE, ops.ComputeDevice.CUDA)
        decay = {"l2": "L2", "decoupled": "DECOUPLE"}[weight_decay_mode] if weight_decay else "NONE"
        self.operator = ops.SplitTableBatchedEmbeddingBagsCodegen(
            [(*shape, *place) for shape in tables],
            feature_table_map=feature_table_map,
            optimizer=ops.OptimType[f"EXACT_{optimizer.upper()}"],
            learning_rate=lr,
            eps=eps,
            pooling_mode=ops.PoolingMode[pooling.upper()],
            weight_decay=weight_decay,
            weight_decay_mode=ops.WeightDecayMode[decay],
            max_norm=max_norm or 0.0,
            gradient_clipping=max_gradient is not None,
            max_gradient=max_gradient or 1.0,
            stochastic_rounding=stochastic_rounding,
            weights_precision=ops.SparseType[_TYPES[dtype]],
            output_dtype=ops.SparseType[_TYPES[output_dtype]],
            bounds_check_mode=ops.BoundsCheckMode.FATAL,
            device=device,
        )

    @property
    def weights(self) -> list[Tensor]:
        return list(self.operator.split_embedding_weights())

    @property
    def state(self) -> list[Tensor]:
        return [tensors[0] for tensors in self.operator.split_optimizer_states()]

    @property
    def lr(self) -> float:
        return float(self.operator.get_learning_rate())

    @lr.setter
    def lr(self, value: float) -> None:
        self.operator.set_learning_rate(value)

    def forward(self, *inputs: Any, **options: Any) -> Any:
        try:
            return self.operator(*inputs, **options)
        except NotImplementedError as error:  # A kernel is missing for what the constructor has accepted.
            raise RuntimeError(str(error)) from None
