import os
import signal
import sys

import pytest
import torch
from hypothesis import HealthCheck, settings

from fastrec import cli
from fastrec.ops import dispatch, self_check

if dispatch.HAS_TRITON and not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is first imported
    from triton.runtime import interpreter

    # The interpreter ignores a launch's options, so this is what makes `tl.device_assert` raise.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(
        debug=True, sanitize_overflow=False
    )

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=20, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
pytest.register_assert_rewrite("tests.ops.harness")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def kernel_checks(request, monkeypatch, tmp_path_factory):
    """Turns the self-check off, or a wrong kernel would pass its tests by falling back to the reference.

    With the marker `self_check` it is on, and starts without results.
    """
    if request.node.get_closest_marker("self_check"):
        monkeypatch.setenv("FASTREC_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
    else:
        monkeypatch.setattr(self_check, "_get_failure", lambda *_: None)
    self_check.forget_results()


@pytest.fixture(autouse=True)
def interruptible():
    """A shell has its background jobs ignore Ctrl-C."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs `fastrec` with the given arguments. -> (status, output, errors)"""

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["fastrec", *arguments])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code or 0, *capsys.readouterr()

    return run
