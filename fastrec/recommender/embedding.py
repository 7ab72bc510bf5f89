"""From pictures and videos, or from a user's own arrays, to a components file."""

import importlib
import math
import random
from collections.abc import Iterable, Iterator, Mapping
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from rich.console import Console
from rich.progress import track
from torch import Tensor

from fastrec.data import components
from fastrec.defaults import BACKBONE, FRAMES, WIDTH
from fastrec.recommender.device import Device, choose_device
from fastrec.recommender.folder import Where, claim_file
from fastrec.settings import check_number
from fastrec.storage import as_path, publish

if TYPE_CHECKING:
    from fastrec.reading.media import File

Entries = Iterator[tuple[str, Tensor]]

SUFFIXES = (".safetensors",)
BATCH = 16  # pictures and frames
SAMPLE = 1 << 15  # components from which the principal axes are found


def write_components(
    arrays: Mapping[Any, Any] | Iterable[tuple[Any, Any]], out: Where, *, overwrite: bool = False
) -> None:
    """Writes {item id: array}, or such pairs one at a time, as a components file in half precision.

    An array is [count, width], [width] for one component, or [rows, columns, width] for a grid of regions.
    """
    entries = arrays.items() if isinstance(arrays, Mapping) else arrays
    _write(entries, claim_file(out, SUFFIXES, overwrite), {})


def embed(
    media: Where,
    out: Where,
    *,
    backbone: str = BACKBONE,
    width: int = WIDTH,
    frames: int = FRAMES,
    device: Device = None,
    overwrite: bool = False,
    progress: bool = True,
) -> dict[str, str]:
    """Writes the components of a folder or zip of pictures and videos, each named by its item's id.

    backbone: a timm model, or "local-dir:FOLDER".
    width: how many principal components are kept; 0 keeps the backbone's features as they are.
    frames: the most frames of a video.
    -> the files that could not be read, each with the reason.
    """
    width, frames = check_number("width", width, int, 0, 2**16), check_number("frames", frames, int, 1, 4096)
    path, where = claim_file(out, SUFFIXES, overwrite), choose_device(device)
    try:
        import_timm()
        from fastrec.reading.media import listing
    except ImportError as error:
        raise ValueError(
            f"embed needs {error.name}: install fastrec's extra, pip install '.[embed]'"
        ) from None
    skipped: dict[str, str] = {}
    with listing(media) as files:
        _check_names(files, media)
        network = Backbone(backbone, where)
        random.Random(0).shuffle(files)  # so that the first are a fair sample
        entries = network.features(_tracked(files) if progress else files, frames, skipped)
        about = {"media": str(as_path(media).absolute()), "backbone": backbone, "frames": str(frames)}
        _write(_reduced(entries, width), path, about)
    return dict(sorted(skipped.items()))


def import_timm() -> Any:
    """timm imports torchvision, whose build on PyPI cannot load its compiled ops beside a CPU build of torch.

    Backbones use none of them, but the import fails unless two are declared.
    """
    try:
        return importlib.import_module("timm")
    except RuntimeError as error:
        if "torchvision::nms does not exist" not in str(error):
            raise
    for name in "nms", "qnms":
        torch.library.define(
            f"torchvision::{name}", "(Tensor dets, Tensor scores, float threshold) -> Tensor"
        )
    return importlib.import_module("timm")


class Backbone:
    def __init__(self, name: str, device: torch.device) -> None:
        timm = import_timm()
        try:
            model = timm.create_model(name, pretrained=True)
        except Exception as error:  # timm, the hub and the network each have errors of their own
            raise ValueError(f"cannot load the backbone {name!r}: {error}") from None
        self.model: Any = model.eval().to(device, memory_format=torch.channels_last)
        config = timm.data.resolve_model_data_config(model)
        self.size, self.device = config["input_size"][:0:-1], device
        self.mean, self.std = (255 * torch.tensor(config[key], device=device) for key in ("mean", "std"))

    def features(self, files: Iterable["File"], frames: int, skipped: dict[str, str]) -> Entries:
        """[rows, columns, width] for each picture, and [frames, width] for each video."""
        waiting: list[tuple[str, bool, int]] = []  # an id, whether it is a video, and its number of images
        images: list[Any] = []

        def flush() -> Entries:
            grids = torch.cat([self.grids(images[i : i + BATCH]) for i in range(0, len(images), BATCH)])
            for (name, moves, _), own in zip(waiting, grids.split([w[2] for w in waiting]), strict=True):
                yield name, own.mean((1, 2)) if moves else own[0]
            del waiting[:], images[:]

        any_read = False
        for file in files:
            try:
                seen = file.read(frames, self.size)
            except Exception as error:  # a damaged file can raise almost anything in a decoder
                skipped[str(file.name)] = _reason(error)
                continue
            own, any_read = seen if isinstance(seen, list) else [seen], True
            waiting.append((file.name.stem, own is seen, len(own)))
            images += own
            if len(images) >= BATCH:
                yield from flush()
        if not any_read:
            raise ValueError("no file could be read; {}: {}".format(*min(skipped.items())))
        if images:
            yield from flush()

    @torch.no_grad()
    def grids(self, images: list[Any]) -> Tensor:
        """The last feature maps, [images, rows, columns, width]."""
        pixels = (torch.from_numpy(np.stack(images)).to(self.device) - self.mean) / self.std
        x = self.model.forward_features(pixels.permute(0, 3, 1, 2)).float().cpu()
        if x.ndim == 4:
            channels_last = x.shape[3] == self.model.num_features != x.shape[1]
            return x if channels_last else x.permute(0, 2, 3, 1)
        side = math.isqrt(x.shape[1] - getattr(self.model, "num_prefix_tokens", 0))  # patches come last
        return x[:, -side * side :].unflatten(1, (side, side)) if x.ndim == 3 else x[:, None, None]


def _reduced(entries: Entries, width: int) -> Entries:
    """Projects on the principal axes of the first entries."""
    sample, count = [], 0
    for name, x in entries:
        sample.append((name, x))
        if (count := count + x[..., 0].numel()) >= SAMPLE or not 0 < width < x.shape[-1]:
            break
    if not 0 < width < x.shape[-1]:
        yield from chain(sample, entries)
        return
    rows = torch.cat([x.flatten(0, -2) for _, x in sample])
    mean = rows.mean(0)
    axes = torch.linalg.eigh((rows.sub_(mean).T @ rows).double())[1][:, -width:].flip(1).float()
    del rows
    for name, x in chain(sample, entries):
        yield name, (x - mean) @ axes


def _tracked(files: list["File"]) -> Iterator["File"]:
    """A bar on a terminal, and elsewhere a line for each tenth."""
    console = Console(stderr=True, highlight=False)
    bar = track(files, "embedding", console=console, transient=True) if console.is_terminal else files
    for done, file in enumerate(bar, 1):
        yield file
        if not console.is_terminal and done * 10 // len(files) > (done - 1) * 10 // len(files):
            console.print(f"read {done:,} of {len(files):,} files")


def _reason(error: Exception) -> str:
    if type(error).__name__ == "UnidentifiedImageError":
        return "it is no picture of a known format"
    return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _check_names(files: list["File"], media: Where) -> None:
    first: dict[str, File] = {}
    for file in files:
        if file.is_media and (other := first.setdefault(file.name.stem, file)) is not file:
            raise ValueError(f"{other.name} and {file.name} are both named for item {file.name.stem!r}")
    if not first:
        raise ValueError(f"{media} holds no pictures or videos")


def _write(entries: Iterable[tuple[Any, Any]], path: Path, about: dict[str, str]) -> None:
    publish(path.parent, {path.name: lambda to: components.write(to, entries, about)})
