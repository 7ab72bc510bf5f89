"""A generated log beyond memory: the time to prepare it, and the memory of a whole run on it. Needs Linux.

Each measurement is a fresh process, whose own (anonymous) memory this one samples. Mapped files do not count.
"""

import argparse
import itertools
import json
import select
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest.mock import patch

import duckdb

HISTORY = 50  # events of a user, on average
FILE_EVENTS = 10_000_000
SLOPE = 3_000_000, 8_000_000  # events, between which the bytes of one more are taken
STAGES = "prepare", "fit, test, save and report", "load and recommend"
MOST_MEMORY, MOST_RATIO = 4e9, 12


def generate(folder: Path, events: int, items: int, kind: str) -> str:
    """Files in no order. Half of a user's events are among ten items of their taste. -> their glob"""
    folder.mkdir(parents=True, exist_ok=True)
    db = duckdb.connect().execute("SET enable_progress_bar = false")
    for first in range(0, events, FILE_EVENTS):
        if (path := folder / f"{first:012}.{kind}").exists():
            continue
        last = min(first + FILE_EVENTS, events)
        rows = db.sql(f"""
            SELECT user_id, if(liked, user_id % 100 * 10 + drawn % 10, drawn) % {items} AS item_id, time,
                   liked AS click, drawn % 7 AS tab
            FROM (
                SELECT (hash(i) % {events // HISTORY})::BIGINT AS user_id,
                       (hash(i + {events}) % {items})::BIGINT AS drawn,
                       hash(i + 2 * {events}) % 2 = 0 AS liked,
                       (1600000000 + hash(i + 3 * {events}) % 50000000)::BIGINT AS time
                FROM range({first}, {last}) t(i)
            )
        """)
        (rows.to_csv if kind == "csv" else rows.to_parquet)(str(path))
    return str(folder / f"*.{kind}")


def work(source: str, reading: dict[str, Any], fitting: dict[str, Any] | None, steps: int = 0) -> None:
    """Prints each stage's name as it ends. An epoch passes over its steps after the first `steps`."""
    from fastrec import fit, load, read_log
    from fastrec.train.step import Step

    def step(*arguments: Any, take: Any = Step.__call__, numbers: Any = itertools.count()) -> int:  # noqa: B008
        return take(*arguments) if next(numbers) < steps or not steps else 0

    print("import", flush=True)
    log = read_log(source, **reading)
    print(STAGES[0], flush=True)
    if fitting is None:
        return
    with tempfile.TemporaryDirectory(dir=Path(source).parent) as run, patch.object(Step, "__call__", step):
        rec = fit(log, out=run, epochs=1, progress=False, **fitting)
        print(log, rec.settings, rec.metrics, sep="\n", file=sys.stderr)
        users = log.users.ids[:20]
        before = rec.recommend(users)
        assert Path(run, "report.html").exists()
        del rec, log
        print(STAGES[1], flush=True)
        assert load(run).recommend(users).equals(before)
        print(STAGES[2], flush=True)


def watch(*arguments: Any) -> dict[str, tuple[float, int]]:
    """The seconds and the peak bytes of each stage of `work`."""
    command = [sys.executable, "-m", "bench.large", "--work", json.dumps(arguments)]
    stages, start, peak = {}, time.perf_counter(), 0
    with subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0, cwd=Path(__file__).parents[1]) as child:
        assert child.stdout
        while True:
            status = (line.split() for line in Path(f"/proc/{child.pid}/status").read_text().splitlines())
            peak = max(peak, sum(int(x[1]) << 10 for x in status if x[0] in ("RssAnon:", "RssShmem:")))
            if select.select([child.stdout], [], [], 0.01)[0]:
                if not (name := child.stdout.readline().decode().strip()):
                    break
                stages[name] = time.perf_counter() - start, peak
                start, peak = time.perf_counter(), 0
    if child.returncode:
        raise subprocess.CalledProcessError(child.returncode, command)
    return stages


def per_event(folder: Path) -> None:
    """Users grow with the events, and the catalogue stays. The limit is so low that the log is mapped."""
    sources = [generate(folder / str(n), n, 5000, "parquet") for n in SLOPE]
    for model in "sasrec", "acf", "dumn":
        reading = {"memory_limit": "256MB"} | ({"click": "click"} if model == "dumn" else {})
        fitting = {"model": model} | {"sasrec": {"loss": "sampled"}, "dumn": {"context": ["tab"]}}.get(
            model, {}
        )
        few, many = (watch(source, reading, fitting, 20) for source in sources)
        sizes = (
            f"{(many[name][1] - few[name][1]) / (SLOPE[1] - SLOPE[0]):.0f} to {name}" for name in STAGES[:2]
        )
        print(f"{model}, bytes an event: {'; '.join(sizes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["time", "memory"], help="time, memory or per-event")
    parser.add_argument("--events", type=int, default=100_000_000)
    parser.add_argument("--items", type=int, default=1_000_000)
    parser.add_argument("--format", choices=("parquet", "csv"), default="parquet")
    parser.add_argument("--steps", type=int, default=300, help="to train for; 0 for a whole epoch")
    parser.add_argument("--folder", type=Path, help="keeps the generated logs here")
    parser.add_argument("--work", help=argparse.SUPPRESS)
    args, met = parser.parse_args(), True
    if args.work:
        return work(*json.loads(args.work))

    with tempfile.TemporaryDirectory(dir="/var/tmp") as temporary:
        folder = (args.folder or Path(temporary)).absolute()

        def log(events: int) -> str:
            return generate(folder / f"{events}-{args.items}", events, args.items, args.format)

        if "time" in args.parts:
            logs = log(args.events // 10), log(args.events)
            turns = [[watch(each, {}, None)["prepare"] for each in logs] for _ in range(3)]
            (small, _), (seconds, peak) = map(statistics.median_low, zip(*turns, strict=True))
            ratio = seconds / small
            print(f"prepare: {seconds:.1f} s in {peak / 1e9:.2f} GB, {ratio:.1f}x a tenth's {small:.2f} s")
            met &= ratio <= MOST_RATIO
        if "memory" in args.parts:
            for name, (seconds, peak) in watch(log(args.events), {}, {}, args.steps).items():
                print(f"{name}: {seconds:.1f} s in {peak / 1e9:.2f} GB")
                met &= peak < MOST_MEMORY
        if "per-event" in args.parts:
            per_event(folder)
    sys.exit(None if met else f"missed: under {MOST_MEMORY / 1e9:g} GB, and at most {MOST_RATIO}x")


if __name__ == "__main__":
    main()
