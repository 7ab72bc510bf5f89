"""Under torchrun a node's processes prepare a log once. Threads take the lock as processes do."""

import gc
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from fastrec.data.synthetic import feed_log
from fastrec.reading import log as read
from fastrec.reading.log import read_log
from tests.logs import FEEDBACK
from tests.test_large import assert_same, is_mapped, linux

pytestmark = linux
# The first reading is real, and the second never ends.
OTHER = """
import sys, time
from fastrec.reading import log as read
log = read.read_log(sys.argv[1], scratch=sys.argv[2])
read._read = lambda *_: (print(flush=True), time.sleep(300))
read.read_log(sys.argv[1], time=False, scratch=sys.argv[2])
"""


@pytest.fixture
def source(tmp_path):
    feed_log(20).to_csv(path := tmp_path / "log.csv", index=False)
    return path


@pytest.fixture
def folder(tmp_path):
    (path := tmp_path / "scratch").mkdir()
    return path


@pytest.fixture
def readings(monkeypatch):
    """Joins a job of several processes. -> what this one has read itself"""
    done, real = [], read._read
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setattr(read, "_read", lambda *job: (done.append(job), time.sleep(0.2), real(*job))[-1])
    return done


def test_impressions_are_prepared_once_and_leave_nothing(source, folder, readings, monkeypatch):
    with ThreadPoolExecutor(3) as pool:
        logs = list(pool.map(lambda _: read_log(source, scratch=folder, **FEEDBACK), range(3)))
    assert len(readings) == 1
    assert all(is_mapped(log.events.values) and is_mapped(log.feedback) for log in logs)
    assert [path.stat().st_mode & 0o777 for path in folder.iterdir()] == [0o600]
    monkeypatch.delenv("LOCAL_WORLD_SIZE")
    while logs:
        assert_same(logs.pop(), read_log(source, **FEEDBACK))
    gc.collect()
    assert not list(folder.iterdir())


def test_other_options_files_and_jobs_are_not_confused(source, folder, readings, monkeypatch):
    logs = [read_log(source, scratch=folder), read_log(source, time=False, scratch=folder)]
    source.write_text("".join(source.read_text().splitlines(keepends=True)[:-1]))
    logs.append(read_log(source, scratch=folder))
    monkeypatch.setenv("MASTER_PORT", "1")
    logs.append(read_log(source, scratch=folder))
    assert len(readings) == 4
    assert logs[1].times is None
    assert logs[2].num_events == logs[0].num_events - 1


def test_an_error_reaches_everyone(source, folder, readings):
    with ThreadPoolExecutor(3) as pool:
        errors = [pool.submit(read_log, source, item="nothing", scratch=folder) for _ in range(3)]
    assert {(type(e.exception()), str(e.exception()).split(": ")[1]) for e in errors} == {
        (ValueError, "no column matches item='nothing'")
    }
    assert not list(folder.iterdir())


def test_another_process_prepares_and_may_die(source, folder, readings):
    command = [sys.executable, "-c", OTHER, str(source), str(folder)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) as other:
        with ThreadPoolExecutor(1) as pool:
            try:
                other.stdout.readline()
                log = read_log(source, scratch=folder)
                waiting = pool.submit(read_log, source, time=False, scratch=folder)
                time.sleep(0.1)
                assert not readings
            finally:
                other.kill()
        assert waiting.result().times is None
    assert_same(log, read_log(source, scratch=folder))  # Its note leads nowhere, but its arrays are alive.
    assert len(readings) == 2


def test_a_note_that_others_can_write_is_ignored(source, folder, readings):
    log = read_log(source, scratch=folder)
    next(folder.iterdir()).chmod(0o666)
    assert_same(read_log(source, scratch=folder), log)
    assert len(readings) == 2
