"""SASRec on ML-1M's films that training never met: python -m bench.cold [SETTING=VALUE ...]

A tenth of the films lose all their events, and stay only in the table of genres and years. For each user, the
latest of those events is then ranked from the history before it. Of every third user, the first half are for
choosing settings, and the second for the figure.
"""

import sys

import numpy as np
import pandas as pd

import fastrec
from bench import workloads
from fastrec.settings import MAX_K


def scores(targets: pd.DataFrame) -> dict[str, float]:
    ranks = targets["rank"]
    return {
        "hr@10": (ranks <= 10).mean(),
        "ndcg@10": ((ranks <= 10) / np.log2(ranks + 1)).mean(),
        "hr@100": (ranks <= 100).mean(),
        "auc": 1 - ((ranks - 1) / (targets.among - 1)).mean(),
    }


def main(*pairs: str) -> None:
    options = workloads.settings(pairs)
    events = fastrec.read_log(workloads.data("ml-1m/ratings.parquet"), time="position").to_frame()
    films = fastrec.read_table(workloads.data("ml-1m/movies.dat"), encoding="latin-1").astype(str)
    items = pd.DataFrame({"item_id": films["0"], "genres": films["2"], "year": films["1"].str[-5:-1]})
    rated = np.unique(events.item_id)
    withheld = np.random.default_rng(0).choice(rated, len(rated) // 10, replace=False)
    cold = events.item_id.isin(withheld)
    rec = fastrec.fit(events[~cold], items=items, **{"loss": "sampled", "epochs": 3} | options)

    targets = events[cold].groupby("user_id").last()
    before = events[~cold & (events.time < events.user_id.map(targets.time))]
    histories = before.groupby("user_id").item_id.agg(list).iloc[::3]
    ranked = rec.recommend(histories=histories, k=MAX_K)
    middle = ranked.user_id.median()
    for name, some in (
        ("the withheld films", ranked[ranked.item_id.isin(withheld)]),
        ("all unseen films", ranked),
    ):
        # Films of one year and the same genres tie, and a tie counts against the target.
        by_user = some.groupby("user_id").score
        ranks = some.assign(rank=by_user.rank(method="max", ascending=False), among=by_user.transform("size"))
        own = ranks[ranks.item_id == ranks.user_id.map(targets.item_id)]
        parts = {"validation": own[own.user_id <= middle], "test": own[own.user_id > middle]}
        parts["chance"] = ranks[ranks.user_id > middle]
        print(f"among {name}: {own.among.mean():,.0f} films, {len(parts['test']):,} test users")
        print(pd.DataFrame({name: scores(part) for name, part in parts.items()}).T.round(4))
    print("films with events, whole catalogue:", rec.metrics)


if __name__ == "__main__":
    main(*sys.argv[1:])
