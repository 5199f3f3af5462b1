"""torch's own layers, with the inputs of torch's own tests, trained for three steps beside eager copies."""

import random

import program_steps
import pytest
import torch
from torch import nn
from torch.testing._internal.common_modules import module_db
from torch.utils import _pytree as pytree

pytestmark = pytest.mark.filterwarnings("ignore")

LAYERS = {info.name.removeprefix("nn."): info for info in module_db}
REFUSED = {"GaussianNLLLoss": "needs the numbers", "CTCLoss": "needs the numbers"}
REFUSED |= {name: "no shape yet" for name in LAYERS if name.startswith("Lazy")}
SLOW = ("Transformer", "LSTM", "GRU", "RNN")
WITH_STATE = [x for x in LAYERS if x.startswith(("BatchNorm", "InstanceNorm", "Multihead", "Fractional"))]
QUICK = {*WITH_STATE, *random.Random(0).sample([x for x in LAYERS if not x.startswith(SLOW)], 16)}
MODES = pytest.mark.parametrize("training", [True, False], ids=["train", "eval"])


@MODES
@pytest.mark.parametrize(
    "name", [x if x in QUICK else pytest.param(x, marks=pytest.mark.deep) for x in LAYERS]
)
def test_a_layer_trains_as_it_does_eagerly_or_is_refused(name, training):
    info = LAYERS[name]
    samples = info.module_inputs_func(info, "cpu", torch.float64, requires_grad=True, training=training)
    # Batch norm without a momentum reads its count in Python.
    samples = [x for x in samples if x.forward_input and x.constructor_input.args[1:3] != (1e-3, None)]
    sample = random.Random(training).choice(samples)
    if name in REFUSED:
        with pytest.raises(program_steps.Refused, match=REFUSED[name]):
            compare(info.module_cls, sample, training)
    else:
        compare(info.module_cls, sample, training)


@MODES
@pytest.mark.parametrize("cls", [nn.Dropout, nn.Dropout1d, nn.AlphaDropout, nn.FeatureAlphaDropout, nn.RReLU])
def test_a_random_layer_draws_what_it_does_eagerly(cls, training):
    feeds = [[torch.randn(size, 4, 3, requires_grad=True)] for size in (2, 5, 1)]
    program_steps.compare(lambda: cls().train(training), lambda model, x: model(x), feeds, free=[0])


@pytest.mark.parametrize("reduction", ["none", "mean", "sum"])
@pytest.mark.parametrize("labels", [[1, -1, 0], [[2, 0, -1], [-1, 1, 1], [1, 1, 0]]])
def test_the_multilabel_margin_loss_leaves_out_the_padding(labels, reduction):
    feed = torch.randn(torch.tensor(labels).shape, requires_grad=True), torch.tensor(labels)
    program_steps.compare(lambda: nn.MultiLabelMarginLoss(reduction=reduction), lambda m, *x: m(*x), [feed])


def compare(cls, sample, training):
    given = sample.constructor_input
    leaves, spec = pytree.tree_flatten((sample.forward_input.args, sample.forward_input.kwargs))
    places = [i for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    def body(model, *inputs):
        fed = dict(zip(places, inputs, strict=True))
        args, kwargs = pytree.tree_unflatten([fed.get(i, x) for i, x in enumerate(leaves)], spec)
        return model(*args, **kwargs)

    feeds = [[leaves[i].detach().requires_grad_(leaves[i].requires_grad) for i in places]] * 3
    program_steps.compare(lambda: cls(*given.args, **given.kwargs).double().train(training), body, feeds)
