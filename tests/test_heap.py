import os
import platform
import subprocess
import sys

import pytest

from fastrec.train import heap

PROGRAM = """
import resource, runpy, sys
def faults():
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    blocks = [b"x" * (20 << 20) for _ in range(6)]
    return resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
with runpy.run_path(sys.argv[1])["kept"]():
    first, inside = faults(), faults()
faults()
assert 4 * inside < min(first, faults())
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="tunes glibc")
def test_freed_memory_is_kept_only_while_training():
    plain = {k: v for k, v in os.environ.items() if not k.startswith(("MALLOC_", "GLIBC_"))}
    subprocess.run([sys.executable, "-c", PROGRAM, heap.__file__], check=True, env=plain)
