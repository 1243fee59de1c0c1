"""A real TensorBoard on loopback shows what we write, beside Keras' own callback."""

import contextlib
import re
import subprocess
import sys

import keras
from browser import chromium_page
from fitting import fit, mlp, normal

import keras_activations as ka


@contextlib.contextmanager
def tensorboard(log_dir):
    command = [sys.executable, "-m", "tensorboard.main", "--host=127.0.0.1", "--port=0"]
    options = [f"--logdir={log_dir}", "--reload_interval=1"]
    with subprocess.Popen([*command, *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            lines = (re.search(r"http://127\.0\.0\.1:\d+", line) for line in server.stderr)
            yield next(filter(None, lines))[0]
        finally:
            server.terminate()


def open_tab(page, address, tab, *ready):
    """TensorBoard starts serving before it has read the logs."""
    for attempt in range(1, 9):
        page.goto("about:blank")
        page.goto(f"{address}/#{tab}")
        with contextlib.suppress(Exception):
            for locator in ready:
                locator.first.wait_for(state="attached", timeout=4000 * attempt)
            return
    raise AssertionError(f"{ready} never appeared in the {tab} tab")


def test_histograms_charts_and_findings(tmp_path):
    model, x, y = mlp(), normal(600, 4), normal(600, 1)
    model.layers[0].bias.assign([-100, -100, -100, -100, 0])
    ours = ka.ActivationMonitor(1, log_dir=tmp_path)
    theirs = keras.callbacks.TensorBoard(tmp_path, histogram_freq=1)
    fit(model, x, y, ours, theirs, batch_size=200, epochs=3, validation_data=(x, y))

    with chromium_page(1400, 1400) as page, tensorboard(tmp_path) as address:
        cards, steps_shown = page.locator("tf-histogram-loader"), []
        for tag, run, steps in [
            ("hidden/output", "activations/train", 9),
            ("hidden/output", "activations/validation", 3),
            ("kernel", "train", 3),
        ]:
            card = cards.filter(has_text=tag).filter(has=page.get_by_text(run, exact=True)).first
            steps_shown.append((card.locator("path.outline"), steps))
        last_steps = (lines.nth(steps - 1) for lines, steps in steps_shown)
        open_tab(page, address, "histograms&tagFilter=.", *last_steps)
        assert [lines.count() for lines, _ in steps_shown] == [9, 3, 3]

        chart = page.locator("tf-custom-scalar-multi-line-chart-card").filter(has_text="l2_norm")
        open_tab(page, address, "custom_scalars", chart)
        page.wait_for_function(
            "card => card._seriesNames.length == 4", arg=chart.first.element_handle()
        )
        assert set(chart.first.evaluate("card => card._seriesNames")) == {
            f"activations/l2_norm/{path}/output_0 (activations/{phase})"
            for path in ("hidden", "head")
            for phase in ("train", "validation")
        }

        open_tab(page, address, "text", text := page.locator("tf-markdown-view p"))
        assert text.first.inner_text() == ours.findings[0].message
