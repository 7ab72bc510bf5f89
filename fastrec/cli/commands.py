"""The commands that make something. Data goes to standard output, and all else to standard error."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import Field, fields
from functools import partial
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

import fastrec
from fastrec.cli.options import (
    Column,
    Device,
    Encoding,
    Events,
    Feedback,
    MemoryLimit,
    NoTime,
    Overwrite,
    Run,
    Scratch,
    Separator,
    Table,
    TimeFormat,
    as_pairs,
)
from fastrec.cli.serving import show_metrics
from fastrec.defaults import BACKBONE, FRAMES, WIDTH, suggest, suggest_acf, suggest_dumn
from fastrec.settings import MODELS, Settings


def _default(setting: Field[Any], model: str) -> Any:
    sasrec = suggest(1, 1, 1, 1, True)
    suggested = {"sasrec": sasrec, "dumn": suggest_dumn(1, 1, True), "acf": suggest_acf(1, 1, 1)}
    if setting.name in suggested.get(model, sasrec):
        return "from the log"
    return MODELS[model].get(setting.name, setting.default)


def _help(setting: Field[Any]) -> str:
    about, models = setting.metadata, setting.metadata["of"]
    defaults = {_default(setting, model) for model in models}
    default = "by model" if len(defaults) > 1 else defaults.pop()
    choices = "" if isinstance(setting.default, bool) else " | ".join(about["choices"])
    only = "" if len(models) == len(MODELS) else f"{', '.join(models)}: "
    return f"{only}{about['help']}  {choices}  [default: {default}]"


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replaces `**settings` by an option for each field of Settings."""
    *own, _ = signature(command).parameters.values()
    for setting in fields(Settings):
        kind = str if setting.default is None else type(setting.default)
        annotation = Annotated[kind | None, Option(help=_help(setting))]  # type: ignore[valid-type]
        own.append(Parameter(setting.name, own[0].KEYWORD_ONLY, default=None, annotation=annotation))
        command.__annotations__[setting.name] = annotation
    command.__signature__ = Signature(own)  # type: ignore[attr-defined]
    return command


def inspect(
    log: Events, user: Column = None, item: Column = None, time: Column = None, no_time: NoTime = False,
    sep: Separator = None, time_format: TimeFormat = None, encoding: Encoding = None,
    click: Feedback = None, like: Feedback = None, dislike: Feedback = None,
    memory_limit: MemoryLimit = None, scratch: Scratch = None,
) -> None:  # fmt: skip
    """Show how a log is read, and what is in it."""
    columns = {"user": user, "item": item, "time": False if no_time else time}
    text = {"sep": sep, "time_format": time_format, "encoding": encoding}
    room = {"memory_limit": memory_limit, "scratch": scratch}
    print(fastrec.inspect(log, **columns, **text, **room, click=click, like=like, dislike=dislike))


@_with_settings
def train(
    log: Events,
    out: Annotated[Path, Option(help="The folder for the run.")],
    start: Annotated[
        Path | None,
        Option(
            "--start",
            "--from",
            help="A run to train further from. LOG is then a newer export, whole or in part.",
        ),
    ] = None,
    preset: Annotated[str | None, Option(help="'paper' for the settings of the model's paper.")] = None,
    user: Column = None,
    item: Column = None,
    time: Column = None,
    no_time: NoTime = False,
    sep: Separator = None,
    time_format: TimeFormat = None,
    encoding: Encoding = None,
    click: Feedback = None,
    like: Feedback = None,
    dislike: Feedback = None,
    memory_limit: MemoryLimit = None,
    scratch: Scratch = None,
    users: Table = None,
    items: Annotated[str | None, Option(help="sasrec, dumn: a file of item ids and their features.")] = None,
    context: Annotated[
        list[str] | None, Option(help="dumn: a column of the log that is known beforehand; may be repeated.")
    ] = None,
    types: Annotated[
        list[str] | None, Option("--type", help="COLUMN=category|number|list|vector|ignore; may be repeated.")
    ] = None,
    components: Annotated[Path | None, Option(help="acf: a file written by `fastrec embed`.")] = None,
    titles: Annotated[str | None, Option(help="A file of item ids and titles, for the run's report.")] = None,
    device: Device = None,
    overwrite: Overwrite = False,
    resume: Annotated[bool, Option("--resume", help="Go on from the checkpoint at --out, if any.")] = False,
    checkpoint_every: Annotated[
        float | None, Option(help="Seconds.  [default: about 2% of the time]")
    ] = None,
    accumulate: Annotated[int, Option(help="Work each batch out in this many pieces.")] = 1,
    precision: Annotated[
        str | None, Option(help="float32 | bfloat16  [default: by model and device]")
    ] = None,
    **settings: Any,
) -> None:
    """Train a model on a log, save the run, and print its test metrics."""
    from fastrec.recommender.further import read_newer

    given = {name: value for name, value in settings.items() if value is not None}
    if given.get("split", "").lower() == "none":
        given["split"] = None
    with suppress(KeyError, TypeError, ValueError):
        given["split"] = float(given["split"])
    for name, table in ("users", users), ("items", items), ("titles", titles):
        given[name] = table and fastrec.read_table(table, encoding=encoding)
    given |= {"context": context or None, "types": as_pairs("--type", types), "components": components}
    read: Any = fastrec.read_log if start is None else partial(read_newer, start)
    events = read(
        log, user=user, item=item, time=False if no_time else time, sep=sep,
        click=click, like=like, dislike=dislike, time_format=time_format, encoding=encoding,
        memory_limit=memory_limit, scratch=scratch,
    )  # fmt: skip
    if speaks := os.environ.get("RANK", "0") == "0":  # of torchrun's processes, one
        print(events, file=sys.stderr)
    given |= {"start": start, "resume": resume, "checkpoint_every": checkpoint_every}
    given |= {"accumulate": accumulate, "precision": precision}
    try:
        rec = fastrec.fit(events, out=out, preset=preset, device=device, overwrite=overwrite, **given)
    except (KeyboardInterrupt, SystemExit) as error:
        if speaks:
            print("fastrec: interrupted", *getattr(error, "__notes__", []), sep="; ", file=sys.stderr)
        raise
    if not speaks:
        return
    if rec.log.num_events < events.num_events:
        print(f"used {rec.log}", file=sys.stderr)
    print(f"saved {out}", file=sys.stderr)
    show_metrics(rec.metrics, rec.settings.model)
    if rec.metrics and not rec.settings.refit:
        print(
            "to serve a model that has also learned the held-out events, add --refit --resume",
            file=sys.stderr,
        )


def embed(
    media: Annotated[Path, Argument(help="A folder or zip of pictures and videos, named by item id.")],
    out: Annotated[Path, Option(help="The components file, such as posters.safetensors.")],
    backbone: Annotated[str, Option(help="A timm model, or local-dir:FOLDER.")] = BACKBONE,
    width: Annotated[int, Option(help="Principal components to keep; 0 for the backbone's width.")] = WIDTH,
    frames: Annotated[int, Option(help="The most frames of a video.")] = FRAMES,
    device: Device = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn pictures and videos into components for `train --model acf`."""
    options: dict[str, Any] = {"backbone": backbone, "width": width, "frames": frames}
    for name, reason in fastrec.embed(media, out, device=device, overwrite=overwrite, **options).items():
        print(f"could not read {name!r}: {reason}", file=sys.stderr)
    print(f"saved {out}", file=sys.stderr)


def export(
    run: Run,
    out: Annotated[Path, Option(help="A .onnx file. The item ids go beside it, as .items.json.")],
    overwrite: Overwrite = False,
) -> None:
    """Write a SASRec run as an ONNX graph."""
    fastrec.load(run, "cpu").export(out, overwrite=overwrite)


def demo(device: Device = None) -> None:
    """Train on a generated log, and compare the model with popularity."""
    from fastrec.cli.demo import show

    show(device)


def bench(
    op: Annotated[
        str | None, Argument(help="An op, a layer or a job such as train.  [default: a quick run of all]")
    ] = None,
    shape: Annotated[list[str] | None, Option(help="Sizes such as 128x200x1x64; may be repeated.")] = None,
    options: Annotated[
        list[str] | None, Option("--set", help="An option such as dropout=0.1; may be repeated.")
    ] = None,
    dtype: Annotated[str, Option(help="float32, bfloat16 or float16.")] = "float32",
    device: Device = None,
    threads: Annotated[int | None, Option(help="CPU threads.  [default: torch's]")] = None,
    compiled: Annotated[
        bool | None, Option("--compile/--no-compile", help="Also time torch.compile.  [default: with OP]")
    ] = None,
    sweep: Annotated[int, Option(help="Draw this many shapes, options and dtypes at random.")] = 0,
    seed: Annotated[int, Option(help="The sweep's first seed.")] = 0,
    as_json: Annotated[bool, Option("--json", help="Print JSON, and the table to standard error.")] = False,
    plot: Annotated[Path | None, Option(help="Draw the results in this .png, .svg or .pdf file.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace what is at --plot.")] = False,
    listed: Annotated[bool, Option("--list", help="Show each OP with its sizes and options.")] = False,
) -> None:
    """Check and time ops, layers and whole jobs against PyTorch."""
    from fastrec.cli import bench

    if listed:
        return bench.describe()
    given = dict(pair.partition("=")[::2] for pair in options or [])
    trials, thorough = bench.choose(op, shape or [], given, dtype, sweep, seed), bool(op) and not sweep
    how: dict[str, Any] = {"thorough": thorough, "compiled": thorough if compiled is None else compiled}
    right = bench.run(
        trials, **how, device=device, threads=threads, as_json=as_json, plot=plot, overwrite=overwrite
    )
    raise typer.Exit(0 if right else 1)


def doctor() -> None:
    """Show what was built, and check each op against its reference."""
    from fastrec.cli.doctor import examine

    raise typer.Exit(0 if examine() else 1)
