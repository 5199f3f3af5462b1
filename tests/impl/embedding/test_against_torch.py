"""Generated training loops, run on both modes and on nn.EmbeddingBag with torch's optimizers."""

import copy
import pickle

import pytest
import torch
from embedding_twins import assert_alike, batch, optimizer_of_tables, twins
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from truestep.impl.embedding import TableBatchedEmbedding


class Trainer:
    """Each public method is something that a training loop does, and returns what it could observe."""

    def __init__(self, model, rule, deferred, scaled):
        self.model, self.deferred = model, deferred
        self.optimizers = [torch.optim.SGD([model.head, model.gain], 0.01, momentum=0.5)]
        if deferred or not isinstance(model.tables, TableBatchedEmbedding):
            self.optimizers.append(optimizer_of_tables(model, rule))
        self.scaler = torch.amp.GradScaler(
            "cpu", init_scale=256, growth_interval=2, enabled=deferred and scaled
        )

    def backward(self, calls, inputs="all", twice=False):
        loss = self.scaler.scale(self._loss(calls, reentrant_allowed=inputs == "all"))
        chosen = {"all": None, "dense": [self.model.head], "listed": self._trainable()}[inputs]
        if twice and self.deferred:
            loss.backward(inputs=chosen, retain_graph=True)
        loss.backward(inputs=chosen)
        if not self.deferred:
            for optimizer in self.optimizers[1:]:
                optimizer.step()
                optimizer.zero_grad()
        return loss

    def take_gradient(self, calls):
        return torch.autograd.grad(self._loss(calls, reentrant_allowed=False), self.model.gain)

    def fail_half_way(self, calls):
        """The node that raises is the oldest, so it runs after the lookups' nodes."""
        first = torch.ones((), requires_grad=True).clone()
        first.register_hook(lambda _: 1 / 0)
        kept = {x: None if x.grad is None else x.grad.clone() for x in self.model.parameters()}
        with pytest.raises(ZeroDivisionError):
            (self._loss(calls) * first).backward()
        for parameter, grad in kept.items():
            parameter.grad = grad

    def evaluate(self, calls, inference):
        with torch.inference_mode() if inference else torch.no_grad():
            return self._loss(calls, reentrant_allowed=False)

    def overflow(self, seed):
        if self.scaler.is_enabled():
            indices, offsets = batch(seed)
            self.scaler.scale(self.model((indices, offsets)) * torch.inf).backward()
            self.step(None, "optimizer")
        return self.scaler.get_scale()

    def step(self, clip, clear):
        optimizers, norm = self.optimizers[: 2 if self.deferred else 1], None
        # A GradScaler refuses an optimizer that has no gradient.
        used = [x for x in optimizers if any(p.grad is not None for p in x.param_groups[0]["params"])]
        if clip and used and self.deferred:
            for optimizer in used:
                self.scaler.unscale_(optimizer)
            if clip == "value":
                torch.nn.utils.clip_grad_value_(self.model.parameters(), 0.5)
            else:
                norm = torch.nn.utils.clip_grad_norm_(self._trainable(), 0.5, clip)
        for optimizer in used:
            self.scaler.step(optimizer)
        if used:
            self.scaler.update()
        self.skip(clear)
        return norm

    def skip(self, clear):
        for owner in self.optimizers if clear == "optimizer" else [self.model]:
            owner.zero_grad(set_to_none=clear != "zeros")

    def halve_gradients(self):
        for parameter in self.model.parameters():
            if parameter.grad is not None:
                parameter.grad = parameter.grad / 2

    def set_rate(self, lr):
        if len(self.optimizers) == 1:
            self.model.tables.lr = lr
        else:
            self.optimizers[1].param_groups[0]["lr"] = lr

    def freeze(self, frozen):
        self.model.tables.requires_grad_(not frozen)

    def resume(self, how):
        self.skip("optimizer")
        if how == "state_dict":
            for owner in (self.model, *self.optimizers):
                owner.load_state_dict(copy.deepcopy(owner.state_dict()))
        else:
            pair = self.model, self.optimizers
            self.model, self.optimizers = (
                pickle.loads(pickle.dumps(pair)) if how == "pickle" else copy.deepcopy(pair)
            )

    def _trainable(self):
        return [x for x in self.model.parameters() if x.requires_grad]

    def _loss(self, calls, reentrant_allowed=True):
        return sum(
            self.model(batch(seed, size), weighted, reentrant if reentrant_allowed else reentrant and False)
            for seed, size, weighted, reentrant in calls
        )


def action(name, *arguments):
    return st.tuples(st.just(name), *(st.sampled_from(x) if isinstance(x, list) else x for x in arguments))


SEEDS, CLEAR = st.integers(0, 50), ["optimizer", "model", "zeros"]
CALLS = st.lists(
    st.tuples(SEEDS, st.sampled_from([2, 3, 0]), st.booleans(), st.sampled_from([None, False, True])),
    min_size=1,
    max_size=3,
)
BACKWARD = action("backward", CALLS, ["all", "all", "listed", "dense"], st.booleans())
STEP = action("step", [None, 2.0, torch.inf, "value"], CLEAR)
OTHER = st.one_of(
    BACKWARD,
    action("take_gradient", CALLS),
    action("fail_half_way", CALLS),
    action("evaluate", CALLS, st.booleans()),
    action("overflow", SEEDS),
    action("skip", CLEAR),
    action("halve_gradients"),
    action("set_rate", [0.0, 0.1]),
    action("freeze", st.booleans()),
    action("resume", ["state_dict", "pickle", "deepcopy"]),
)
ITERATIONS = st.lists(st.tuples(BACKWARD, st.lists(OTHER, max_size=3), STEP), min_size=1, max_size=3)


@pytest.mark.parametrize("deferred", [False, True], ids=["in backward", "deferred"])
@pytest.mark.parametrize("examples", [20, pytest.param(400, marks=pytest.mark.deep)])
def test_any_loop_trains_as_it_does_with_embedding_bag(deferred, examples):
    @settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=HealthCheck,
    )
    @given(
        st.sampled_from(["adagrad", "sgd", "rowwise_adagrad"]),
        st.sampled_from(["sum", "mean"]),
        st.booleans(),
        st.booleans(),
        ITERATIONS,
    )
    def run(rule, pooling, fused, scaled, iterations):
        ours, theirs = (Trainer(x, rule, deferred, scaled) for x in twins(rule, pooling, fused=fused))
        for first, others, last in iterations:
            for name, *arguments in (first, *others, last):
                seen = [getattr(trainer, name)(*arguments) for trainer in (ours, theirs)]
                torch.testing.assert_close(*seen)
                assert_alike(ours.model, theirs.model)

    run()
