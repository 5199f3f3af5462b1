"""A plain implementation of the embeddings that shares no code with truestep's, with faults to switch on."""

import torch

LACKS = (
    "variable-batch",
    "no-pooling",
    "feature_requires_grad",
    "l2",
    "decoupled",
    "max_norm",
    "max_gradient",
)


class Plain:
    lacks = (*LACKS, "float64", "float64-output", "bad-input", "checkpoint", "rowwise_adagrad")
    fault = None

    def __init__(self, tables, optimizer, lr, eps, pooling, **more):
        self.optimizer, self.lr, self.eps, self.mean = optimizer, lr, eps, pooling == "mean"
        self.first_lr = lr
        self.features = more.get("feature_table_map", range(len(tables)))
        self.dtype, self.output_dtype = (more.get(x, torch.float32) for x in ("dtype", "output_dtype"))
        self.stochastic = more.get("stochastic_rounding")
        self.weights = [torch.zeros(shape, dtype=self.dtype) for shape in tables]
        self.state = [torch.zeros(shape) for shape in tables]
        self.random = torch.Generator().manual_seed(0)

    def __call__(self, indices, offsets, per_sample_weights=None):
        size, outputs, self.looked_up = (len(offsets) - 1) // len(self.features), [], []
        for feature, table in enumerate(self.features):
            bounds = offsets[feature * size : (feature + 1) * size + 1].long()
            span, lengths = slice(bounds[0], bounds[-1]), bounds.diff()
            self.looked_up.append((table, indices[span].long()))
            outputs.append((self.weights[table][indices[span].long()].float(), span, lengths))
        return self._pooled(
            _Step.apply(self, torch.empty(0, requires_grad=True), outputs), outputs, per_sample_weights
        )

    def _pooled(self, gathered, outputs, per_sample_weights):
        pooled = []
        for rows, (_, span, lengths) in zip(gathered, outputs, strict=True):
            if per_sample_weights is not None:
                rows = rows * per_sample_weights[span, None]
            sums = torch.zeros(len(lengths), rows.shape[1]).index_add(
                0, torch.repeat_interleave(lengths), rows
            )
            if self.mean:
                means = sums / lengths.clamp(min=1)[:, None]
                sums = means.detach() + (sums - sums.detach()) if self.fault == "mean unscaled" else means
            pooled.append(sums)
        return torch.cat(pooled, 1).to(self.output_dtype)

    def update(self, grads):
        groups = {}
        for feature, ((table, indices), grad) in enumerate(zip(self.looked_up, grads, strict=True)):
            groups.setdefault((table, feature * (self.fault == "shared twice")), []).append((indices, grad))
        for (table, _), parts in groups.items():
            indices, grad = (torch.cat(column) for column in zip(*parts, strict=True))
            if self.fault == "one by one":
                for index, each in zip(indices, grad, strict=True):
                    self._step(table, index[None], each[None])
                continue
            rows, where = indices.unique(return_inverse=True)
            kind = self.dtype if self.fault == "summed in half" else torch.float32
            sums = torch.zeros(len(rows), grad.shape[1], dtype=kind).index_add(0, where, grad.to(kind))
            self._step(table, rows, sums.float())
            if self.fault == "neighbour touched" and len(rows) and rows[0]:
                self.weights[table][0] *= 1 + torch.finfo(self.dtype).eps

    def _step(self, table, rows, grad):
        if self.optimizer == "adagrad":
            total = self.state[table][rows] = self.state[table][rows] + grad * grad
            grad = grad / (
                (total + self.eps).sqrt() if self.fault == "eps under the root" else total.sqrt() + self.eps
            )
        new = (
            self.weights[table][rows].float()
            - (self.first_lr if self.fault == "stale lr" else self.lr) * grad
        )
        self.weights[table][rows] = self._rounded(new) if self.stochastic else new.to(self.dtype)

    def _rounded(self, exact):
        near = exact.to(self.dtype)
        far = near.nextafter(torch.where(exact > near, torch.inf, -torch.inf).to(self.dtype))
        noise = torch.rand(exact.shape, generator=self.random)
        if self.fault == "biased rounding":
            noise = noise + 0.04 * (far.abs() > near.abs())
        elif self.fault == "one noise for a row":
            noise = noise[:, :1]
        elif self.fault == "same noise each step":
            noise = torch.rand(exact.shape, generator=torch.Generator().manual_seed(0))
        elif self.fault == "nearest for tiny values":
            noise = noise + (exact.abs() < 2**-14)
        return torch.where(noise < (exact - near) / (far.float() - near), far, near)


class _Step(torch.autograd.Function):
    @staticmethod
    def forward(ctx, module, anchor, outputs):
        ctx.module = module
        return tuple(rows for rows, _, _ in outputs)

    @staticmethod
    def backward(ctx, *grads):
        ctx.module.update(grads)
        return None, None, None


def planted(fault):
    return type("Planted", (Plain,), {"fault": fault})
