"""SASRec as an ONNX graph: its own code, traced through the ops' references."""

import importlib.util
import json
from copy import deepcopy
from pathlib import Path

import torch
from torch import Tensor, nn

from fastrec import storage
from fastrec.data.ids import IdMap
from fastrec.models.described import DescribedSASRec
from fastrec.models.sasrec import SASRec
from fastrec.ops.dispatch import backend
from fastrec.recommender import folder

MAX_BYTES = 2_000_000_000  # of weights: one ONNX file holds 2 GiB


class Scores(nn.Module):
    def __init__(self, model: SASRec) -> None:
        super().__init__()
        self.model = model

    def forward(self, items: Tensor) -> Tensor:
        # A slice would be traced for one side of max_len only.
        ages = torch.arange(torch.sym_min(items.shape[0], self.model.max_len)).flip(0)
        window = items[items.shape[0] - 1 - ages]
        return (self.model.states(window, ages, None, None, last=True) @ self.model.table.T)[0]


def export(model: nn.Module, items: IdMap, out: folder.Where, overwrite: bool) -> None:
    if not isinstance(model, SASRec):
        raise ValueError("only sasrec can be exported")
    if importlib.util.find_spec("onnxscript") is None:
        raise ValueError("export needs the onnx extra: pip install '.[onnx]' in the checkout")
    model = model.plain() if isinstance(model, DescribedSASRec) else model
    if (size := sum(p.nbytes for p in model.parameters())) > MAX_BYTES:
        raise ValueError(f"the model has {size:,} bytes of weights, and export's limit is {MAX_BYTES:,}")
    path = folder.claim_file(out, (".onnx",), overwrite)
    beside = folder.claim_file(path.with_suffix(".items.json"), (".json",), overwrite)
    with backend("reference"), torch.no_grad():
        program = torch.onnx.export(
            Scores(deepcopy(model).cpu()).eval(),
            (torch.zeros(3, dtype=torch.int64),),
            input_names=["items"],
            output_names=["scores"],
            dynamic_shapes=({0: "length"},),
            verbose=False,
        )
    assert program is not None

    def write_graph(file: Path) -> None:
        for node in program.model.graph.all_nodes():
            node.metadata_props.clear()  # stack traces, with the paths of this machine
        program.save(file, external_data=False)

    ids = json.dumps(items.ids.tolist())
    storage.publish(path.parent, {beside.name: lambda file: file.write_text(ids), path.name: write_graph})
