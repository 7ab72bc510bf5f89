"""RecTools 0.19 at its fastest: its own batches and training step, in a bare loop with fused Adam.

That leaves out Lightning and the preparation of its data set. Items have ids only, and keys no padding mask.
"""

import warnings
from itertools import islice
from typing import Any

import numpy as np
import pandas as pd
import torch
from rectools.dataset import Dataset
from rectools.models import SASRecModel
from rectools.models.nn.item_net import IdEmbeddingsItemNet

import fastrec
from bench.peers import BETAS, DIM, LR, Task
from fastrec.bench.measure import OURS

warnings.simplefilter("ignore")  # of pandas, pydantic, and logging without a trainer


def dataset(task: Task, most: float = np.inf) -> Dataset:
    """Of at `most` so many users."""
    users, items = task.events()
    users, items = users[users < most], items[users < most]
    times = pd.to_datetime(np.arange(len(users)), unit="s")
    return Dataset.construct(
        pd.DataFrame({"user_id": users, "item_id": items, "weight": 1.0, "datetime": times})
    )


def built(data: Dataset, **settings: Any) -> SASRecModel:
    model = SASRecModel(item_net_block_types=(IdEmbeddingsItemNet,), **settings)
    model._build_model_from_dataset(data)
    model.lightning_model.on_train_start()  # which draws the first weights
    return model


def trainer(model: SASRecModel) -> Any:
    module, batches = model.lightning_model.train(), model.data_preparator.get_dataloader_train()
    optimizer = torch.optim.Adam(module.parameters(), LR, betas=BETAS, fused=True)

    def epoch(steps: int | None) -> None:
        for batch in islice(batches, steps and abs(steps)):
            optimizer.zero_grad()
            (loss := module.training_step(batch, 0)).backward()
            optimizer.step()
        assert loss.isfinite()

    return epoch


def paper(task: Task) -> dict[str, Any]:
    sizes = {"n_factors": DIM, "n_heads": 1, "session_max_len": task.max_len}
    return sizes | {"dropout_rate": task.dropout, "loss": {"bce": "BCE"}.get(task.loss, task.loss)}


def epochs(task: Task) -> dict[str, Any]:
    return {"RecTools": trainer(built(dataset(task), **paper(task)))}


def accelerated(task: Task) -> dict[str, Any]:
    """Its model before and after `fastrec.accelerate`, whose scores must be the same."""
    variants = {
        "width 64, BCE": paper(task),
        "width 64, BCE, 2 heads, padding mask": paper(task) | {"n_heads": 2, "use_key_padding_mask": True},
        "width 64, softmax": paper(task) | {"loss": "softmax"},
        "its defaults (width 256, 4 heads, length 100, softmax)": {},
    }
    data, forms = dataset(task, 512), {}
    for name, settings in variants.items():
        ours, theirs = built(data, **settings), built(data, **settings)
        theirs.torch_model.load_state_dict(fastrec.accelerate(ours.torch_model).state_dict())
        batch = {key: x[:16] for key, x in next(iter(theirs.data_preparator.get_dataloader_train())).items()}
        with torch.no_grad():
            scores = [model.torch_model.eval()(batch) for model in (ours, theirs)]
        torch.testing.assert_close(*scores, atol=1e-4, rtol=1e-4)
        forms |= {f"{name}: {OURS}": trainer(ours), f"{name}: RecTools": trainer(theirs)}
    return forms
