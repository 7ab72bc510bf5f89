"""`make gpu-check`: everything that needs a GPU, in stages, the most valuable first.

Each stage has a timeout and writes its log as it goes, so a run that is interrupted keeps its results.
A failure does not stop the later stages. With --rehearse, they run on a CPU at tiny sizes.
"""

import argparse
import os
import shlex
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple, TextIO

PYTHON = shlex.quote(sys.executable)
PYTEST = f"{PYTHON} -m pytest -v --tb=short -p no:cacheprovider"
PARALLEL = "-n auto --maxprocesses 14 --dist worksteal"  # Compilation takes most of the time.
# Without the caching allocator, each tensor is an allocation of its own, so any overrun is detected.
SANITIZER = (
    "env PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --error-exitcode 1 --report-api-errors no"
    " --kernel-name 'regex=^([a-z_]+_kernel$|_ZN7fastrec)'"
)
SHUTDOWN_SECONDS = 10  # between SIGINT, on which pytest prints its failures, and SIGKILL
REHEARSAL_TIMEOUT_FACTOR = 5


class Stage(NamedTuple):
    timeout_seconds: int
    commands: list[str]
    warm_up: str | None = None  # Fills the compilers' caches in parallel. Its exit status is ignored.


def get_stages(output_directory: Path, is_rehearsal: bool) -> dict[str, Stage]:
    flag = " --rehearse" if is_rehearsal else ""
    sanitizer, racecheck = ("", "") if is_rehearsal else (SANITIZER, f"{SANITIZER} --tool racecheck")

    def select_tests(paths: str, keywords: str = "") -> str:
        target = "around and float32 and not triton" if is_rehearsal else "cuda"  # A rehearsal runs a sample.
        return f"{PYTEST} {PARALLEL} {paths} -k '{target}{keywords and ' and '}{keywords}'"

    def make_benchmark_stage(name: str, timeout_seconds: int, selection: str) -> Stage:
        command = f"{PYTEST} --benchmark-quiet {selection}{flag}"
        table, csv = (shlex.quote(str(output_directory / f"{name}.{suffix}")) for suffix in ("md", "csv"))
        return Stage(timeout_seconds, [f"{command} -s --table={table} --csv={csv}"], f"{command} {PARALLEL}")

    training = "bench/test_gpu_training.py"
    memory_checks = (
        "around or head_widths or bad_offsets or empty or against or triton_fusions or is_launched"
    )
    return {
        "build": Stage(600, [f"{PYTHON} setup.py -q build_ext --inplace -j 2"]),
        "smoke": Stage(120, [f"{PYTHON} -m bench.gpu.smoke{flag}"]),
        "jobs": make_benchmark_stage("jobs", 300, f"{training} -k 'not quality'"),
        "quality": Stage(300, [f"{PYTEST} -s {training} -k quality{flag}"]),
        "tests": Stage(420, [select_tests("tests --ignore tests/test_embed.py")]),
        "ops": make_benchmark_stage("ops", 420, "bench/test_ops.py -k test_cuda"),
        "tune": Stage(300, [f"{PYTHON} -m bench.gpu.tune{flag}"]),
        "sanitizer": Stage(
            420,
            [
                f"{sanitizer} {select_tests('tests/ops', f'({memory_checks}) and not compile')}",
                f"{racecheck} {select_tests('tests/ops/test_memory.py', 'around and float32')}",
            ],
        ),
    }


def run_command(command: str, log: TextIO, deadline: float) -> int:
    """Returns the exit status. Raises TimeoutExpired at `deadline`, and leaves no process running."""
    print(f"$ {command}", file=log, flush=True)
    try:
        process = subprocess.Popen(shlex.split(command), stdout=log, stderr=log, start_new_session=True)
    except FileNotFoundError as error:
        print(error, file=log, flush=True)
        return 127
    try:
        return process.wait(deadline - time.monotonic())
    finally:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(process.pid, signal.SIGINT)
            process.wait(SHUTDOWN_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def run_stage(stage: Stage, log_path: Path) -> str:
    """Returns "passed", "FAILED" or "TIMED OUT"."""
    deadline = time.monotonic() + stage.timeout_seconds
    try:
        with log_path.open("w") as log:
            if stage.warm_up:
                with (
                    log_path.with_suffix(".warm-up.log").open("w") as warm_up_log,
                    suppress(subprocess.TimeoutExpired),
                ):
                    run_command(stage.warm_up, warm_up_log, deadline - stage.timeout_seconds / 2)
            statuses = [run_command(command, log, deadline) for command in stage.commands]
    except subprocess.TimeoutExpired:
        return "TIMED OUT"
    return "FAILED" if any(statuses) else "passed"


def main() -> bool:
    """Returns whether all stages passed."""
    parser = argparse.ArgumentParser("python -m bench.gpu", description=__doc__)
    parser.add_argument(
        "stages", nargs="*", help=f"of {', '.join(get_stages(Path(), False))}; by default all"
    )
    parser.add_argument("--output-directory", type=Path, default=Path("results"))
    parser.add_argument("--rehearse", action="store_true")
    args = parser.parse_args()
    stages = get_stages(args.output_directory, args.rehearse)
    if unknown := [name for name in args.stages if name not in stages]:
        parser.error(f"unknown stage {unknown[0]!r}; expected one of {', '.join(stages)}")
    os.environ |= {"PYTHONUNBUFFERED": "1", "OMP_NUM_THREADS": "1"}
    if args.rehearse:
        os.environ |= {"TRITON_INTERPRET": "1", "CUDA_VISIBLE_DEVICES": ""}
        gpu_name = "rehearsal on a CPU"
    else:
        import torch

        if not torch.cuda.is_available():
            parser.error("torch finds no GPU; pass --rehearse (make gpu-rehearse) to run without one")
        gpu_name = torch.cuda.get_device_name()

    args.output_directory.mkdir(parents=True, exist_ok=True)
    all_passed = True
    with (
        (args.output_directory / "summary.txt").open("a") as summary,
        TemporaryDirectory() as cache_directory,
    ):
        os.environ["FASTREC_CACHE_DIR"] = cache_directory  # No earlier self-check counts.
        for name in args.stages or stages:
            stage, start = stages[name], time.monotonic()
            if args.rehearse:
                stage = stage._replace(timeout_seconds=stage.timeout_seconds * REHEARSAL_TIMEOUT_FACTOR)
            status = run_stage(stage, args.output_directory / f"{name}.log")
            all_passed &= status == "passed"
            for file in summary, sys.stdout:
                print(
                    f"{gpu_name}: {name} {status} in {time.monotonic() - start:.0f} s", file=file, flush=True
                )
    return all_passed


if __name__ == "__main__":
    sys.exit(not main())
