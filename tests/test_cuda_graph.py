"""Capturing a CUDA graph beside other threads and streams."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from fastrec import replay
from tests.trainings import assert_alike, fit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def test_cuda_request_from_another_thread_does_not_break_a_capture(monkeypatch):
    options = {"device": "cuda", "precision": "float32", "batch_size": 12}
    served = fit("bce", **options)
    expected, responses, capture = served.recommend(), [], replay.capture

    def capture_while_serving(work, device):
        def serve_and_work():
            with ThreadPoolExecutor(1) as executor:  # The request allocates, copies and synchronizes.
                responses.append(executor.submit(served.recommend).result())
            return work()

        return capture(serve_and_work, device)

    monkeypatch.setattr(replay, "capture", capture_while_serving)
    assert_alike(fit("bce", **options), served)
    assert responses and all(response.equals(expected) for response in responses)


def test_cuda_warm_up_runs_on_a_side_stream_in_order_with_the_callers():
    streams, total = [], torch.zeros((), device="cuda")

    def add_to_total(x):
        streams.append(torch.cuda.current_stream())
        total.add_(x)

    run_step = replay.Replay(add_to_total, total.device)
    for _ in range(6):
        torch.cuda._sleep(10**7)  # The side stream must wait for the input that follows.
        run_step(total + 1)
    assert total.item() == 63
    assert len(streams) == replay.WARM_UP + 1 and len(set(streams)) == 1
    assert streams[0] != torch.cuda.current_stream()
