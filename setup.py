"""Builds fastrec._C, and fastrec._cuda where there is nvcc.

Metadata and tool settings are in pyproject.toml.
"""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pybind11
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError
from setuptools.modified import newer_group

# Oldest first: of an inline function that several objects hold, the linker keeps the first copy,
# and that one must run on every processor that can reach it.
ISAS: dict[str, list[str]] = {"baseline": []}
if platform.machine() == "x86_64":
    ISAS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    ISAS["avx512"] = [*ISAS["avx2"], "-mavx512f", "-mavx512dq", "-mavx512bw", "-mavx512vl"]

OPENMP = [] if sys.platform == "darwin" else ["-fopenmp"]  # Apple's compiler has none
# No -ffast-math: reassociation breaks the vector exp and the fixed order of sums.
FLAGS = ["-std=c++17", "-O3", "-g0", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno", *OPENMP]

# NVCC= (empty) builds the CPU part alone.
NVCC = shutil.which(os.environ["NVCC"]) if "NVCC" in os.environ else shutil.which("nvcc")
NVCC_FLAGS = [
    "-std=c++17",
    "-O3",
    "--threads=0",
    "--expt-relaxed-constexpr",
    "-Xcompiler=-fPIC,-fvisibility=hidden",
]
GPU_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_89", "sm_90", "sm_100", "sm_120"]


def get_gencode_flags() -> list[str]:
    """Machine code for each architecture that this nvcc knows, and PTX, which any later GPU compiles."""
    supported = subprocess.run([NVCC, "--list-gpu-code"], capture_output=True, text=True).stdout.split()
    # The kernels use no instruction after sm_80, so the front end runs only twice.
    targets = ",".join(name for name in GPU_ARCHITECTURES[1:] if name in supported)
    return ["-gencode=arch=compute_75,code=sm_75", f"-gencode=arch=compute_80,code=[{targets},compute_80]"]


def files(pattern: str) -> list[str]:
    return sorted(map(str, Path("csrc").glob(pattern)))


class BuildPerIsa(build_ext):
    """Compiles the bindings once, and each CPU kernel once per instruction set."""

    def run(self) -> None:
        if self.inplace and not (self.force or self.editable_mode):  # `make build`, perhaps after pip's own
            self.extensions = [
                ext
                for ext in self.extensions
                if newer_group([*ext.sources, *ext.depends, __file__], self.get_ext_fullpath(ext.name))
            ]
        super().run()

    def build_extension(self, ext: Extension) -> None:
        if ext.name == "fastrec._cuda":
            return self.build_cuda(ext)

        def compile_one(source: str, isa: str) -> str:
            return self.compiler.compile(
                [source],
                output_dir=f"{self.build_temp}/{isa}",
                include_dirs=ext.include_dirs,
                macros=[("FASTREC_ISA", isa)],
                extra_postargs=FLAGS + ISAS[isa],
            )[0]

        jobs = [("csrc/bindings.cpp", "baseline")]
        jobs += [(source, isa) for isa in ISAS for source in files("cpu/*.cpp")]
        with ThreadPoolExecutor() as pool:
            objects = list(pool.map(lambda job: compile_one(*job), jobs))
        self.compiler.link_shared_object(
            objects, self.get_ext_fullpath(ext.name), extra_postargs=OPENMP, target_lang="c++"
        )

    def build_cuda(self, ext: Extension) -> None:
        """The runtime is linked statically, so the module loads beside any torch, and without a driver."""

        gencode_flags = get_gencode_flags()

        def nvcc(output: str, *args: str) -> str:
            Path(output).parent.mkdir(parents=True, exist_ok=True)
            if subprocess.run([NVCC, *NVCC_FLAGS, *gencode_flags, *args, "-o", output]).returncode:
                raise CompileError("nvcc failed, so CUDA tensors will take the reference")
            return output

        includes = [f"-I{folder}" for folder in (*ext.include_dirs, *self.include_dirs)]
        with ThreadPoolExecutor() as pool:
            objects = pool.map(lambda s: nvcc(f"{self.build_temp}/{s}.o", "-c", s, *includes), ext.sources)
            nvcc(self.get_ext_fullpath(ext.name), "-shared", *objects)


def extension(name: str, folder: str, *others: str, optional: bool = False) -> Extension:
    sources, headers = [*others, *files(f"{folder}/*.c*")], files("*.h") + files(f"{folder}/*.h")
    include = [pybind11.get_include()]
    return Extension(name, sources, depends=headers, include_dirs=include, optional=optional)


setup(
    packages=sorted({*find_packages(include=["fastrec*"]), "fastrec.kernels"}),
    package_dir={"fastrec.kernels": "kernels"},
    package_data={"fastrec": ["py.typed"], "fastrec.recommender": ["*.jinja"]},
    include_package_data=False,
    ext_modules=[
        extension("fastrec._C", "cpu", "csrc/bindings.cpp"),
        *([extension("fastrec._cuda", "cuda", optional=True)] if NVCC else []),
    ],
    cmdclass={"build_ext": BuildPerIsa},
)
