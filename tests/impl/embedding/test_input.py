import copy

import pytest
import torch
from torch import tensor

from truestep.impl.embedding import TableBatchedEmbedding

GOOD = {"indices": tensor([1, 1, 4, 0, 6, 6]), "offsets": tensor([0, 2, 3, 3, 6])}


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"indices": tensor([1, 1, 5, 0, 6, 6])}, IndexError, "Index 5 at position 2 .* table 0 .* 5 rows"),
        ({"indices": tensor([1, 1, 4, -1, 6, 6]).int()}, IndexError, "Index -1 at position 3 .* table 1"),
        ({"indices": tensor([1, 1, 4, 0, 6, 2**32 + 1])}, IndexError, "position 5 .* table 1"),
        ({"offsets": tensor([0, 3, 2, 3, 6])}, ValueError, "position 2, for table 0 .* decreases from 3"),
        ({"offsets": tensor([0, 2, 3, 7, 6])}, ValueError, "position 3, for table 1 .* overruns the 6"),
        ({"offsets": tensor([0, 2, 3, 3, 5])}, ValueError, "position 4, for table 1 .* length of indices, 6"),
        ({"offsets": tensor([1, 2, 3, 3, 6])}, ValueError, "position 0, for table 0 .* must be 0"),
        ({"offsets": tensor([0, 2, 3, 6])}, ValueError, r"need 2 \* B \+ 1"),
        ({"offsets": tensor([], dtype=torch.long)}, ValueError, "length of offsets is 0"),
        ({"per_sample_weights": torch.ones(4)}, ValueError, "is 4, .* 6. .* position 4, in table 1"),
        ({"per_sample_weights": torch.ones(6).long()}, TypeError, "floating point"),
        ({"indices": torch.ones(6)}, TypeError, "int32 or int64"),
        ({"indices": [1, 1, 4, 0, 6, 6]}, TypeError, "not a list"),
        ({"indices": torch.ones(2, 3).long()}, ValueError, "one dimension"),
        ({"indices": torch.ones(6, device="meta").long()}, ValueError, "is on meta"),
        ({"feature_requires_grad": [True]}, ValueError, "for 2 features"),
        ({"batch_size_per_feature_per_rank": [[1, 1], [1, 2]]}, ValueError, "5 bags"),
        ({"batch_size_per_feature_per_rank": [[1, 1], [2]]}, ValueError, "2 lists of one length"),
        ({"batch_size_per_feature_per_rank": [[1, 1], 2]}, ValueError, "2 lists of one length"),
        ({"batch_size_per_feature_per_rank": [[5], [-1]]}, ValueError, r"\[1\]\[0\] must be 0 or more"),
    ],
)
def test_bad_input_is_named(change, error, message):
    given = GOOD | change
    with pytest.raises(error, match=message):
        TableBatchedEmbedding([(5, 3), (7, 20)])(**given)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tables": []}, "at least one"),
        ({"tables": (5, 3)}, "Table 0 must be a pair"),
        ({"tables": [(5, 0)]}, "dim of table 0 must be 1 or more"),
        ({"tables": [(5.0, 2)]}, "rows of table 0 must be a whole number"),
        ({"feature_table_map": [False]}, r"feature_table_map\[0\] must be a whole number, not False"),
        ({"optimizer": "adam"}, "'sgd', 'adagrad', 'rowwise_adagrad', not 'adam'"),
        ({"lr": -1}, "lr must be"),
        ({"lr": float("nan")}, "lr must be"),
        ({"eps": "1e-8"}, "eps must be a number"),
        ({"max_norm": 0}, "None for no limit"),
        ({"feature_table_map": [0, 2]}, r"feature_table_map\[1\] is 2"),
        ({"feature_table_map": []}, "empty"),
        ({"pooling": "none"}, "equal dimensions"),
        ({"dtype": torch.int8}, "dtype must be"),
    ],
)
def test_bad_settings_are_named(options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        TableBatchedEmbedding(**{"tables": [(5, 3), (7, 20)]} | options)


@pytest.mark.parametrize("pooling", ["sum", "mean"])
def test_a_skipped_index_is_as_though_it_were_not_there(make, pooling):
    module = make([(5, 3), (7, 20)], "adagrad", pooling=pooling, bad_indices="skip")
    twin = copy.deepcopy(module)
    indices, good = tensor([1, 5, 1, 4, -1, 0, 6, 6, 2**40]), tensor([0, 2, 3, 5, 6, 7])
    weights = torch.randn(9, requires_grad=True)
    kept, before = weights.detach()[good].requires_grad_(), indices.clone()
    outputs = module(indices, tensor([0, 3, 4, 5, 9]), weights), twin(**GOOD, per_sample_weights=kept)
    sum(outputs).square().sum().backward()
    assert torch.equal(*outputs)
    assert all(map(torch.equal, module.weights + module.state, twin.weights + twin.state))
    assert torch.equal(weights.grad, torch.zeros(9).index_put((good,), kept.grad))
    assert (module.skipped_indices, twin.skipped_indices) == (3, 0)
    assert torch.equal(indices, before)


def test_without_pooling_a_skipped_index_gives_a_row_of_zeros(make):
    module = make([(2, 3)], pooling="none", bad_indices="skip", lr=1.0)
    module.weights[0].fill_(7)
    output = module(tensor([2, 1, -5]), tensor([0, 3]))
    output.backward(torch.arange(9.0).view(3, 3))
    assert output[:, 0].tolist() == [0, 7, 0]
    assert module.weights[0].tolist() == [[7, 7, 7], [4, 3, 2]]
