import subprocess
import sys

import pytest

from fastrec.ops.dispatch import CUDA, HAS_TRITON


@pytest.mark.skipif(not HAS_TRITON, reason="needs Triton")
def test_launches_fit_their_cards():
    """In a process of its own, because this one runs Triton's interpreter."""
    done = subprocess.run([sys.executable, "-m", "tests.gpu_compile"], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.count("attention_bwd_dkv_kernel") == 12
    assert done.stdout.count("linear_bwd_kernel") == 12
    assert done.stdout.count("softmax_bwd_kernel") == 6
    assert done.stdout.count("memory_own_backward") == (21 if CUDA else 0)  # 3 dtypes x 7 architectures
