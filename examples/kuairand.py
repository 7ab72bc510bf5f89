"""Click probabilities on KuaiRand-Pure (Gao et al.): python examples/kuairand.py FOLDER [RUN]

FOLDER holds log.parquet, earlier_history.parquet, users.csv.gz and videos.csv.gz; see docs/quality.md.
"""

import sys
from pathlib import Path

import pandas as pd

import fastrec


def earlier_events(lists: pd.DataFrame, start: int) -> pd.DataFrame:
    """The lists have an order but no times. Their events are put a millisecond apart, just before `start`."""
    shown = lists[["user_id", "watch_seq"]].explode("watch_seq", ignore_index=True).dropna()
    events = shown.set_axis(["user_id", "video_id"], axis=1).astype("int64")
    events["time_ms"] = start - 1 - events.groupby("user_id").cumcount(ascending=False)
    pairs = pd.MultiIndex.from_frame(events[["user_id", "video_id"]])
    for label, column in ("is_click", "long_watch_seq"), ("is_like", "like_seq"):
        marked = lists[["user_id", column]].explode(column).dropna().astype("int64")
        events[label] = pairs.isin(pd.MultiIndex.from_frame(marked)).astype("int64")
    return events


def main(folder: str, run: str | None = None) -> None:
    data = Path(folder)
    logged = fastrec.read_table(data / "log.parquet")
    start = int(logged.time_ms.min())
    events = pd.concat([earlier_events(fastrec.read_table(data / "earlier_history.parquet"), start), logged])
    log = fastrec.read_log(events, time="time_ms", click="is_click", like="is_like", dislike="is_hate")
    print(log)
    rec = fastrec.fit(
        log,
        model="dumn",
        split="date >= 20220507",
        since=start,
        context=["tab"],  # most other columns are outcomes, and would give the label away
        users=data / "users.csv.gz",
        items=data / "videos.csv.gz",
        out=run,
    )
    print(pd.Series(rec.metrics).round(4).to_string())


if __name__ == "__main__":
    main(*sys.argv[1:])
