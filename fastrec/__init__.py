"""Attention-based recommenders for PyTorch on hand-written kernels."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fastrec import nn, ops
    from fastrec.data.log import Log
    from fastrec.nn import accelerate
    from fastrec.ops.dispatch import backend
    from fastrec.reading.log import read_log
    from fastrec.reading.summary import inspect
    from fastrec.reading.table import read_table
    from fastrec.recommender import Recommender, fit, load
    from fastrec.recommender.embedding import embed, write_components

__version__ = "0.1.0"
__all__ = [
    "Log",
    "Recommender",
    "accelerate",
    "backend",
    "embed",
    "fit",
    "inspect",
    "load",
    "nn",
    "ops",
    "read_log",
    "read_table",
    "write_components",
]

# Names are imported on first use, so that a user of the ops never loads DuckDB or pandas.
_HOMES = {
    "Log": "data.log",
    "read_log": "reading.log",
    "read_table": "reading.table",
    "inspect": "reading.summary",
    "accelerate": "nn",
    "backend": "ops.dispatch",
    "Recommender": "recommender",
    "fit": "recommender",
    "load": "recommender",
    "embed": "recommender.embedding",
    "write_components": "recommender.embedding",
}


def __getattr__(name: str) -> Any:
    if name in _HOMES:
        return getattr(importlib.import_module(f"fastrec.{_HOMES[name]}"), name)
    if name in __all__:
        return importlib.import_module(f"fastrec.{name}")
    raise AttributeError(f"module 'fastrec' has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
