import functools
import json
from pathlib import Path

import pytest

from truestep import cli
from truestep.impl import static
from truestep.impl.embedding import TableBatchedEmbedding
from truestep.verify.embedding import built_in

RECORDINGS = Path(__file__).parents[2] / "data" / "recordings"


@pytest.fixture
def replay(tmp_path, capsys):
    """Replays a file's contents. Returns the status, each case's result, and what was printed."""

    def run(contents):
        (tmp_path / "file.json").write_text(contents if isinstance(contents, str) else json.dumps(contents))
        status = cli.main(
            ["replay", str(tmp_path / "file.json"), "--json", str(found := tmp_path / "found.json")]
        )
        cases = json.loads(found.read_text())["files"][0]["cases"] if found.exists() else []
        return status, {case["name"]: case["verdict"] for case in cases}, "".join(capsys.readouterr())

    return run


def recorded(file, *names):
    contents = json.loads((RECORDINGS / f"{file}.json").read_text())
    return contents | {"cases": [case for case in contents["cases"] if case["name"] in names or not names]}


def others(verdicts):
    return {name: verdict for name, verdict in verdicts.items() if verdict != "same"}


IGNORED = ["rowwise_l2_unshared", "rowwise_decouple_unshared", "rowwise_max_norm"]
REPAIRED = ["sgd_out_of_range", "adagrad_out_of_range", "rowwise_out_of_range"]
SAMPLE = [*IGNORED, *REPAIRED, "rowwise_variable_batch_weighted", "adagrad_fp16_weights", "sgd_all_empty"]


@pytest.mark.parametrize(("names", "count"), [(SAMPLE, 9), pytest.param([], 54, marks=pytest.mark.deep)])
def test_fbgemms_cases_replay(replay, names, count):
    status, verdicts, shown = replay(recorded("fbgemm_tbe", *names))
    assert (status, len(verdicts), others(verdicts)) == (
        0,
        count,
        dict.fromkeys(IGNORED + REPAIRED, "departs"),
    )
    assert all(f"{name}: truestep refuses an index" in shown for name in REPAIRED)


def test_a_repaired_offset_departs_too(replay):
    contents = recorded("fbgemm_tbe", "sgd_sum")
    contents["cases"][0]["steps"][1]["offsets"][-1] += 5
    assert replay(contents)[:2] == (0, {"sgd_sum": "departs"})


def test_an_index_out_of_range_must_be_refused(replay, monkeypatch):
    monkeypatch.setattr(built_in, "build", functools.partial(built_in.build, bad_indices="skip"))
    status, verdicts, shown = replay(recorded("fbgemm_tbe", "sgd_out_of_range"))
    assert (status, verdicts) == (1, {"sgd_out_of_range": "differs"})
    assert "were not refused" in shown


def test_per_sample_weights_must_get_their_gradient(replay, monkeypatch):
    def forward(self, indices, offsets, weights, *more, original=TableBatchedEmbedding.forward):
        return original(self, indices, offsets, weights.detach(), *more)

    monkeypatch.setattr(TableBatchedEmbedding, "forward", forward)
    status, _, shown = replay(recorded("fbgemm_tbe", "adagrad_weighted"))
    assert status == 1
    assert "gradient of step 1 is None" in shown


@pytest.mark.parametrize(
    ("name", "place", "said"),
    [
        ("adagrad_weighted", ("upstream", "weights", 1, 2, 3), "table 1's weights at [2, 3]"),
        ("adagrad_weighted", ("upstream", "state", 0, 0, 0), "table 0's state"),
        ("adagrad_weighted", ("upstream", "steps", 1, "output", 0, 0), "output of step 2"),
        ("adagrad_weighted", ("upstream", "steps", 0, "per_sample_weights_grad", 0), "weights' gradient"),
        ("rowwise_out_of_range", ("upstream", "weights", 0, 0, 0), "table 0's weights"),
        ("rowwise_max_norm", ("formula", "weights", 0, 0, 0), "table 0's weights"),
    ],
)
def test_one_changed_number_of_fbgemms_names_its_case(replay, name, place, said):
    contents = recorded("fbgemm_tbe", "sgd_sum", name)
    values = contents["cases"][1]
    for key in place[:-1]:
        values = values[key]
    values[place[-1]] += 1e-4
    status, verdicts, shown = replay(contents)
    assert (status, others(verdicts)) == (1, {name: "differs"})
    assert name in shown
    assert said in shown


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"tolerance": float("inf")}, "$.tolerance"),
        ({"optimizer": "ADAM"}, "'ADAM'"),
        ({"steps": []}, "0 steps"),
        ({"weights": [[[1.0]], [["x"]]]}, "Expected only numbers - at `$.weights[1]`"),
        ({"lr": None}, "Expected `float`, got `null` - at `$.lr`"),
        ({"lr": -1}, "its settings are not valid"),
        ({"upstream": {}}, "missing required field `weights` - at `$.upstream`"),
    ],
)
def test_a_damaged_case_is_no_verdict(replay, change, said):
    contents = recorded("fbgemm_tbe", "sgd_sum", "sgd_mean")
    contents["cases"][0] |= change
    status, verdicts, shown = replay(contents)
    assert (status, verdicts) == (2, {"sgd_sum": "unreadable", "sgd_mean": "same"})
    assert said in shown


@pytest.mark.parametrize(
    ("contents", "status", "said"),
    [
        ('{"cases": [', 2, "is not JSON"),
        ([], 2, "not a recordings file"),
        ({"upstream": "jax", "cases": []}, 2, "'jax'"),
        ({"upstream": "fbgemm", "cases": [3]}, 2, "$.cases[0]"),
        ({"upstream": "fbgemm", "cases": []}, 3, "nothing to replay"),
    ],
)
def test_a_file_with_nothing_to_replay_is_no_pass(replay, contents, status, said):
    found, _, shown = replay(contents)
    assert found == status
    assert said in shown


def test_paddles_cases_replay_and_each_departure_has_its_reason(replay):
    status, verdicts, shown = replay(recorded("paddle_backward"))
    assert (status, len(verdicts), set(others(verdicts).values())) == (0, 66, {"departs"})
    assert all(name.startswith("append_") or name == "no_grad_by_name" for name in others(verdicts))
    assert "append_callbacks: pairs come in the order of creation, which 3.3.1 reverses; callbacks" in shown


@pytest.mark.parametrize(
    ("name", "version", "change"),
    [
        ("third_order", "pir", lambda x: x["values"]["k"][0].__setitem__(0, x["values"]["k"][0][0] + 1e-6)),
        ("unreachable_input", "pir", lambda x: x["values"].update(g=[0.0, 0.0])),
        ("append_all", "pir", lambda x: x["values"].update({"w1@GRAD": None})),
        ("append_list_order", "pir", lambda x: x["pair_order"].reverse()),
        ("append_list_by_name", "legacy", lambda x: x["values"]["w1@GRAD"].reverse()),
        ("bad_target_gradient_shape", "pir", lambda x: x.update(error="KeyError")),
        ("default_ones", "pir", lambda x: x.update(error="ValueError")),
    ],
)
def test_a_changed_result_of_paddles_names_its_case(replay, name, version, change):
    contents = recorded("paddle_backward", name, "broadcast")
    change(next(case for case in contents["cases"] if case["name"] == name)[version])
    status, verdicts, _ = replay(contents)
    assert (status, others(verdicts)) == (1, {name: "differs"})


@pytest.mark.parametrize(("file", "count"), [("lightning_manual", 16), ("torchtnt_phases", 37)])
def test_the_loops_cases_replay(replay, file, count):
    status, verdicts, _ = replay(recorded(file))
    assert (status, len(verdicts), others(verdicts)) == (0, count, {})


@pytest.mark.parametrize(
    ("file", "name", "place", "new", "verdict"),
    [
        ("lightning_manual", "toggled", ("upstream", "trace", 3, "a", 1), 0.25, "differs"),
        ("lightning_manual", "toggled", ("upstream", "csv_rows", 4, "both_epoch"), 0.25, "differs"),
        ("lightning_manual", "toggled", ("upstream", "csv_rows", 0, "val"), 0.25, "differs"),
        ("lightning_manual", "toggled", ("upstream", "csv_rows"), [], "differs"),
        ("lightning_manual", "toggled", ("upstream", "csv_header", 0), "other", "differs"),
        ("lightning_manual", "toggled", ("upstream", "callback_metrics", "max"), 0.25, "differs"),
        ("lightning_manual", "toggled", ("upstream", "global_step"), 8, "differs"),
        ("lightning_manual", "toggled", ("config", "toggle"), False, "differs"),
        ("lightning_manual", "toggled", ("config", "clip"), ["norm"], "unreadable"),
        ("lightning_manual", "toggled", ("config", "train", 0, "y"), [1.0], "unreadable"),
        ("lightning_manual", "toggled", ("config", "max_epochs"), -1, "unreadable"),
        ("torchtnt_phases", "fit_caps", ("upstream", "events", 9, 2), 7, "differs"),
        ("torchtnt_phases", "fit_caps", ("upstream", "events", 9, 3, "EVALUATE"), 7, "differs"),
        ("torchtnt_phases", "fit_caps", ("upstream", "events"), [], "differs"),
        ("torchtnt_phases", "fit_caps", ("upstream", "final", "eval", 0), 7, "differs"),
        ("torchtnt_phases", "fit_caps", ("upstream", "last_checkpoint_name"), "epoch_2", "differs"),
        ("torchtnt_phases", "fit_caps", ("upstream", "error"), "ValueError", "differs"),
        ("torchtnt_phases", "fit_caps", ("args", "max_epochs"), "2", "unreadable"),
        ("torchtnt_phases", "fit_caps", ("resume",), {"train": [1]}, "unreadable"),
    ],
)
def test_a_changed_run_of_a_loop_names_its_case(replay, file, name, place, new, verdict):
    contents = recorded(file, name, "random_0")
    values = contents["cases"][0]
    for key in place[:-1]:
        values = values[key]
    values[place[-1]] = new
    status, verdicts, _ = replay(contents)
    assert (status, others(verdicts)) == (1 if verdict == "differs" else 2, {name: verdict})


@pytest.mark.parametrize(
    ("file", "section", "key"),
    [
        ("lightning_manual", "config", "sanity_steps"),
        ("lightning_manual", "config", "val_check_interval"),
        ("torchtnt_phases", "upstream", "last_checkpoint_name"),
    ],
)
def test_a_missing_value_is_not_guessed(replay, file, section, key):
    contents = recorded(file)
    case = next(case for case in contents["cases"] if case[section].get(key))
    del case[section][key]
    status, verdicts, shown = replay(contents | {"cases": [case]})
    assert (status, list(verdicts.values())) == (2, ["unreadable"])
    assert key in shown


def test_a_case_may_be_named_by_a_number_and_have_a_free_batch_size(replay, monkeypatch):
    contents, shapes, data = recorded("paddle_backward", "default_ones"), [], static.data
    contents["cases"][0]["name"] = 7
    contents["cases"][0]["program"][0]["free"] = True
    monkeypatch.setattr(
        static, "data", lambda *given, **more: shapes.append(given[1]) or data(*given, **more)
    )
    assert replay(contents)[:2] == (0, {"7": "same"})
    assert shapes[0][0] is None
