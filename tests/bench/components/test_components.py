import json

import pytest
import torch

import truestep
from truestep import cli
from truestep.bench.components import embedding, training
from truestep.bench.measure import harness
from truestep.bench.suites import embedding as suite
from truestep.bench.suites import logged, lookups, models, programs
from truestep.bench.suites import training as tracking
from truestep.impl.embedding import TableBatchedEmbedding
from truestep.impl.static import execution
from truestep.impl.training import aggregates
from truestep.verify.embedding import fbgemm


@pytest.fixture(autouse=True)
def _small(monkeypatch):
    for module in (lookups, embedding):
        for name, value in {"TABLES": 2, "ROWS": 500, "BATCH": 64}.items():
            monkeypatch.setattr(module, name, value)
    monkeypatch.setattr(lookups, "DIMS", (8,))
    monkeypatch.setattr(fbgemm, "installed", lambda: False)
    monkeypatch.setattr(harness, "CAREFUL", harness.Effort(0, 1))
    lookups.batches.cache_clear()
    yield
    lookups.batches.cache_clear()


def bench(target, folder):
    status = cli.main(["bench", target, "--threads", "1", "--out", str(folder)])
    return status, json.loads((folder / "bench.json").read_text())["part_timings"]


def test_embeddings_are_timed_beside_torch_and_reach_the_reports(tmp_path, capsys):
    status, rows = bench("truestep.impl.embedding", tmp_path)
    assert (status, len(rows), {row["verdict"] for row in rows}) == (0, 10, {"pass"})
    ours, theirs = rows[:2]
    assert (ours["baseline"], ours["speedup"]) == ("torch", theirs["seconds"] / ours["seconds"])
    assert "rowwise_adagrad, dim 8, zipf" in capsys.readouterr().out
    assert "rowwise_adagrad, dim 8, zipf" in (tmp_path / "bench.html").read_text()
    assert len(truestep.read_results(tmp_path / "bench.json")) == 10


def test_a_wrong_embedding_gets_no_time(tmp_path, monkeypatch):
    def hasty(tables, optimizer, lr, **options):
        return TableBatchedEmbedding(tables, optimizer, lr * 1.001, **options)

    monkeypatch.setattr(embedding, "TableBatchedEmbedding", hasty)
    status, rows = bench("truestep.impl.embedding", tmp_path)
    assert status == 1
    assert {(row["verdict"], row["seconds"]) for row in rows if row["counts"]} == {("fault", None)}


def test_asv_steps_one_module_however_often_it_sets_up():
    case, cases = ("adagrad", 8, "zipf", "cpu"), suite.Embedding()
    cases.setup(*case)
    first = cases.step
    cases.time_step(*case)
    cases.setup(*case)
    assert cases.step is first
    suite._steady.cache_clear()


def test_programs_are_timed_beside_eager_autograd_unless_wrong(tmp_path, monkeypatch):
    monkeypatch.setattr(models, "MODELS", {"tiny MLP": models.MODELS["tiny MLP"]})
    status, rows = bench("truestep.impl.static", tmp_path)
    assert (status, [(row["contender"], row["baseline"]) for row in rows]) == (
        0,
        [("truestep", "eager"), ("eager", "eager")],
    )
    monkeypatch.setitem(execution._BINDINGS, torch.ops.aten.relu.default, torch.abs)
    status, rows = bench("truestep.impl.static", tmp_path)
    assert (status, rows[0]["seconds"]) == (1, None)


def test_the_asv_cases_of_programs_run():
    run, build = programs.Run(), programs.Build()
    run.setup("tiny MLP")
    run.time_forward_and_backward("tiny MLP")
    build.setup(4)
    build.time_record_and_differentiate(4)
    assert len(run.step()) == 9


def test_tracking_is_timed_beside_lightning_unless_its_rows_are_wrong(tmp_path, monkeypatch):
    pytest.importorskip("lightning")
    monkeypatch.setattr(training, "STEPS", 100)
    status, rows = bench("truestep.impl.training", tmp_path)
    assert (status, [(row["verdict"], row["baseline"]) for row in rows]) == (0, [("pass", "lightning")] * 3)
    monkeypatch.setattr(aggregates.Aggregate, "value", lambda self: 1.5)
    status, rows = bench("truestep.impl.training", tmp_path)
    assert (status, [row["verdict"] for row in rows]) == (1, ["fault", "fault", "pass"])


def test_the_asv_cases_of_tracking_take_the_steps_that_they_name(monkeypatch):
    steps = []
    monkeypatch.setattr(logged, "log_three", steps.append)
    tracking.Tracked().setup("by hand")
    tracking.Tracked().time_2000_steps("by hand")
    tracking.Memory().setup(30)
    tracking.Memory().peakmem_steps(30)
    assert len(steps) == 2031
