"""The inputs that benchmarks share."""

import ast
import os
from collections.abc import Callable, Iterable
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import pytest
import torch

import fastrec
from fastrec.bench.measure import growth as growth
from fastrec.data.synthetic import feed_log


def settings(pairs: Iterable[str]) -> dict[str, Any]:
    """From NAME=VALUE. A value that is no Python literal is text."""
    given: dict[str, Any] = dict(pair.split("=", 1) for pair in pairs if pair)
    for name, text in given.items():
        with suppress(ValueError, SyntaxError):
            given[name] = ast.literal_eval(text)
    return given


def data(*parts: str) -> Path:
    if "FASTREC_DATA" not in os.environ:
        pytest.skip("set FASTREC_DATA to the folder of public data (docs/quality.md)")
    return Path(os.environ["FASTREC_DATA"], *parts)


def sequences(name: str) -> Path:
    return data("sequences", f"{name}.txt.gz")


def impressions(name: str) -> tuple[fastrec.Log, dict[str, Any]]:
    """A log, and the arguments of `fit` that define its task. A number is a share of misclicks."""
    if name == "ml-1m":
        feedback = {"click": "rating >= 4", "like": "rating = 5", "dislike": "rating = 1"}
        return fastrec.read_log(data("ml-1m/ratings.parquet"), time="position", **feedback), {}
    if name == "kuairand":
        feedback = {"click": "is_click", "like": "is_like", "dislike": "is_hate"}
        log = fastrec.read_log(data("kuairand/log.parquet"), **feedback)
        return log, {"context": ["tab"], "split": "date >= 20220507"}
    feedback = {"click": "clicked", "like": "event = like", "dislike": "event = hide"}
    return fastrec.read_log(feed_log(misclicks=float(name)), **feedback), {"context": ["tab"]}


def afresh(call: Callable[..., Any], *args: Any) -> Any:
    """In a new process, whose allocator has nothing to reuse."""
    with ProcessPoolExecutor(1, get_context("spawn"), torch.set_num_threads, (2,)) as pool:
        return pool.submit(call, *args).result()
