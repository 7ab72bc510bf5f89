"""From a run folder to a recommender."""

import json
from pathlib import Path

import pandas as pd
import torch

from fastrec import storage
from fastrec.engines import ENGINES
from fastrec.recommender import folder, histories, modelfile
from fastrec.recommender.device import Device, choose_device, plain_torch
from fastrec.recommender.limits import check_model
from fastrec.recommender.serving import Recommender
from fastrec.storage import as_path


@plain_torch
def load(path: folder.Where, device: Device = None, *, model: torch.nn.Module | None = None) -> Recommender:
    """Opens a run folder, or a model file alone, which serves `histories=` only.

    model: for a run of your own module, one of the same shape, which gets the weights.
    """
    path, device = as_path(path), choose_device(device)
    file = folder.model_file(path)
    trained, weights = modelfile.read(file)
    if model is not None and trained.settings.model != "custom":
        raise ValueError(f"model= is for runs of your own module, and {path} holds {trained.settings.model}")
    check_model(trained.settings, len(trained.users), len(trained.items), device)
    log = None if file == path else histories.read(path / folder.HISTORIES, trained)
    if log is not None:
        histories.read_private(path / folder.QUERIES, trained)
    blame = storage.blamed(file) if model is None else storage.blamed(file, "does not fit the module")
    with blame, torch.random.fork_rng(devices=[]):  # the caller's random numbers stay
        engine = ENGINES[trained.settings.model](trained, log, *([] if model is None else [model]))
        engine.model.float().load_state_dict(weights)
    engine.model.to(device).eval()
    return Recommender(engine, *_read_metrics(path / folder.METRICS))


def _read_metrics(path: Path) -> tuple[dict[str, float], pd.DataFrame]:
    if not path.exists():
        return {}, pd.DataFrame()
    try:
        results = json.loads(path.read_text())
        return dict(results["test"]), pd.DataFrame(results["epochs"])
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}); the run also loads without it") from None
