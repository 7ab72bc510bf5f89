"""`read_log` against pandas doing the same: read, map ids, sort, group.

pandas runs in two forms. As "text" it keeps ids as `read_log` does; as "numbers" it is quicker, but
takes 007 for 7.
"""

import duckdb
import numpy as np
import pandas as pd
import pytest

from bench import workloads
from fastrec.reading.log import read_log

# Name: rows, prefix of the ids, SQL for the time.
EPOCH = "1600000000 + hash(i, 3) % 50000000"
GENERATED = {
    "1m": (1_000_000, "", EPOCH),
    "10m": (10_000_000, "", EPOCH),
    "10m-shop": (10_000_000, "id-", f"make_timestamp(({EPOCH})::BIGINT * 1000000)"),
}
seconds = {}


@pytest.fixture(scope="module", params=["ml-1m", *GENERATED])
def log_file(request, tmp_path_factory):
    """The name of the case, its file, and what pandas must be told about it."""
    if request.param == "ml-1m":
        yield request.param, workloads.sequences("ml-1m"), {"sep": " ", "names": ["user", "item"]}
        return
    rows, prefix, time = GENERATED[request.param]
    path = tmp_path_factory.mktemp("read") / "log.csv"
    duckdb.sql(f"""
        SELECT '{prefix}' || hash(i) % {rows // 50} AS user,
               '{prefix}' || (50000 * (hash(i, 1) / 2 ** 64) ** 3)::INT AS item,
               1 + hash(i, 2) % 5 AS rating, {time} AS time
        FROM range({rows}) t(i)
    """).to_csv(str(path))
    dates = {"parse_dates": ["time"], "date_format": "ISO8601"} if prefix else {}
    yield request.param, path, {"usecols": ["user", "item", "time"], **dates}
    path.unlink()


def with_pandas(path, **options):
    frame = pd.read_csv(path, **options)
    users, _ = pd.factorize(frame["user"], sort=True)
    items, _ = pd.factorize(frame["item"], sort=True)
    order = np.lexsort((frame["time"], users)) if "time" in frame else np.argsort(users, kind="stable")
    times = frame["time"].to_numpy()[order] if "time" in frame else None
    return items[order], np.bincount(users).cumsum(), times


def test_read(race, report, log_file):
    name, path, options = log_file
    rivals = {"pandas, text": lambda: with_pandas(path, dtype={"user": object, "item": object}, **options)}
    if name != "10m-shop":
        rivals["pandas, numbers"] = lambda: with_pandas(path, **options)
    figures = race(lambda: read_log(path), rivals, 2 if name.startswith("10m") else 5)
    seconds[name] = figures["fastrec"]
    met = report(f"read {name}", figures, 3 if name.startswith("10m") else None, among="text")
    if len(rivals) > 1:
        report(f"read {name}", figures, among="numbers")
    assert met
    if name == "10m" and "1m" in seconds:
        assert seconds["10m"] <= 12 * seconds["1m"]
