import math
import sys

import numpy as np
import pytest

from keras_activations import ActivationWarning, Finding, Histogram, Record, sinks
from keras_activations.sinks.writer import Outlet

TAG = "activations/max/dense/output_0"


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    """The real client on a SQLite store, with its telemetry off before it is imported."""
    folder = tmp_path_factory.mktemp("mlflow")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
        patch.setenv("DO_NOT_TRACK", "true")
        patch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{folder}/mlflow.db")
        patch.chdir(folder)
        import mlflow

        yield mlflow


def log(sink, *records):
    outlet = Outlet([sink])
    for record in records:
        outlet.write(record)
    outlet.flush()


def history(mlflow, run, key):
    points = mlflow.MlflowClient().get_metric_history(run.info.run_id, key)
    return sorted((point.step, point.value) for point in points)


def test_values_reach_the_run_of_the_training_thread(mlflow):
    even = Histogram(np.array([0.0, 50.0, 100.0]), np.array([10, 10]))
    finding = Finding("dead", "dense", 1, 0.75, "75% of dense is dead")
    with mlflow.start_run() as run:
        log(
            sinks.MLflow(),
            Record("train", 0, 10.0, {TAG: 0.1, "nan": math.nan}, {"dense/output": even}),
            Record("validation", 1, 11.0, {TAG: 0.3}),
            Record("train", 1, 12.0, {TAG: 0.2}),
            Record("train", 1, 12.0, {TAG: 0.2}, findings=[finding]),
        )
    assert history(mlflow, run, TAG) == [(0, 0.1), (1, 0.2)]
    assert history(mlflow, run, f"validation/{TAG}") == [(1, 0.3)]
    assert history(mlflow, run, "findings/dead/dense") == [(1, 0.75)]
    data = mlflow.get_run(run.info.run_id).data
    assert math.isnan(data.metrics["nan"])
    assert data.tags["findings/dead/dense"] == finding.message
    names = ["min", "p01", "p25", "p50", "p75", "p99", "max"]
    quantiles = [data.metrics[f"dense/output/{name}"] for name in names]
    assert quantiles == pytest.approx([0, 1, 25, 50, 75, 99, 100])


def test_refused_names_are_changed_and_stay_apart(mlflow):
    names = [
        "a(b",
        "a)b",
        "a_b",
        "a:b",
        "/a",
        "a//b",
        "a/../b",
        "a/./b",
        "a/",
        "..a",
        "層 é",
        "a\n",
    ]
    names += ["x" * 300 + "1", "x" * 300 + "2"]
    with mlflow.start_run() as run:
        log(sinks.MLflow(), Record("train", 0, 0.0, {name: i for i, name in enumerate(names)}))
    metrics = mlflow.get_run(run.info.run_id).data.metrics
    assert sorted(metrics.values()) == list(range(len(names)))
    assert (metrics["a_b"], metrics["層 é"]) == (2, 10)


def test_a_record_beyond_the_batch_limits_arrives_whole(mlflow):
    scalars = {f"m{i}": float(i) for i in range(1100)}
    findings = [Finding("dead", f"d{i}", 0, 1.0, "long" * 3000) for i in range(101)]
    with mlflow.start_run() as run:
        log(sinks.MLflow(), Record("train", 0, 0.0, scalars, findings=findings))
    data = mlflow.get_run(run.info.run_id).data
    assert data.metrics == scalars | {f"findings/dead/d{i}": 1 for i in range(101)}
    assert sum(name.startswith("findings/") for name in data.tags) == 101


def test_a_sink_follows_the_active_run_unless_one_is_named(mlflow):
    sink = sinks.MLflow()
    with mlflow.start_run() as first:
        log(sink, Record("train", 0, 0.0, {TAG: 1.0}))
    with mlflow.start_run() as second:
        log(sink, Record("train", 0, 1.0, {TAG: 2.0}))
        log(sinks.MLflow(first.info.run_id), Record("train", 1, 2.0, {TAG: 3.0}))
    assert history(mlflow, first, TAG) == [(0, 1), (1, 3)]
    assert history(mlflow, second, TAG) == [(0, 2)]


def test_a_deleted_run_warns_with_the_count_of_lost_points(mlflow):
    with mlflow.start_run() as run:
        outlet = Outlet([sinks.MLflow()])
    mlflow.delete_run(run.info.run_id)
    for step in range(3):
        outlet.write(Record("train", step, 0.0, {TAG: 1.0}))
    with pytest.warns(ActivationWarning, match=r"(?s)MLflow\(\) failed.* lost 3 points"):
        outlet.flush()


def test_no_run_is_an_early_error(mlflow):
    with pytest.raises(RuntimeError, match=r"mlflow\.start_run"):
        Outlet([sinks.MLflow()])
    with pytest.raises(ValueError, match="Expected `run_id`"):
        sinks.MLflow(3)


def test_a_missing_client_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mlflow", None)
    with pytest.raises(ImportError, match=r"keras-activations\[mlflow\]"):
        sinks.MLflow()
