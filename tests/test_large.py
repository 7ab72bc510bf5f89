"""Logs beyond memory give what small ones do, and leave nothing behind. Here a few events are too many."""

import errno
import os
import resource
import signal
import sys
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import pytest
import torch

import fastrec
from bench import large
from fastrec.data import database, order, scratch, spans
from fastrec.data.counts import popularity
from fastrec.data.split import split_log
from fastrec.data.synthetic import feed_log
from fastrec.reading import log as read
from fastrec.reading.log import read_log
from tests.logs import FEEDBACK, QUICK

ROWS, ROLES = 5000, ("user", "item", "time")
ROOMY = {"memory_limit": "1000000TB"}
RANDOM = np.random.default_rng(0).integers(0, 40, (3, ROWS))
COLUMNS = {
    "integers": RANDOM,
    "wide": [RANDOM[0] * 2**57 - 5, RANDOM[1].astype(np.uint64) + 2**63, (RANDOM[2] - 20) * 2**58],
    "text": [
        np.char.add("u", RANDOM[0].astype(str)),
        np.char.zfill(RANDOM[1].astype(str), 2),
        RANDOM[2] / 8 - 2,
    ],
    "dates": [
        RANDOM[0].astype(np.int32),
        RANDOM[1] * 1.0,
        RANDOM[2].astype("datetime64[D]").astype("M8[ns]"),
    ],
    "spelled": [*RANDOM[:2], pd.to_datetime(RANDOM[2], unit="D").strftime("%d.%m.%Y")],
    "no times": RANDOM[:2],
}


@pytest.fixture(autouse=True)
def cramped(monkeypatch, tmp_path):
    """The default limit holds 20 events. -> the scratch folder, which must end up empty"""
    for module, name, value in (
        (scratch, "EVENT_BYTES", 10**8),
        (scratch, "BLOCK", 700),
        (order, "RUN", 300),
        (spans, "RUN", 900),
        (database, "VECTORS", 1),
    ):
        monkeypatch.setattr(module, name, value)
    (folder := tmp_path / "it's scratch").mkdir()
    monkeypatch.setenv("TMPDIR", str(folder))
    monkeypatch.setattr(scratch, "_is_memory", lambda place: False)
    yield folder
    assert not list(folder.iterdir())


def saved(folder, columns, kind="csv"):
    """As two files. -> their glob"""
    frame = (
        columns
        if isinstance(columns, pd.DataFrame)
        else pd.DataFrame(dict(zip(ROLES, columns, strict=False)))
    )
    for name, part in ("a", frame[:1234]), ("b", frame[1234:]):
        if kind == "csv":
            part.to_csv(folder / f"{name}.csv", index=False)
        else:
            duckdb.from_df(part).to_parquet(str(folder / f"{name}.parquet"))
    return folder / f"*.{kind}"


def is_mapped(tensor):
    """Whether it lies in a file that has no name."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(x, 16) for x in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            return line.endswith("(deleted)")


def assert_same(log, other):
    assert (log.users, log.items, log.form, log.origin) == (
        other.users,
        other.items,
        other.form,
        other.origin,
    )
    assert (log.time_dtype, log.repeats) == (other.time_dtype, other.repeats)
    assert all(map(torch.equal, log.events, other.events))
    pd.testing.assert_frame_equal(log.to_frame(), other.to_frame(), check_exact=True)


linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@linux
@pytest.mark.parametrize("kind", ["csv", "parquet"])
@pytest.mark.parametrize("case", COLUMNS)
def test_the_same_log_as_in_memory(tmp_path, case, kind):
    source = saved(tmp_path, COLUMNS[case], kind)
    log, small = read_log(source), read_log(source, **ROOMY)
    assert is_mapped(log.events.values)
    assert not is_mapped(small.events.values)
    assert_same(log, small)


def test_ties_keep_the_order_of_the_files(tmp_path):
    frame = pd.DataFrame(
        {"user": RANDOM[0] ** 3 // 9000, "item": np.arange(ROWS)[::-1], "time": RANDOM[2] % 3}
    )
    expected = frame.sort_values(["user", "time"], kind="stable").to_numpy()
    log = read_log(saved(tmp_path, frame, "parquet"))
    assert np.array_equal(log.to_frame(), expected)
    log.to_parquet(tmp_path / "again")
    assert np.array_equal(read_log(tmp_path / "again").to_frame(), expected)


def test_impressions_too(tmp_path):
    frame = feed_log(40)
    source = saved(tmp_path, pd.concat([frame, frame[::7]]))
    log, small = read_log(source, **FEEDBACK), read_log(source, **FEEDBACK, **ROOMY)
    assert log.repeats >= len(frame[::7])
    assert_same(log, small)
    assert_same(log.clicks(), small.clicks())


@pytest.mark.parametrize(
    ("kind", "role", "usual", "odd"),
    [
        ("parquet", "user", 1, None),
        ("parquet", "item", "a", None),
        ("parquet", "time", 1, None),
        ("parquet", "time", [1], [2]),
        ("csv", "time", "1.5", "soon"),
        ("csv", "time", "01/01/2024", "01/02/2024"),
    ],
)
def test_the_same_errors(tmp_path, kind, role, usual, odd):
    column = pd.Series([usual] * 4000 + [odd, usual], dtype="Int64" if usual == 1 else object)
    source, messages = saved(tmp_path, pd.DataFrame(dict.fromkeys(ROLES, 1) | {role: column}), kind), set()
    for options in {}, ROOMY:
        with pytest.raises(ValueError, match=r"row 4000 |b.csv, line 2768:|holds list") as caught:
            read_log(source, **options)
        messages.add(str(caught.value))
    assert len(messages) == 1


def test_what_is_done_in_runs_is_what_the_whole_gives(tmp_path):
    log = read_log(saved(tmp_path, RANDOM))
    frame = log.to_frame().assign(user=log.owners.numpy(), item=log.events.values.numpy()).reset_index()
    firsts = torch.tensor(frame.groupby(["user", "time"])["index"].transform("min"))
    assert log.baskets().equal(firsts)
    at = log.events.offsets[:-1] + log.events.lengths // 2
    assert log.basket_of(at).equal(firsts[at])
    parts = split_log(log, "time >= 30")
    before = frame.time[frame.time < 30].sort_values()
    train = frame[frame.time < before.iloc[int(0.9 * len(before))]]
    assert parts.train.lengths.tolist() == train.groupby("user").size().tolist()
    assert popularity(log, parts.train).tolist() == np.bincount(train.item).tolist()
    assert parts.train.pairs(40).tolist() == sorted(set(train.user * 40 + train.item))


def test_the_same_run_as_in_memory(tmp_path, command):
    source = saved(tmp_path, RANDOM)
    small = fastrec.fit(read_log(source, **ROOMY), **QUICK | {"min_item_events": 110})
    options = (
        "--dim 16 --max-len 12 --epochs 2 --lr 0.01 --device cpu --min-item-events 110 --memory-limit 1GB"
    )
    paths = "--out", str(tmp_path / "run"), "--scratch", str(tmp_path)
    assert command("train", str(source), *paths, *options.split())[0] == 0
    rec = fastrec.load(tmp_path / "run", "cpu")
    assert rec.metrics == small.metrics
    pd.testing.assert_frame_equal(rec.recommend(), small.recommend())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"memory_limit": "lots"}, "memory_limit must be a size such as '4GB'"),
        ({"memory_limit": 4}, "at least 256MB"),
        ({"scratch": "no/such"}, "scratch='no/such' is not a folder"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(ValueError, match=message):
        read_log("log.csv", **options)


def test_too_many_events(tmp_path, monkeypatch):
    monkeypatch.setattr(read, "MAX_EVENTS", ROWS - 1)
    with pytest.raises(ValueError, match="5,000 events, and the limit is 4,999"):
        read_log(saved(tmp_path, RANDOM, "parquet"))


@linux
def test_a_temporary_folder_in_memory_is_passed_over(monkeypatch):
    monkeypatch.undo()
    if "tmpfs /dev/shm tmpfs" not in Path("/proc/mounts").read_text() or scratch._is_memory(Path("/var/tmp")):
        pytest.skip("needs one folder in memory and one on a disk")
    monkeypatch.setenv("TMPDIR", "/dev/shm")
    assert scratch.Room.of().place == Path("/var/tmp")


@linux
def test_a_full_scratch_disk(tmp_path, monkeypatch, command):
    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", refuse)
    status, _, errors = command("inspect", str(saved(tmp_path, RANDOM)))
    assert status == 2
    assert "no space left in the scratch folder" in errors


@pytest.mark.parametrize("expected", [0, 10**9], ids=["spilled", "in a file"])
def test_a_disk_that_duckdb_fills(expected):
    room, limits = scratch.Room.of()._replace(limit=10**8), resource.getrlimit(resource.RLIMIT_FSIZE)
    try:
        with (
            pytest.raises(OSError, match="no space left in the scratch folder"),
            database.connect(room) as db,
        ):
            database.expect(db, expected, room)
            resource.setrlimit(resource.RLIMIT_FSIZE, (10**6, limits[1]))
            db.execute("CREATE TABLE events AS SELECT hash(range) FROM range(10_000_000)")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def test_scratch_is_private_and_goes_with_a_killed_process(cramped):
    reader, writer = os.pipe()
    if not (pid := os.fork()):
        try:
            with scratch.Room.of().folder() as folder:
                (folder / "events").touch()
                os.write(writer, b"!")
                time.sleep(60)
        finally:
            os._exit(1)
    os.close(writer)
    os.read(reader, 1)
    modes = [path.stat().st_mode & 0o777 for path in cramped.iterdir()]
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
    assert modes == [0o700]
    deadline = time.monotonic() + 30
    while list(cramped.iterdir()) and time.monotonic() < deadline:
        time.sleep(0.01)


@linux
def test_the_benchmark_in_small(tmp_path):
    stages = large.watch(large.generate(tmp_path / "log", 20_000, 2000, "parquet"), {}, {}, 3)
    assert len(stages) == 4
    assert all(0 < peak < large.MOST_MEMORY for _, peak in stages.values())
