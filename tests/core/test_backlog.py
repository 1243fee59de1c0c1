"""Steps wait to be read in a row, but never many, and never once somebody needs them."""

import threading
import time

import pytest

from keras_activations import backlog


@pytest.fixture
def steps(monkeypatch):
    monkeypatch.setattr(backlog, "NAP_SECONDS", 60)
    monkeypatch.setattr(backlog, "MOST_SECONDS", 600)
    steps = backlog.Backlog()
    steps.add(lambda: None, 0)  # which shows that reading is quick
    steps.wait()
    yield steps
    backlog.catch_up()


@pytest.mark.parametrize("needs_them", [backlog.Backlog.wait, lambda _: backlog.catch_up(30)])
def test_steps_gather_until_they_are_needed(steps, needs_them):
    read = []
    for step in range(3):
        steps.add(lambda step=step: read.append(step), 0)
    assert read == []
    needs_them(steps)
    assert read == [0, 1, 2]


def test_a_step_is_read_though_no_other_follows(steps, monkeypatch):
    monkeypatch.setattr(backlog, "NAP_SECONDS", 0.01)
    steps.add((read := threading.Event()).set, 0)
    assert read.wait(30)


def test_a_large_step_is_read_at_once(steps):
    steps.add((read := threading.Event()).set, backlog.MOST_BYTES // 2)
    assert read.wait(30)


@pytest.mark.parametrize("size, most", [(0, 16), (backlog.MOST_BYTES // 3, 3), (20 << 20, 1)])
def test_training_waits_for_a_reader_that_falls_behind(steps, size, most):
    assert_room_for(most, steps, size)


def test_few_steps_wait_until_reading_has_proved_quick(steps):
    assert_room_for(2, backlog.Backlog(), 0)


def test_few_slow_steps_wait_though_a_quick_loss_has_followed(steps, monkeypatch):
    monkeypatch.setattr(backlog, "MOST_SECONDS", 0.01)
    steps.add(lambda: time.sleep(0.01), 0)
    steps.add(lambda: None, 0)
    steps.wait()
    assert_room_for(2, steps, 0)


def assert_room_for(most, steps, size):
    go_on, added, ahead = threading.Event(), threading.Semaphore(0), []

    def train():
        for _ in range(most + 1):
            steps.add(go_on.wait, size)
            ahead.append(not go_on.is_set())
            added.release()

    (training := threading.Thread(target=train)).start()
    for _ in range(most):
        added.acquire(timeout=30)
    training.join(0.05)
    go_on.set()
    training.join()
    assert ahead == [True] * most + [False]
