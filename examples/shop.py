"""From a shop's export to a night's files: python -m examples.shop [FOLDER]

It makes up an export, trains on the orders until May, checks the model on June's, and writes the lists.
"""

import sys
import tempfile
from pathlib import Path

import pandas as pd

import fastrec
from fastrec.data.synthetic import shop_log


def main(folder: Path) -> None:
    orders = shop_log()
    orders[orders.ordered_at < "2024-06-01"].to_csv(folder / "may.csv", index=False)
    orders.to_csv(folder / "june.csv", index=False)  # the whole export again, a month later
    (folder / "sold-out.txt").write_text("sku-0007\nsku-0042\nsku-9999\n")

    rec = fastrec.fit(folder / "may.csv", out=folder / "run", min_item_events=5, dim=32, epochs=12)

    june = rec.evaluate(log=folder / "june.csv")
    rankers = {"sasrec": "", "popularity": "popular_", "buy again": "buy_again_"}
    names = "recall@10", "repeat_recall@10", "new_recall@10", "coverage@10"
    table = {ranker: {name: june[prefix + name] for name in names} for ranker, prefix in rankers.items()}
    print(f"On {june['new_events']:,} lines from June:\n{pd.DataFrame(table).round(3)}\n")

    unknown = rec.recommend_to(folder / "for-you.parquet", k=20, exclude=folder / "sold-out.txt")
    rec.recommend_to(folder / "discover.csv", k=5, exclude_seen=True)  # only what they have never bought
    print(f"Wrote every customer's lists. {unknown}\n")
    print(rec.similar("sku-0001", k=3), "\n")
    print(rec.recommend(histories={"a guest's cart": ["sku-0001", "sku-0013"]}, k=3))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        (where := Path(sys.argv[1] if sys.argv[1:] else scratch)).mkdir(parents=True, exist_ok=True)
        main(where)
