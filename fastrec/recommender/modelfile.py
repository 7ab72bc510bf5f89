"""model.safetensors: all that is needed to serve raw histories, and none of the users' own."""

from dataclasses import asdict
from pathlib import Path

from torch import Tensor

from fastrec import storage
from fastrec.data.ids import IdMap
from fastrec.data.log import Form
from fastrec.engines.base import Trained, under
from fastrec.settings import Settings

Weights = dict[str, Tensor]


def write(path: Path, trained: Trained, weights: Weights) -> None:
    tensors = {f"weights.{name}": x for name, x in weights.items()}
    tensors |= {f"arrays.{name}": x for name, x in trained.arrays.items()}
    tensors |= {
        "popularity": trained.popularity,
        "users": trained.users.to_tensor(),
        "items": trained.items.to_tensor(),
    }
    facts = {name: getattr(trained, name) for name in ("exclude_seen", "log_checksum", "notes")}
    if trained.private:
        facts["notes"] = trained.notes | {"private": storage.seal("", trained.private)}
    storage.write(path, tensors, {"settings": trained.settings.own(), "form": asdict(trained.form), **facts})


def read(path: Path) -> tuple[Trained, Weights]:
    """The weights are mapped from the file, to be copied into a model."""
    with storage.blamed(path):
        tensors, facts = storage.read(path)
        facts |= {"settings": Settings(**facts["settings"]), "form": Form(**facts.get("form", {}))}
        facts |= {name: IdMap.from_tensor(tensors[name]) for name in ("users", "items")}
        # Copied, because a mapped file that is rewritten would change a model that is serving.
        arrays = {name: x.clone() for name, x in under(tensors, "arrays.").items()}
        trained = Trained(popularity=tensors["popularity"].clone(), arrays=arrays, **facts)
        return trained, under(tensors, "weights.")
