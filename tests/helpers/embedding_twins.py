"""One small model twice: with a TableBatchedEmbedding, and with nn.EmbeddingBag and torch's optimizers."""

import itertools

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from truestep.impl.embedding import EmbeddingOptimizer, TableBatchedEmbedding

TABLES, FEATURES = [(5, 3), (2, 4), (7, 2)], [2, 0, 2]
"""Two features share a table, and one table is never used."""
WIDTH = sum(TABLES[table][1] for table in FEATURES)
LR, EPS = 0.25, 1e-3


class Bags(nn.Module):
    def __init__(self, weights, pooling):
        super().__init__()
        self.pooling = pooling
        self.bags = nn.ModuleList(
            nn.EmbeddingBag.from_pretrained(x.clone(), freeze=False, mode="sum") for x in weights
        )

    @property
    def weights(self):
        return [bag.weight for bag in self.bags]

    def forward(self, indices, offsets, per_sample_weights=None):
        size, outputs = (len(offsets) - 1) // len(FEATURES), []
        for feature, table in enumerate(FEATURES):
            bounds = offsets[feature * size : (feature + 1) * size + 1]
            span = slice(bounds[0], bounds[-1])
            weights = None if per_sample_weights is None else per_sample_weights[span]
            sums = self.bags[table](indices[span], bounds[:-1] - bounds[0], weights)
            outputs.append(sums / bounds.diff().clamp(min=1)[:, None] if self.pooling == "mean" else sums)
        return torch.cat(outputs, dim=1)


class RowwiseAdagrad(torch.optim.Optimizer):
    def __init__(self, params, lr, eps):
        super().__init__(params, {"lr": lr, "eps": eps})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        for weight in group["params"]:
            if weight.grad is not None:
                total = self.state[weight].get("sum", 0) + weight.grad.square().mean(1, keepdim=True)
                self.state[weight]["sum"] = total
                weight -= group["lr"] * weight.grad / (total.sqrt() + group["eps"])


class Model(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables = tables
        self.head = nn.Parameter(torch.linspace(-1, 2, WIDTH, dtype=torch.float64))
        self.gain = nn.Parameter(torch.ones((), dtype=torch.float64))

    def forward(self, inputs, weighted=False, reentrant=None):
        """The loss. `inputs` is None for no lookup, and `reentrant` is None for no checkpoint."""

        def tower(gain):
            if inputs is None:
                return self.head.sin().sum() * gain
            weights = gain * torch.linspace(1, 2, len(inputs[0]), dtype=gain.dtype) if weighted else None
            return (self.tables(*inputs, weights) * self.head).sin().sum() * gain

        return (
            tower(self.gain) if reentrant is None else checkpoint(tower, self.gain, use_reentrant=reentrant)
        )


def twins(rule="adagrad", pooling="sum", build=TableBatchedEmbedding, **options):
    """Ours and torch's, with equal weights."""
    options |= {"feature_table_map": FEATURES, "dtype": torch.float64}
    tables, generator = build(TABLES, rule, LR, EPS, pooling, **options), torch.Generator().manual_seed(0)
    for weight in tables.weights:
        weight.normal_(generator=generator)
    return Model(tables), Model(Bags(tables.weights, pooling))


def optimizer_of_tables(model, rule="adagrad"):
    if isinstance(model.tables, TableBatchedEmbedding):
        return EmbeddingOptimizer(model)
    if rule == "sgd":
        return torch.optim.SGD(model.tables.weights, LR)
    kind = torch.optim.Adagrad if rule == "adagrad" else RowwiseAdagrad
    return kind(model.tables.weights, lr=LR, eps=EPS)


def batch(seed, size=2):
    """Indices and offsets, with repeated rows and empty bags."""
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(4, (len(FEATURES), size), generator=generator)
    indices = [
        torch.randint(TABLES[table][0], (int(count),), generator=generator)
        for table, count in zip(FEATURES, lengths.sum(1), strict=True)
    ]
    return torch.cat(indices), torch.tensor([0, *itertools.accumulate(lengths.flatten().tolist())])


def assert_alike(ours, theirs):
    def seen(model):
        dense = (model.head, model.gain)
        return [*model.tables.weights, *dense, *(x.grad for x in dense)]

    torch.testing.assert_close(seen(ours), seen(theirs))
