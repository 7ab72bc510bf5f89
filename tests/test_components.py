import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import fastrec
from fastrec.data.components import Components
from fastrec.data.ids import IdMap

X, IDS = torch.arange(24.0).view(6, 4), torch.tensor([9, 7, 8])


def arrays(found):
    values, starts, ends = found.spans
    return {name: values[a:b].tolist() for name, a, b in zip(found.items.ids, starts, ends, strict=True)}


def saved(tmp_path, **tensors):
    save_file(tensors, path := tmp_path / "own.safetensors")
    return path


def test_what_is_written_is_read_back_also_by_safetensors(tmp_path):
    given = {"007": X.view(2, 3, 4), "7": X[0].numpy(), "NA": X[:0], 2**53 + 1: X[:2].tolist()}
    fastrec.write_components(iter(given.items()), path := tmp_path / "c.safetensors")
    expected = {"007": X.tolist(), "7": X[:1].tolist(), "NA": [], str(2**53 + 1): X[:2].tolist()}
    for found in Components.read(path), Components.read(given):
        assert arrays(found) == expected
        assert found.columns.tolist() == [3, 0, 0, 0]
    tensors = load_file(path)
    assert json.loads(bytes(tensors["ids"])) == list(given)
    assert tensors["offsets"].tolist() == [0, 6, 7, 7, 9]
    with pytest.raises(FileExistsError):
        fastrec.write_components(given, path)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float32, torch.float64])
def test_own_files_packed_or_not(tmp_path, dtype):
    expected = {9: X[:2].tolist(), 7: X[2:4].tolist(), 8: X[4:].tolist()}
    for shape, more in ((6, 4), {"offsets": torch.tensor([0, 2, 4, 6])}), ((3, 2, 4), {}), ((3, 1, 2, 4), {}):
        found = Components.read(saved(tmp_path, ids=IDS, components=X.view(shape).to(dtype), **more))
        assert arrays(found) == expected
        assert found.spread() == pytest.approx(X.square().mean().sqrt())


def test_they_are_matched_to_the_log_by_id():
    found, items = Components.read({"7": X[:1], "x": X, "9": X[:2]}), IdMap([7, 8, 9])
    assert arrays(found.of(items)) == {7: X[:1].tolist(), 8: [], 9: X[:2].tolist()}
    assert "1 of 3 component ids match no item of the log" in found.strangers(items)
    with pytest.raises(ValueError, match=r"no item of the log.*such as '7', '9', 'x'.*such as '007'"):
        found.of(IdMap(["007"]))


@pytest.mark.parametrize(
    ("given", "text"),
    [
        ({"a": X, "b": X[:, :3]}, "mixed widths.*'b' have width 3.*'a' 4"),
        ({"a": [[1, 2], [3]]}, "'a' are no array"),
        ({"a": "text"}, "'a' are no array"),
        ({"a": 1.0}, "'a' must have shape"),
        ({"a": X, "b": X / 0}, "'b' are not finite"),
        ({"a": X.double() * 1e300}, "'a' are too large"),
        ({7: X, "7": X}, "'7' is listed more than once"),
        ({None: X}, "id must be text or an integer"),
        ({}, "no components"),
    ],
)
def test_bad_arrays_are_named(tmp_path, given, text):
    with pytest.raises(ValueError, match=text):
        Components.read(given)
    with pytest.raises(ValueError, match=text):
        fastrec.write_components(given, tmp_path / "c.safetensors")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("tensors", "text"),
    [
        ({"components": X}, "no tensor named 'ids'"),
        ({"ids": IDS, "components": X}, "3 ids, but components for 6"),
        ({"ids": IDS, "components": X[:3].long()}, "must be floats"),
        ({"ids": IDS, "components": X, "offsets": torch.tensor([0, 4, 2, 6])}, "offsets must"),
        ({"ids": IDS, "components": X, "offsets": torch.tensor([0, 2, 4, 7])}, "offsets must"),
        ({"ids": IDS, "components": X[:3].where(X[:3] != 5, np.nan)}, "item 7 are not finite"),
    ],
)
def test_bad_files_are_named(tmp_path, tensors, text):
    with pytest.raises(ValueError, match=text):
        Components.read(saved(tmp_path, **tensors)).spread()


def test_missing_and_cut_files(tmp_path):
    with pytest.raises(FileNotFoundError, match="no such components file"):
        Components.read(tmp_path / "none")
    path = saved(tmp_path, ids=IDS, components=X[:3])
    path.write_bytes(path.read_bytes()[:-4])
    for where in path, tmp_path:
        with pytest.raises(ValueError, match="is no components file"):
            Components.read(where)
