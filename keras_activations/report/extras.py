"""Packages that only some ways of reading a log need."""

import importlib
from typing import Any


def import_extra(module: str, needed_by: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"{needed_by} needs {module.partition('.')[0]}, which comes with the `report` extra: "
            'pip install "keras-activations[report]"'
        ) from error
