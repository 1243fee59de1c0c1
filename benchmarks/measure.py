"""One measurement in this process, printed as JSON. `overhead.py` starts it."""

import argparse
import collections
import json
import math
import os
import random
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import Any

import keras
import own_loop
import recipes
from models import WORKLOADS, Workload

import keras_activations as ka
from keras_activations.backends.current import tensors
from keras_activations.summaries import fast

NEVER = 10**9
DEFAULT_INTERVAL = 25
SPARSE = "monitor, default interval"
ATTENTION = "monitor with attention"
LOADER, NO_KERNELS = fast.loader, fast.Loader()
NO_KERNELS.is_usable = False
OURS: dict[str, Callable[[str], list[Any]]] = {
    "control": lambda _: [],
    "not due": lambda at: [ka.ActivationMonitor(NEVER, log_dir=at)],
    SPARSE: lambda at: [ka.ActivationMonitor(log_dir=at)],
    "histograms": lambda at: [ka.ActivationHistogramCallback(log_dir=at)],
    "monitor": lambda at: [ka.ActivationMonitor(1, log_dir=at)],
    ATTENTION: lambda at: [
        ka.ActivationMonitor(1, log_dir=at, tensors=["input", "output", "attention"])
    ],
    "DataCallback": lambda _: [ka.DataCallback()],
    "NaNGuard": lambda at: [ka.NaNGuard(log_dir=at)],
    "monitor, no Numba": lambda at: [ka.ActivationMonitor(1, log_dir=at)],
    "monitor, in-graph": lambda at: [ka.ActivationMonitor(1, log_dir=at)],
}
RECIPES = {
    "backend's recipe": recipes.OF_BACKEND[keras.backend.backend()],
    "second forward pass": recipes.second_forward_pass,
}


# These have no goal and are slow, so they get a third of the rounds.
FOR_COMPARISON = {"NaNGuard", "monitor, in-graph", *RECIPES}


class Stopwatch(keras.callbacks.Callback):
    """From the first batch until the logs are written. Last in the list, it delays no dispatch."""

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if batch == 0:
            self.start = time.perf_counter()

    def on_train_end(self, logs: Any = None) -> None:
        self.seconds = time.perf_counter() - self.start


def seconds_per_step(work: Workload, model: keras.Model, data: Any, callbacks: list[Any]) -> float:
    watch = Stopwatch()
    model.fit(*data, work.batch_size, verbose=0, shuffle=False, callbacks=[*callbacks, watch])
    return watch.seconds * work.batch_size / len(data[0])


def step_times(work: Workload, names: list[str], rounds: int, folder: str) -> dict[str, Any]:
    model = work.model()

    def ours(name: str, steps: int | None = None) -> Callable[[], float]:
        data, callbacks = work.data(steps), our_callbacks(name, folder)

        def run() -> float:
            choose_path(name)
            return seconds_per_step(work, model, data, callbacks)

        return run

    def recipe(name: str) -> Callable[[], float]:
        own, short = work.model(), work.data(max(work.steps // 2, 2))  # they are slow
        callbacks = RECIPES[name](own, short[0][: work.batch_size], folder)
        return lambda: seconds_per_step(work, own, short, callbacks)

    usual = {n: ours(n) if n in OURS else recipe(n) for n in names if n != SPARSE}
    plain, ratios = between_plain_fits(ours("control"), usual, rounds)
    if SPARSE in names:  # a fit must be whole intervals long to hold its fair share of due steps
        steps = math.ceil(work.steps / DEFAULT_INTERVAL) * DEFAULT_INTERVAL
        sparse = {SPARSE: ours(SPARSE, steps)}
        ratios |= between_plain_fits(ours("control", steps), sparse, rounds)[1]
    return {"plain step, ms": 1000 * plain, **{name: ratios[name] for name in names}}


def between_plain_fits(
    plain: Callable[[], float], runs: dict[str, Callable[[], float]], rounds: int
) -> tuple[float, dict[str, float]]:
    """The plain time, and each run's ratio to its two neighbours: the machine's speed drifts."""
    for run in (plain, *runs.values()):
        run()  # compiles
    plains, ratios = [plain()], collections.defaultdict(list)
    for number in range(rounds):
        names = [name for name in runs if name not in FOR_COMPARISON or number % 3 == 0]
        for name in random.sample(names, len(names)):
            seconds = runs[name]()
            plains.append(plain())
            ratios[name].append(seconds / statistics.mean(plains[-2:]))
    return statistics.median(plains), {name: statistics.median(ratios[name]) for name in runs}


def own_loop_times(rounds: int, folder: str) -> dict[str, float]:
    """Of the step in Keras' guides, which is so short that any overhead shows."""
    runs = {name: own_loop.timer(name, folder) for name in ("control", "not due")}
    plain, ratios = between_plain_fits(own_loop.timer("control", folder), runs, rounds)
    return {"plain step, ms": 1000 * plain, **ratios}


def our_callbacks(name: str, folder: str) -> list[Any]:
    return OURS[name](tempfile.mkdtemp(dir=folder))


def choose_path(name: str) -> None:
    os.environ["KERAS_ACTIVATIONS_IN_GRAPH"] = str(int("in-graph" in name))
    fast.loader = (lambda: NO_KERNELS) if "no Numba" in name else LOADER


def start_up(work: Workload, name: str, folder: str, as_gpu: bool) -> dict[str, float]:
    """Seconds for a fit of one step, and peak memory after a few more."""
    model, data = work.model(), work.data(1)
    if as_gpu:  # where Keras turns XLA on for TensorFlow too
        model.jit_compile = keras.backend.backend() != "torch"
        type(tensors).on_cpu = lambda self: False
    choose_path(name)
    start = time.perf_counter()
    callbacks = our_callbacks(name, folder)
    seconds_per_step(work, model, data, callbacks)
    seconds = time.perf_counter() - start
    seconds_per_step(work, model, work.data(), callbacks)
    return {"seconds": seconds, "memory": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=[*WORKLOADS, "own-loop"])
    parser.add_argument("--variants", nargs="+", choices=[*OURS, *RECIPES])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--steps", type=int, help="in each fit")
    parser.add_argument("--start-up", action="store_true")
    parser.add_argument("--as-gpu", action="store_true", help="start up with the code for GPUs")
    options = parser.parse_args()
    work = WORKLOADS.get(options.workload, WORKLOADS["mlp"])
    work = work._replace(steps=options.steps or work.steps)
    has_attention = options.workload == "transformer"
    options.variants = options.variants or [
        name for name in (*OURS, *RECIPES) if name != ATTENTION or has_attention
    ]
    if not options.start_up:
        fast.compiled()
    with tempfile.TemporaryDirectory() as folder:
        if options.workload == "own-loop":
            print(json.dumps(own_loop_times(options.rounds, folder)))
        elif options.start_up:
            print(json.dumps(start_up(work, options.variants[0], folder, options.as_gpu)))
        else:
            print(json.dumps(step_times(work, options.variants, options.rounds, folder)))


if __name__ == "__main__":
    main()
