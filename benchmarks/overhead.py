"""What watching costs, as ratios over the plain step. Run `make benchmark` on a quiet machine."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path

BACKENDS = ["tensorflow", "jax", "torch"]
PARTS = ["mlp", "cnn", "normalized-cnn", "transformer", "resnet50", "deep-narrow"]
PARTS += ["own-loop", "start-up", "scaling"]
# A fit of the deep network is too short for the default interval, and each variant compiles slowly.
DEEP_VARIANTS = ["control", "not due", "histograms", "monitor", "DataCallback"]
DEEP_VARIANTS += ["backend's recipe", "second forward pass"]

Table = dict[str, dict[str, float]]  # by backend, then by row


def measure(backend: str, *arguments: str, script: str = "measure.py") -> dict[str, float]:
    command = [sys.executable, str(Path(__file__).with_name(script)), *arguments]
    environment = {**os.environ, "KERAS_BACKEND": backend}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    return json.loads(done.stdout.splitlines()[-1])


def start_up(backend: str) -> dict[str, float]:
    subprocess.run([sys.executable, "-m", "keras_activations.summaries.fast"], check=True)

    def run(*arguments: str) -> dict[str, float]:
        return measure(backend, "resnet50", "--start-up", "--variants", *arguments)

    plain = run("control")
    pairs = {
        "": (plain, run("monitor")),
        ", no Numba": (plain, run("monitor, no Numba")),
        ", in-graph": (plain, run("monitor, in-graph")),
        ", code for GPUs": (run("control", "--as-gpu"), run("monitor", "--as-gpu")),
    }
    rows = {"plain first step, s": plain["seconds"]}
    rows["plain peak memory, GiB"] = plain["memory"] / 2**20
    for row, figure in (("first logged step", "seconds"), ("peak memory", "memory")):
        rows |= {row + way: ours[figure] / own[figure] for way, (own, ours) in pairs.items()}
    return rows


def scaling(backend: str, rounds: str) -> dict[str, float]:
    """If the ratio holds as the plain step grows, our time grows no faster than the work."""
    rows = {}
    for workload in ("base", "10x-layers", "10x-values"):
        found = measure(backend, workload, "--rounds", rounds, "--variants", "monitor")
        rows |= {f"{workload}: {row}": value for row, value in found.items()}
    return rows


def run_part(part: str, backend: str, rounds: int, variants: list[str]) -> dict[str, float]:
    if part == "start-up":
        return start_up(backend)
    if part == "scaling":
        return scaling(backend, str(rounds))
    if part == "resnet50":
        rounds, variants = min(rounds, 7), variants or DEEP_VARIANTS
    if part == "deep-narrow":
        rounds = min(rounds, 5)
        variants = variants or ["control", "monitor, default interval", "histograms", "monitor"]
    chosen = ["--variants", *variants] if variants else []
    return measure(backend, part, "--rounds", str(rounds), *chosen)


def show(title: str, table: Table) -> None:
    print(f"| {title} | {' | '.join(table)} |\n|{' --- |' * (len(table) + 1)}")
    for row in next(iter(table.values())):
        print(f"| {row} | {' | '.join(f'{column[row]:.2f}' for column in table.values())} |")
    print(flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backends", nargs="+", choices=BACKENDS, default=BACKENDS)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--variants", nargs="+", default=[], help="rows of the step-time tables")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    for part in options.parts:
        table = {}
        for backend in options.backends:
            print(f"measuring {part} on {backend}", file=sys.stderr)
            table[backend] = run_part(part, backend, options.rounds, options.variants)
        show(part, table)


if __name__ == "__main__":
    main()
