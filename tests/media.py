"""Generated media, and a tiny backbone that needs no download."""

import numpy as np
import pytest
import torch

from fastrec.recommender.embedding import import_timm


def save_backbone(folder, name="test_resnet", size=64):
    """A timm model with random weights. -> its name for `embed`"""
    timm = import_timm()
    torch.manual_seed(0)
    options = {"img_size": size} if "vit" in name else {"zero_init_last": False}
    model = timm.create_model(name, **options)
    model.pretrained_cfg["input_size"] = 3, size, size
    timm.models.save_for_hf(model, folder, model_args=options, safe_serialization=True)
    return f"local-dir:{folder}"


def save_video(path, frames, rotation=0):
    """frames: [count, height, width, 3] bytes."""
    av = pytest.importorskip("av")  # here, so that the GPU's tests are collected without it
    with av.open(path, "w") as video:
        size = {"height": frames[0].shape[0], "width": frames[0].shape[1]}
        stream = video.add_stream("libvpx" if path.suffix == ".webm" else "mpeg4", rate=5, **size)
        if rotation:
            stream.set_display_rotation(rotation)
        for frame in frames:
            video.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame, np.uint8))))
        video.mux(stream.encode())
