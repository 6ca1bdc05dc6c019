"""The shipped kernels, on the host and under ThreadSanitizer."""

import platform
import shutil
import subprocess
from pathlib import Path

HERE = Path(__file__).parent
KERNELS = HERE.parent / "crates/symwin-kernels"
COLLECTIVES = (
    "collective/barrier",
    "collective/gate",
    "collective/move",
    "collective/reduce",
    "message/transfer",
)


def sanitize(kernels, folder, program="host/races.cpp", names=COLLECTIVES, element="i32"):
    flags = ["-std=c++17", "-O1", "-g", "-fsanitize=thread", "-fno-strict-aliasing"]
    flags += ["-Wall", "-Wextra", "-Werror", f"-I{kernels}", f"-I{KERNELS}/include"]
    flags += [f"-DSW_TYPE={element}", "-DSW_OP=sum", "-DSW_RANKS=3", "-x", "c++"]
    sources = [kernels / f"{name}.cu" for name in names]
    sources.append(HERE / program)
    subprocess.run(["c++", *flags, *sources, "-o", folder / "races"], check=True)
    # Older sanitizers cannot start where addresses are randomised as widely as they now are.
    command = ["setarch", platform.machine(), "-R", folder / "races"]
    if subprocess.run([*command[:3], "true"], capture_output=True).returncode:
        command = command[3:]
    options = {"TSAN_OPTIONS": "halt_on_error=1", "PATH": "/usr/bin:/bin"}
    return subprocess.run(command, capture_output=True, text=True, env=options)


def test_the_kernels_have_no_race(tmp_path):
    run = sanitize(KERNELS / "kernels", tmp_path)
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_weakened_release_is_caught(tmp_path):
    call = shutil.copytree(KERNELS / "kernels", tmp_path / "kernels") / "call.cuh"
    step = "has_written ? arch::store_release("
    assert call.read_text().count(step) == 1
    call.write_text(call.read_text().replace(step, step.replace("release", "relaxed")))
    assert "ThreadSanitizer: data race" in sanitize(call.parent, tmp_path).stderr


def test_the_cluster_primitives_have_no_race(tmp_path):
    run = sanitize(KERNELS / "kernels", tmp_path, "cluster/races.cpp", names=())
    assert run.returncode == 0, run.stdout + run.stderr


def test_dispatch_and_combine_have_no_race(tmp_path):
    run = sanitize(KERNELS / "kernels", tmp_path, "host/experts_races.cpp", ["moe/experts"], "f32")
    assert run.returncode == 0, run.stdout + run.stderr


def test_the_memory_model_of_kernels_has_no_race(tmp_path):
    run = sanitize(KERNELS / "kernels", tmp_path, "device/races.cpp", names=())
    assert run.returncode == 0, run.stdout + run.stderr


def test_a_signal_that_does_not_acquire_is_caught(tmp_path):
    header = shutil.copytree(KERNELS / "include", tmp_path / "include") / "symwin/signal.cuh"
    header.write_text(
        header.read_text().replace("seen = arch::load_acquire", "seen = arch::load_relaxed")
    )
    run = sanitize(tmp_path / "include", tmp_path, "device/races.cpp", names=())
    assert "ThreadSanitizer: data race" in run.stderr
