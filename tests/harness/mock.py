"""Building the mocks of tests/host, once for each state of their sources."""

import fcntl
import hashlib
import importlib.util
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[2]
SOURCES, INCLUDE = ROOT / "tests/host", ROOT / "crates/symwin-kernels/include"


def hip_headers():
    """Triton's wheel has a copy of HIP's headers."""
    triton = importlib.util.find_spec("triton")
    return Path(triton.origin).parent / "backends/amd/include" if triton else "/opt/rocm/include"


def build_mock(*names, flags=()):
    command = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{INCLUDE}", *flags]
    command += [SOURCES / name for name in names]
    inputs = sorted([*SOURCES.glob("*.?pp"), *INCLUDE.glob("symwin/arch/host*")])
    key = hashlib.sha256(repr([command, *map(Path.read_text, inputs)]).encode()).hexdigest()
    library = ROOT / f"target/mocks/libmock-{key[:16]}.so"
    library.parent.mkdir(parents=True, exist_ok=True)
    with open(library.with_suffix(".lock"), "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not library.exists():
            subprocess.run([*command, "-o", library.with_suffix(".new")], check=True)
            library.with_suffix(".new").rename(library)
    return library


def build_ucx_wrapper(name):
    """The real UCX, with the functions of this file in front of its own."""
    ucx = Path(importlib.util.find_spec("libucx").origin).parent
    linked = ["-Wl,--no-as-needed", f"-Wl,-rpath,{ucx}/lib", ucx / "lib/libucp.so.0"]
    return build_mock(name, flags=[f"-I{ucx}/include", *linked])
