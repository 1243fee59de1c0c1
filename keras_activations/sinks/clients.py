"""What the sinks for experiment trackers have in common."""

import importlib
from typing import Any


def import_client(name: str) -> Any:
    """The client library, which has an extra of the same name."""
    try:
        return importlib.import_module(name)
    except ModuleNotFoundError as error:
        if error.name != name:
            raise
        raise ModuleNotFoundError(
            f"This sink needs the `{name}` package, which is not installed. Install the extra "
            f"`keras-activations[{name}]`, or run `pip install {name}`.",
            name=name,
        ) from error


def series_name(phase: str, tag: str) -> str:
    """A tracker's run holds all phases, so the name has to tell them apart."""
    return tag if phase == "train" else f"{phase}/{tag}"
