"""Several devices and processes must log what one device would, once."""

import pickle
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from fitting import assert_describes, mlp_gradients, mlp_values, statistics_of
from reference import assert_statistics
from system.distributed_worker import BATCH, RATE, SETUPS, WEIGHTS, X, Y


def run_workers(setup, folder, *flags):
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        ports = [str(server.getsockname()[1]) for server in (a, b)]
    command = [sys.executable, Path(__file__).with_name("distributed_worker.py"), setup]
    logs = [folder / f"{rank}.log" for rank in range(SETUPS[setup][1])]
    workers = []
    try:
        for rank, log in enumerate(logs):
            with log.open("w") as output:
                arguments = [*command, str(rank), *ports, folder, *flags]
                workers.append(subprocess.Popen(arguments, stdout=output, stderr=output))
        return [worker.wait(timeout=240) for worker in workers], "".join(map(Path.read_text, logs))
    finally:
        for worker in workers:
            worker.kill()


@pytest.mark.parametrize("setup", SETUPS)
def test_the_global_batch_is_logged_once(setup, tmp_path):
    codes, output = run_workers(setup, tmp_path)
    assert not any(codes), output
    assert "ActivationWarning" not in output
    results = [pickle.loads(path.read_bytes()) for path in sorted(tmp_path.glob("*.pickle"))]
    records, batches, from_metric, findings = zip(*results, strict=True)
    *train, validation = records[0]
    assert not any(records[1:])
    assert len(list(tmp_path.glob("activations/train/*"))) == 1

    rows = 17 if setup == "mirrored" else 16
    assert [record.step for record in train] == list(range(-(-rows // BATCH)))
    weights = WEIGHTS
    for step, record in enumerate(train):
        x, y = X[:rows][step * BATCH :][:BATCH], Y[:rows][step * BATCH :][:BATCH]
        hidden, head = mlp_values(weights, x)
        assert_describes(record.histograms["hidden/output"], hidden)
        assert_statistics(statistics_of(record, "hidden/output_0"), hidden, tolerance=1e-4)
        own = [process[step] for process in batches]
        np.testing.assert_array_equal(np.concatenate([batch.x for batch in own]), x)
        np.testing.assert_array_equal(np.concatenate([batch.y_true for batch in own]), y)
        found = np.concatenate([batch.outputs["hidden"] for batch in own])
        np.testing.assert_allclose(found, hidden, atol=1e-5)
        for source in (own, [process[step] for process in from_metric]):
            np.testing.assert_allclose(np.concatenate([b.y_pred for b in source]), head, atol=1e-4)
        if len(x) == BATCH:  # Keras weighs an uneven batch's replicas otherwise than one device
            gradients = mlp_gradients(weights, x, y)
            for tag, values in gradients.items():
                assert_describes(record.histograms[tag], values, tolerance=1e-4)
            names = [f"{path}/{w}_grad" for path in ("hidden", "head") for w in ("kernel", "bias")]
            weights = [w - RATE * gradients[name] for w, name in zip(weights, names, strict=True)]
    assert_statistics(statistics_of(validation, "hidden/input_0"), X[:rows])
    assert {(finding.path, finding.step) for finding in findings} == {("<input>", 1)}


def test_keras_alone_cannot_train_on_several_tensorflow_workers(tmp_path):
    """Once this fails, drop `repair_multi_worker_training` and the limit in the docs."""
    codes, output = run_workers("multi_worker", tmp_path, "--keras-alone")
    assert all(codes) and "Attempt to convert a value (PerReplica" in output
