"""The .cu files run on the CPU, under AddressSanitizer. tests/shim/cuda_runtime.h says how."""

import os
import re
import shlex
import subprocess
import sys
import sysconfig
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
import pytest

ROOT = Path(__file__).parents[1]
CXX = shlex.split(os.environ.get("CXX", "g++"))
FLAGS = ["-std=c++17", "-fPIC", "-fno-strict-aliasing", "-Itests/shim"]
# A misaligned vector access works on a CPU, but is a fault on a GPU.
CHECKED = ["-O1", "-g1", "-fsanitize=address,alignment", "-fno-sanitize-recover"]
ENV = os.environ | {"ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0"}

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs GCC's sanitizers")


def cxx(*args):
    return subprocess.check_output([*CXX, *FLAGS, *args], cwd=ROOT, text=True).strip()


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    program = tmp_path_factory.mktemp("shim") / "planted"
    cxx(*CHECKED, "-xc++", "tests/shim/planted.cu", "-o", program)
    return lambda fault: subprocess.run([program, fault], env=ENV, capture_output=True, text=True)


def test_a_sound_kernel_passes(planted):
    assert planted("none").returncode == 0


@pytest.mark.parametrize(
    ("fault", "finding"),
    [
        ("barrier", "wrong result"),
        ("shared_index", "global-buffer-overflow"),
        ("global_index", "heap-buffer-overflow"),
        ("shuffle", "never comes"),
    ],
)
def test_a_planted_fault_is_caught(planted, fault, finding):
    done = planted(fault)
    assert done.returncode != 0
    assert finding in done.stderr


def test_the_kernels_pass_their_ops_tests(tmp_path):
    def compile_one(source):
        headers = [f"-I{pybind11.get_include()}", f"-I{sysconfig.get_path('include')}"]
        flags = CHECKED if source.suffix == ".cu" else headers
        cxx(*flags, "-xc++", "-c", source.relative_to(ROOT), "-o", made := tmp_path / f"{source.name}.o")
        return made

    with ThreadPoolExecutor() as pool:
        objects = pool.map(compile_one, (ROOT / "csrc/cuda").glob("*.c*"))
        cxx(*CHECKED, "-shared", *objects, "-o", module := tmp_path / "_cuda.so")
    preload = " ".join(cxx(f"-print-file-name={name}.so") for name in ("libasan", "libstdc++"))
    tests = [f"tests/ops/test_{name}.py" for name in ("memory", "projection", "self_check")]
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-p", "tests.shim", "-k", "cpu-cuda", *tests],
        cwd=ROOT,
        env=ENV | {"LD_PRELOAD": preload, "FASTREC_SHIM": str(module)},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 50
