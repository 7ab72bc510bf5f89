"""The commands that ask a run. Data goes to standard output, and all else to standard error."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import fastrec
from fastrec.cli.options import (
    Candidate,
    Column,
    Context,
    Device,
    Encoding,
    Exclude,
    History,
    IdFile,
    K,
    Out,
    Overwrite,
    Run,
    Seen,
    Separator,
    TimeFormat,
    as_pairs,
)


def evaluate(
    run: Run,
    log: Annotated[str | None, Argument(help="A newer export, whole or only its new rows.")] = None,
    k: Annotated[list[int] | None, Option("--k", "-k", help="May be repeated.  [default: 10]")] = None,
    negatives: Annotated[int | None, Option(help="Rank among this many sampled items, not all.")] = None,
    exclude_seen: Seen = None,
    source: Annotated[str, Option(help="'popular' for the popularity baseline.")] = "model",
    sample: Annotated[int | None, Option(help="Score only so many users.")] = None,
    user: Column = None,
    item: Column = None,
    time: Column = None,
    sep: Separator = None,
    time_format: TimeFormat = None,
    encoding: Encoding = None,
    device: Device = None,
) -> None:
    """Print a run's metrics and its baselines', on its test events or on a newer log."""
    options: dict[str, Any] = {"exclude_seen": exclude_seen, "source": source, "log": log, "sample": sample}
    options |= {"user": user, "item": item, "time": time}
    rec = fastrec.load(run, device)
    metrics = rec.evaluate(k or 10, negatives, sep=sep, time_format=time_format, encoding=encoding, **options)
    show_metrics(metrics, rec.settings.model if source == "model" else source)


def recommend(
    run: Run,
    user: Annotated[
        list[str] | None, Option(help="A user's id; may be repeated.  [default: all users]")
    ] = None,
    users_file: IdFile = None,
    history: History = None,
    k: K = 10,
    exclude_seen: Seen = None,
    candidate: Candidate = None,
    candidates_file: IdFile = None,
    exclude: Exclude = None,
    exclude_file: IdFile = None,
    context: Context = None,
    out: Out = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Print or save the best items for users."""
    unknown = fastrec.load(run, device).recommend_to(
        out or sys.stdout,
        _ids(user, users_file),
        histories={"history": history} if history else None,
        k=k,
        exclude_seen=exclude_seen,
        candidates=_ids(candidate, candidates_file),
        exclude=_ids(exclude, exclude_file),
        context=as_pairs("--context", context),
        overwrite=overwrite,
    )
    _count(unknown)


def similar(
    run: Run,
    item: Annotated[list[str] | None, Option(help="An item's id; may be repeated.  [default: all]")] = None,
    items_file: IdFile = None,
    k: Annotated[int, Option("--k", "-k", help="Items for each item.")] = 10,
    candidate: Candidate = None,
    candidates_file: IdFile = None,
    exclude: Exclude = None,
    exclude_file: IdFile = None,
    out: Out = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Print or save the items that are most like others."""
    from fastrec.recommender.output import writer

    write, rec = writer(out or sys.stdout, overwrite), fastrec.load(run, device)
    lists = {"candidates": _ids(candidate, candidates_file), "exclude": _ids(exclude, exclude_file)}
    write([frame := rec.similar(_ids(item, items_file), k=k, **lists)])
    _count(frame.attrs)


def predict(
    run: Run,
    rows: Annotated[str, Argument(help="A file of users, items, context and perhaps times.")],
    events: Annotated[str | None, Option(help="A file of newer feedback, in the log's form.")] = None,
    sep: Separator = None,
    time_format: TimeFormat = None,
    encoding: Encoding = None,
    out: Out = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Print or save the rows, each with the probability of a click."""
    from fastrec.recommender.output import writer

    write, rec = writer(out or sys.stdout, overwrite), fastrec.load(run, device)
    table = fastrec.read_table(rows, sep, encoding=encoding)
    newer = None if events is None else fastrec.read_table(events, sep, encoding=encoding)
    if "probability" in table:
        raise ValueError(f"{rows} has a column named probability already")
    write([table.assign(probability=rec.predict(table, newer, time_format=time_format))])
    _count(rec.count_unknown(table, time_format=time_format))


def explain(
    run: Run,
    user: Annotated[str | None, Option(help="A user's id.  [default: the average over users]")] = None,
    history: History = None,
    item: Annotated[str | None, Option(help="dumn, acf: the candidate.  [dumn's default: the best]")] = None,
    context: Context = None,
    out: Annotated[Path | None, Option(help="Draw the weights in this .png, .svg or .pdf file.")] = None,
    components: Annotated[Path | None, Option(help="acf: the components file, if it has moved.")] = None,
    media: Annotated[Path | None, Option(help="acf: the pictures or videos, if they have moved.")] = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Print a model's attention weights as CSV, and draw them."""
    from fastrec.recommender.output import writer

    options: dict[str, Any] = {"item": item, "context": as_pairs("--context", context), "out": out}
    options |= {"components": components, "media": media}
    rec = fastrec.load(run, device)
    writer(sys.stdout, False)([rec.explain(user, history=history or None, overwrite=overwrite, **options)])


def show_metrics(metrics: dict[str, float], model: str) -> None:
    """A table for people, and JSON for programs."""
    from fastrec.recommender.results import summary

    if metrics:
        print(summary(metrics, model), file=sys.stderr)
    print(json.dumps(metrics))


def _ids(ids: list[str] | None, file: Path | None) -> list[Any] | None:
    return [*(ids or []), file] if file else ids or None


def _count(unknown: dict[Any, int]) -> None:
    if any(unknown.values()):
        print(", ".join(f"{name.replace('_', ' ')}: {n:,}" for name, n in unknown.items()), file=sys.stderr)
