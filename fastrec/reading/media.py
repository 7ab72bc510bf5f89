"""Pictures and videos in a folder or a zip file, each named by its item's id. Needs the `embed` extra."""

import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from os import PathLike
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

import av
import numpy as np
from PIL import Image, ImageOps

from fastrec.storage import as_path

PICTURES = {".avif", ".bmp", ".gif", ".jfif", ".jpeg", ".jpg", ".png", ".ppm", ".tif", ".tiff", ".webp"}
VIDEOS = {".3gp", ".avi", ".flv", ".m4v", ".mkv", ".mov", ".mp4", ".mpeg", ".mpg", ".ts", ".webm", ".wmv"}
# Both libraries go by a file's content, and know formats that run programs or fetch other files.
PICTURE_FORMATS = ["JPEG", "PNG", "GIF", "WEBP", "BMP", "TIFF", "PPM", "AVIF"]
VIDEO_OPTIONS = {"format_whitelist": "asf,avi,flv,gif,matroska,mov,mpeg,mpegts,mpegvideo"}


class File(NamedTuple):
    name: PurePosixPath  # within the folder or zip file
    open: Callable[[], IO[Any]]

    @property
    def is_media(self) -> bool:
        return self.name.suffix.lower() in PICTURES | VIDEOS

    def read(self, frames: int, size: tuple[int, int] | None = None) -> Image.Image | list[Image.Image]:
        """A picture, or up to `frames` evenly spaced frames of what moves: upright, RGB, and of `size`."""
        if not self.is_media:
            raise ValueError("its name ends as no picture's or video's does")
        with self.open() as file:
            if self.name.suffix.lower() in VIDEOS:
                return [_rgb(frame, size) for frame in _frames(file, frames)]
            Image.init()
            image = Image.open(file, formats=[name for name in PICTURE_FORMATS if name in Image.OPEN])
            if image.format not in ("MPO", "TIFF") and (count := getattr(image, "n_frames", 1)) > 1:
                return [_rgb(_seek(image, i), size) for i in _spaced(count, frames)]
            if size:  # a large JPEG decodes faster at a fraction of its size
                image.draft(None, (2 * max(size),) * 2)
            return _rgb(image, size)


@contextmanager
def listing(media: str | PathLike[str]) -> Iterator[list[File]]:
    """All files by name, in subfolders too, but for hidden ones."""

    def shown(files: list[File]) -> list[File]:
        kept = [f for f in files if not any(part.startswith((".", "__MACOSX")) for part in f.name.parts)]
        return sorted(kept, key=lambda file: file.name)

    path = as_path(media)
    if path.is_dir():
        # A broken link, or one to a folder, is reported as a file that cannot be read.
        paths = (p for p in path.rglob("*") if p.is_file() or p.is_symlink())
        yield shown(
            [File(PurePosixPath(p.relative_to(path).as_posix()), partial(p.open, "rb")) for p in paths]
        )
    elif not path.exists():
        raise FileNotFoundError(f"no such folder or zip file: {path}")
    else:
        try:
            archive = zipfile.ZipFile(path)
        except zipfile.BadZipFile:
            raise ValueError(f"{path} is neither a folder nor a sound zip file") from None
        with archive:
            members = (member for member in archive.infolist() if not member.is_dir())
            yield shown([File(_name(m), partial(archive.open, m)) for m in members])


def thumbnails(media: str | PathLike[str], names: list[str], frames: int) -> dict[str, np.ndarray]:
    """For those of the items that can be read, [height, width, 3], or [frames, height, width, 3]."""
    found: dict[str, np.ndarray] = {}
    with listing(media) as files:
        for file in (file for file in files if file.name.stem in names):
            with suppress(Exception):  # as in embed, which has listed it
                seen = file.read(frames)
                if isinstance(seen, list):
                    found[file.name.stem] = np.array([ImageOps.contain(x, (128, 128)) for x in seen])
                else:
                    found[file.name.stem] = np.asarray(ImageOps.contain(seen, (384, 384)))
    return found


def _name(member: zipfile.ZipInfo) -> PurePosixPath:
    """macOS writes UTF-8 without saying so, and some programs on Windows write backslashes."""
    name = member.filename
    if not member.flag_bits & 0x800:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return PurePosixPath(name.replace("\\", "/"))


def _spaced(count: int, most: int) -> list[int]:
    """The middles of up to `most` equal parts of `count` frames."""
    parts = min(count, most)
    return [(2 * i + 1) * count // (2 * parts) for i in range(parts)]


def _seek(image: Image.Image, frame: int) -> Image.Image:
    image.seek(frame)
    return image


def _frames(file: IO[bytes], most: int) -> Iterator[Image.Image]:
    # Headers often lack the count or get it wrong, and packets are counted without decoding them.
    with av.open(file, "r", container_options=VIDEO_OPTIONS) as video:
        if not video.streams.video:
            raise ValueError("it has no video stream")
        wanted = set(_spaced(sum(p.size > 0 and not p.is_discard for p in video.demux(video=0)), most))
    file.seek(0)
    found = False
    with av.open(file, "r", container_options=VIDEO_OPTIONS) as video:
        for i, frame in enumerate(video.decode(video=0)):
            if i in wanted:
                found = True
                yield frame.to_image().rotate(frame.rotation, expand=True)
    if not found:
        raise ValueError("it has no frames")


def _rgb(image: Image.Image, size: tuple[int, int] | None) -> Image.Image:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):  # deep grey, which Pillow would clip
        grey = np.asarray(image, np.float64)
        tops = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
        top = next((n for n in tops if grey.max() <= n), grey.max())
        image = Image.fromarray((grey * 255 / top).round().clip(0, 255).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    return image.resize(size, Image.Resampling.BICUBIC) if size else image
