"""The benchmarks check what they time, and the page of figures is that of its CSV."""

import json
import shlex
import sys
from dataclasses import replace

import pytest
import torch

import fastrec
from bench import figures, ladder, page
from bench.baseline import PlainSASRec
from bench.gpu.__main__ import Stage, run_stage
from bench.gpu.baseline import PackedSASRec, convert_batch
from bench.peers import user_batches
from fastrec.bench import measure
from fastrec.bench.attention import flex
from fastrec.bench.case import Trial
from fastrec.bench.cases import CASES, JOBS, LAYERS, OPS
from fastrec.bench.measure import growth
from fastrec.bench.problem import Draw, WrongResult
from fastrec.ops import self_attention
from fastrec.settings import Settings

CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def quick(monkeypatch):
    monkeypatch.setattr(measure, "SAMPLE", 1e-6)
    monkeypatch.setattr(measure, "growth", lambda *_: None)
    monkeypatch.setattr(measure, "product_rate", lambda *_: 1e11)
    monkeypatch.setattr(measure, "copy_rate", lambda *_: 1e10)


def test_every_op_and_layer_has_a_case():
    assert {*fastrec.ops.__all__, *fastrec.nn.__all__} - set(CASES) == {"accelerate"}


@pytest.mark.parametrize("case", OPS + LAYERS, ids=lambda case: case.name)
def test_all_forms_agree(case):
    count = len(case.sizes)
    trials = [Trial((1,) * count), replace(case.drawn(0), shape=(70, 9, 2, 5)[:count], dtype="bfloat16")]
    trials += [replace(trial, shape=(70, 9, 2, 5)[:count]) for trial in case.trials]
    for trial in {str(trial): trial for trial in trials}.values():
        for backward in case.passes:
            result = case.run(trial, CPU, backward=backward, seconds=0)
            assert result.ratio("eager") > 0
            assert not result.notes


@pytest.mark.parametrize("case", JOBS, ids=lambda case: case.name)
def test_jobs(case):
    options = {"model": "dumn"} if "model" in case.options else {}
    assert case.run(Trial((30, 40, 20), options), CPU, seconds=0).seconds["fastrec"] > 0


@pytest.mark.parametrize(
    ("name", "wrong", "message"),
    [
        (
            "layer_norm",
            lambda x, gain, shift: fastrec.ops.linear(x, torch.eye(64)) * gain + shift,
            "output 1",
        ),
        (
            "orthogonal_project",
            lambda x, d, op=fastrec.ops.orthogonal_project: op(x, d.detach()) + 0 * d,
            "gradient 2",
        ),
        ("dropout", lambda x, p: x * 1, "dropout changes"),
    ],
)
def test_a_wrong_result_is_never_timed(monkeypatch, command, name, wrong, message):
    monkeypatch.setattr(fastrec.ops, name, wrong)
    with pytest.raises(WrongResult, match=message):
        CASES[name].run(Trial((1024, 64)), CPU)
    status, out, errors = command("bench", name, "--shape", "1024x64", "--no-compile")
    assert status == 1
    assert "FAILED" in errors
    assert not any(line.startswith(f"{name} 1024x64 ") for line in out.splitlines())


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_memory_is_the_peak_of_a_call():
    assert 60e6 < growth(lambda: torch.ones(1 << 24).sum()) < 80e6


def test_the_sweep_follows_its_seed():
    case = CASES["masked_softmax"]
    assert case.drawn(1) == case.drawn(1) != case.drawn(2)


def test_flex_attention_as_a_rival():
    """A CPU runs only its forward pass."""
    offsets, draw = torch.tensor([0, 3, 40, 41]), Draw(CPU, torch.float32)
    form, qkv = flex(offsets), [draw(41, 2, 16).detach() for _ in "qkv"]
    with pytest.warns(UserWarning, match="without torch.compile"):
        out = form.back(form.call(*form.into(*qkv)))
    torch.testing.assert_close(out, fastrec.ops.attention(*qkv, offsets))


def test_the_command(command, tmp_path):
    arguments = (
        "attention --shape 3x20x2x8 --set dropout=0.1 --set lengths=full --dtype bfloat16 --no-compile"
    )
    status, out, errors = command("bench", *arguments.split(), "--json", "--plot", str(tmp_path / "plot.png"))
    forward, both = json.loads(out)["results"]
    assert status == 0
    assert (
        forward["case"] == both["case"] + ", forward" == "attention 3x20x2x8, dropout=0.1, bfloat16, forward"
    )
    assert both["vs_eager"] == both["rivals"]["eager"]["seconds"] / both["seconds"]
    assert 0 < forward["roofline_share"] * forward["seconds"] < both["roofline_share"] * both["seconds"]
    assert "vs eager" in errors
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
    assert "sequences x length x heads x width" in command("bench", "--list")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("atention", "no case 'atention'"),
        ("attention --shape 3x4", "sequences x length x heads x width"),
        ("dropout --shape 0x4", "positive whole numbers"),
        ("dropout --shape 99999999999x99999", "too much for this machine"),
        ("attention --shape 1x9999999x1x1 --set dropout=0", "too long to time"),
        ("dropout --set p=1", "no option 'p'"),
        ("dropout --set dropout=much", "must be a number"),
        ("attention --set lengths=odd", "one of 'full'"),
        ("dropout --dtype int8", "dtype must be"),
        ("dropout --device meta", "cannot be used"),
        ("dropout --plot plot.txt", "must end in"),
        ("--shape 3x4", "need an OP"),
        ("train --sweep 2", "for ops and layers"),
        ("train --dtype float16", "float32"),
    ],
)
def test_mistakes(command, arguments, message):
    status, out, errors = command("bench", *arguments.split())
    assert (status, out, errors.count("\n")) == (2, "", 1)
    assert message in errors


@pytest.mark.parametrize("negatives", [None, torch.randint(9, (3, 5))])
def test_every_rung_of_the_ladder_has_the_baselines_loss(negatives):
    batch, losses = (torch.randint(9, (3, 6)), negatives, torch.tensor([5, 1, 3])), []
    for height in range(len(ladder.RUNGS)):
        torch.manual_seed(0)
        losses.append(ladder.Rung(9, Settings(dim=8, dropout=0), height)(*batch))
    torch.testing.assert_close(losses, losses[:1] * len(losses))


def test_a_share_of_an_epoch_spans_its_lengths():
    def firsts(steps):
        return sorted(int(batch.min()) for batch in user_batches(torch.arange(95), 10, True, steps))

    assert (firsts(None), firsts(3), firsts(-2)) == ([*range(0, 100, 10)], [10, 40, 70], [70, 80])


def test_the_page_is_that_of_the_csv():
    text = page.PAGE.read_text()
    assert text.count("<!-- end -->") > 10
    assert page.filled(text, figures.read(page.CSV)) == text, "run python -m bench.page"


def test_gpu_baseline_equals_the_padded_baseline(monkeypatch):
    def attend_like_flash(qkv, offsets, **options):
        """Leaves NaN in the output and the gradient of the padding."""
        is_padding = (torch.arange(len(qkv)) >= offsets[-1])[:, None, None]
        qkv = qkv.clone()
        qkv.register_hook(lambda grad: grad.masked_fill(is_padding[..., None], torch.nan))
        return self_attention(qkv, offsets, **options).masked_fill(is_padding, torch.nan)

    monkeypatch.setattr("fastrec.ops.self_attention", attend_like_flash)
    settings = Settings(dim=20, heads=2, max_len=6, dropout=0.0)
    packed = PackedSASRec(30, settings)
    (padded := PlainSASRec(30, settings)).load_state_dict(packed.state_dict())
    windows, negatives = torch.randint(30, (2, 7)), torch.randint(30, (2, 6))
    lengths = torch.tensor([6, 3])
    is_token = torch.arange(6) < lengths[:, None]
    positions = lengths[:, None] - 1 - torch.arange(6)
    items, positions, targets, packed_negatives = (
        torch.cat([x[is_token], x.new_zeros(4)])
        for x in (windows[:, :-1], positions, windows[:, 1:], negatives)
    )
    batch = convert_batch((items, positions, torch.tensor([0, 6, 9]), None, targets, packed_negatives, None))
    losses = packed(batch), padded(windows, negatives, lengths)
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in (packed, padded)))


def test_gpu_check_stage_keeps_its_log_on_timeout(tmp_path):
    def make_command(code):
        return shlex.join([sys.executable, "-c", code])

    log_path, succeed = tmp_path / "stage.log", make_command("print(6 * 7)")
    assert run_stage(Stage(60, [succeed]), log_path) == "passed"
    assert run_stage(Stage(60, [make_command("exit(1)"), succeed]), log_path) == "FAILED"
    assert "42" in log_path.read_text()
    assert (
        run_stage(Stage(2, [succeed, make_command("import time; time.sleep(60)")]), log_path) == "TIMED OUT"
    )
    assert "42" in log_path.read_text()
