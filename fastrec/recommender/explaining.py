"""`Recommender.explain`: from what the caller names to an engine's weights, and their picture."""

from functools import partial
from typing import Any

import pandas as pd

from fastrec import storage
from fastrec.engines.base import Engine
from fastrec.recommender import folder
from fastrec.recommender.requests import for_histories, for_users, id_list


def explain(
    engine: Engine, user: Any, history: Any, item: Any, context: Any,
    out: folder.Where | None, overwrite: bool, components: Any, media: folder.Where | None,
) -> pd.DataFrame:  # fmt: skip
    if user is not None and history is not None:
        raise ValueError("pass user or history, not both")
    if media is not None and "components" not in engine.inputs:
        raise ValueError(f"media= is for acf, and this model is {engine.settings.model}")
    path = None if out is None else folder.claim_file(out, (".png", ".svg", ".pdf"), overwrite)
    request, title, catalogue = None, "on average", engine.trained.items
    if history is not None:
        request, title = for_histories(catalogue, {"": id_list("history", history)})[1], "a history"
    elif user is not None:
        request, title = for_users(engine.log, [user])[1], f"user {user}"
    if request and not request.events.lengths.any():
        raise ValueError(
            f"{title} is not in the log" if history is None else "no item of the history is known"
        )
    row = None if item is None else int(catalogue.encode([item])[0])
    if row == -1:
        raise ValueError(f"item {item} is not in the log")
    engine = engine if components is None else engine.with_components(components)
    weights = engine.explain(request, row, context)
    if path:
        from fastrec.drawing import save  # matplotlib is slow to import

        title += f", for item {weights.attrs['item']}" if "item" in weights.attrs else ""
        draw = partial(engine.draw, weights=weights, media=media)
        storage.publish(path.parent, {path.name: partial(save, draw, title)})
    return weights
