"""`fastrec demo`: the main job from end to end, on a generated log."""

import time

import fastrec
from fastrec.data.synthetic import binge_log
from fastrec.recommender.results import side_by_side


def show(device: str | None) -> None:
    events = binge_log()
    log = fastrec.read_log(events)
    print(f"{log}: viewers who mostly go on to a show's next episode\n", flush=True)
    start = time.perf_counter()
    rec = fastrec.fit(log, max_len=50, epochs=15, lr=0.003, device=device)
    print(f"\nTrained in {time.perf_counter() - start:.0f} s. On each viewer's held-out last episode:\n")
    print(side_by_side(rec.metrics, "SASRec").T.astype(float).round(3), "\n")

    histories = {f"viewer {user}": events.item_id[events.user_id == user].tolist() for user in range(3)}
    histories["a new viewer"] = ["orbit-s2e03", "orbit-s2e04"]
    for name, best in rec.recommend(histories=histories, k=3).groupby("user_id", sort=False):
        print(f"{name} last watched {', '.join(histories[str(name)][-2:])}  ->  {', '.join(best.item_id)}")
