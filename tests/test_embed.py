import io
import shutil
import sys
import zipfile
from pathlib import PurePosixPath

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

import fastrec
from fastrec.data.components import Components
from fastrec.reading.media import File, listing, thumbnails
from fastrec.recommender import embedding
from tests.media import save_backbone, save_video

RAMP = np.linspace(0, 255, 48 * 32).reshape(48, 32).astype(np.uint8)


@pytest.fixture(scope="module")
def backbone(tmp_path_factory):
    return save_backbone(tmp_path_factory.mktemp("backbone"))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "media" / "more").mkdir(parents=True)
    rng = np.random.default_rng(0)
    for name in ["007.png", "7.JPG", "NA.webp", "é.v2.png", *(f"../{i}0.png" for i in range(20))]:
        Image.fromarray(rng.integers(256, size=(4, 3, 3), dtype=np.uint8)).resize((30, 40)).save(
            folder / name
        )
    save_video(folder / "long.mp4", rng.integers(256, size=(30, 32, 32, 3)))
    save_video(folder / "short.webm", rng.integers(256, size=(2, 32, 32, 3)))
    return folder.parent


def embedded(media, backbone, **options):
    out = media.parent / "c.safetensors"
    skipped = fastrec.embed(media, out, backbone=backbone, **{"progress": False, "overwrite": True} | options)
    found = Components.read(out)
    arrays = {
        name: found.spans.values[a:b].clone()
        for name, a, b in zip(found.items.ids, *found.spans[1:], strict=True)
    }
    return arrays, found, skipped


def read(path, frames=4):
    return File(PurePosixPath(path.name), lambda: path.open("rb")).read(frames)


def test_pictures_give_grids_and_videos_frames(folder, backbone, capsys):
    arrays, found, skipped = embedded(folder, backbone, width=8, frames=5, progress=True)
    assert not skipped
    assert len(arrays) == 26
    shapes = {name: tuple(arrays[name].shape) for name in ("007", "7", "NA", "é.v2", "long", "short")}
    assert list(shapes.values()) == [(4, 8)] * 4 + [(5, 8), (2, 8)]
    assert found.columns[found.items.encode(["7", "long"])].tolist() == [2, 0]
    assert found.spans.values.dtype == torch.float16
    assert "read 26 of 26 files" in capsys.readouterr().err


def test_the_reduction_is_to_principal_components(folder, backbone, monkeypatch):
    full, reduced = (embedded(folder, backbone, width=width)[0] for width in (0, 3))
    x, y = (torch.cat(list(arrays.values())).float() for arrays in (full, reduced))
    assert x.shape[1] == 96
    u, s, _ = torch.linalg.svd(x - x.mean(0), full_matrices=False)
    torch.testing.assert_close(y.abs(), (u * s)[:, :3].abs(), atol=0.01 * y.abs().max(), rtol=0)
    monkeypatch.setattr(embedding, "SAMPLE", 40)  # the files after the sample are written too
    assert embedded(folder, backbone, width=3)[0].keys() == full.keys()


def test_a_zip_gives_the_same_as_its_folder(folder, backbone):
    archive = shutil.make_archive(folder, "zip", folder)
    torch.testing.assert_close(embedded(folder.parent / archive, backbone)[0], embedded(folder, backbone)[0])


def test_a_transformer_gives_a_grid_of_patches(folder, tmp_path):
    arrays, found, _ = embedded(folder, save_backbone(tmp_path / "vit", "test_vit", 48))
    assert (len(arrays["7"]), found.columns.max()) == (9, 3)


def test_unreadable_files_are_listed(folder, backbone):
    whole = (folder / "more" / "long.mp4").read_bytes()
    playlist = b"ffconcat version 1.0\nfile more/long.mp4\n"
    bad = {"cut.mp4": whole[:200], "empty.png": b"", "list.mkv": playlist, "notes.txt": b"hello"}
    for name, content in (
        bad | {".DS_Store": b"", "half.png": (folder / "00.png").read_bytes()[:90]}
    ).items():
        (folder / name).write_bytes(content)
    arrays, _, skipped = embedded(folder, backbone)
    assert skipped.keys() == {*bad, "half.png"}
    assert all(skipped.values())
    assert len(arrays) == 26


@pytest.mark.parametrize("kind", ["grey", "deep", "cmyk", "palette", "transparent", "rotated"])
def test_odd_pictures_look_as_a_viewer_shows_them(kind):
    grey, options = Image.fromarray(RAMP), {"format": "PNG"}
    if kind in ("cmyk", "rotated"):
        exif = Image.Exif()
        exif[0x0112] = 6 if kind == "rotated" else 1
        options = {"format": "JPEG", "exif": exif, "quality": 95}
    image = {
        "grey": grey,
        "deep": Image.fromarray(RAMP.astype(np.uint16) * 257),
        "cmyk": grey.convert("CMYK"),
        "palette": grey.convert("P"),
        "transparent": Image.merge("LA", [Image.new("L", grey.size), ImageOps.invert(grey)]),
        "rotated": grey.rotate(90, expand=True),
    }[kind]
    image.save(file := io.BytesIO(), **options)
    seen = File(PurePosixPath("x.png"), lambda: io.BytesIO(file.getvalue())).read(1)
    np.testing.assert_allclose(np.asarray(seen, int), RAMP[:, :, None].repeat(3, 2), atol=4)


def test_frames_are_evenly_spaced_and_upright(tmp_path):
    frames = np.arange(0, 240, 20, dtype=np.uint8)[:, None, None, None] * np.ones((32, 48, 3), np.uint8)
    save_video(tmp_path / "a.mov", frames, rotation=90)
    first, *rest = map(Image.fromarray, frames)
    first.save(tmp_path / "a.gif", save_all=True, append_images=rest)
    for name, size in ("a.mov", (32, 48)), ("a.gif", (48, 32)):
        seen = read(tmp_path / name)
        assert [np.asarray(x).mean() for x in seen] == pytest.approx([20, 80, 140, 200], abs=5)
        assert seen[0].size == size


def test_mistakes_are_named_and_leave_no_file(folder, backbone, tmp_path, monkeypatch):
    def refused(text, media=folder, out=tmp_path / "out.safetensors", **options):
        with pytest.raises((ValueError, OSError), match=text):
            fastrec.embed(media, out, **{"backbone": backbone, "progress": False} | options)
        assert [path.name for path in tmp_path.iterdir()] == ["media"]

    (empty := folder / "empty").mkdir()
    refused("no such folder or zip", folder / "nowhere")
    refused("neither a folder nor", folder / "00.png")
    refused("holds no pictures", empty)
    refused("must end in .safetensors", out=folder / "00.png")
    refused("cannot load the backbone 'nonet'", backbone="nonet")
    refused("frames must be", frames=0)
    (empty / "00.jpg").touch()
    refused(r"no file could be read; 00\.jpg", empty)
    refused("both named for item '00'")
    monkeypatch.setitem(sys.modules, "timm", None)
    refused(r"needs timm.*\[embed\]")


@pytest.mark.parametrize("grey", [np.float32(0.5), np.int32(128), np.uint16(32896)])
def test_deep_grey_keeps_its_brightness(grey, tmp_path):
    Image.fromarray(np.full((4, 4), grey)).save(tmp_path / "a.tiff")
    assert (thumbnails(tmp_path, ["a"], 1)["a"] == 128).all()


def test_names_in_a_zip_and_linked_folders(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("dir\\cafXX.jpg", b"")
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(b"cafXX", "café".encode()))
    (tmp_path / "linked").symlink_to(tmp_path.parent)
    for source, expected in (tmp_path / "a.zip", ["café"]), (tmp_path, ["a", "linked"]):
        with listing(source) as files:
            assert [file.name.stem for file in files] == expected
