"""A wheel made from the sdist is whole: it trains outside the checkout."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from tests.logs import small_log

ROOT = Path(__file__).parents[1]


def test_wheel_from_the_sdist_trains_elsewhere(tmp_path):
    def python(*args, **options):
        return subprocess.run([sys.executable, *args], cwd=tmp_path, check=True, text=True, **options)

    # Without the link fastrec/kernels, as on systems that keep no links.
    for name in ("csrc", "fastrec", "kernels"):
        shutil.copytree(
            ROOT / name, tmp_path / "source" / name, ignore=shutil.ignore_patterns("kernels", "*.so")
        )
    for name in ("pyproject.toml", "MANIFEST.in", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, tmp_path / "source")
    # The optimiser would take most of the time, and every other test runs on its work.
    setup = (ROOT / "setup.py").read_text().replace('"-O3"', '"-O0"')
    # As on Arm, with one instruction set.
    (tmp_path / "source/setup.py").write_text(setup.replace('== "x86_64"', '== ""'))
    bindings = tmp_path / "source/csrc/bindings.cpp"
    bindings.write_text(bindings.read_text().replace("#ifdef __x86_64__", "#if 0"))
    # As on systems without nvcc.
    python("-m", "build", "--no-isolation", "--outdir", "dist", "source", env=os.environ | {"NVCC": ""})
    with zipfile.ZipFile(*(tmp_path / "dist").glob("*.whl")) as wheel:
        assert {"fastrec/kernels/attention.py", "fastrec/py.typed"} <= set(wheel.namelist())
        assert not any("_cuda" in name for name in wheel.namelist())
        wheel.extractall(tmp_path / "site")

    small_log().to_parquet(tmp_path / "log.parquet")
    installed = {"env": os.environ | {"PYTHONPATH": "site"}, "stdout": subprocess.PIPE}
    assert "site/fastrec/_C" in python("-c", "import fastrec._C as C; print(C.__file__)", **installed).stdout
    python("-m", "fastrec", "train", "log.parquet", "--out", "run", "--epochs", "1", **installed)
    assert (tmp_path / "run" / "report.html").exists()
    assert (
        len(python("-m", "fastrec", "recommend", "run", "--user", "1", **installed).stdout.splitlines()) == 11
    )
