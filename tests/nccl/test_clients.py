"""Programs that were written for NCCL, under `symwin run --nccl`."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest

import symwin

HERE = Path(__file__).parent
OURS = Path(symwin.__file__).parent / "lib/libsymwin_nccl.so"
RUN = [sys.executable, "-m", "symwin", "run", "--nccl", "-n"]


@pytest.fixture(scope="module")
def real():
    """The folder of NCCL's wheel, which comes with torch."""
    return Path(importlib.util.find_spec("nvidia.nccl").submodule_search_locations[0])


def exports(library):
    listing = subprocess.check_output(["nm", "--dynamic", "--defined-only", library], text=True)
    return {line.split()[-1] for line in listing.splitlines()}


def test_every_symbol_of_nccl_is_exported(real):
    theirs = exports(real / "lib/libnccl.so.2")
    assert len(theirs) > 80 and theirs <= exports(OURS)
    assert not {name for name in exports(symwin._native.__file__) if "nccl" in name}


@pytest.mark.parametrize("device", ["mock", "cuda"])
def test_a_program_without_python_that_cleans_up_at_its_exit(request, real, device, tmp_path):
    program, folders = tmp_path / "plain", [f"-I{HERE}/include", f"-I{real}/include"]
    link = [real / "lib/libnccl.so.2", f"-Wl,-rpath,{real}/lib", "-o", program]
    environment = os.environ | request.getfixturevalue(device.replace("cuda", "gpu"))
    subprocess.run(["c++", *folders, HERE / "clients/plain.cpp", *link], check=True)
    run = subprocess.run([*RUN, "1", program], env=environment, capture_output=True)
    assert (run.returncode, run.stdout, run.stderr) == (0, b"22707 0\n0 0\n", b"")


def test_a_program_that_opens_nccl_by_its_name_gets_this_library_alone(real):
    program = """
import ctypes, sys
def version():
    ctypes.CDLL("libnccl.so.2").ncclGetVersion(ctypes.byref(number := ctypes.c_int()))
    return number.value
print(version(), "nvidia/nccl" in open("/proc/self/maps").read())
ctypes.CDLL(sys.argv[1])  # as JAX does, before it opens the name
print(version())"""
    command = [*RUN, "1", "--", sys.executable, "-c", program, real / "lib/libnccl.so.2"]
    output = subprocess.check_output(command, env=os.environ | {"LD_LIBRARY_PATH": f"{real}/lib"})
    assert output.split() == [b"22707", b"False", b"22707"]
    assert b"libnccl" not in subprocess.check_output(["readelf", "-d", symwin._native.__file__])


def test_the_library_finds_the_wheels_beside_it_with_no_environment_active(mock, tmp_path):
    for source, place in [
        (OURS, "symwin/lib/libsymwin_nccl.so"),
        (mock["SYMWIN_NVRTC_LIBRARY"], "nvidia/cu13/lib/libnvrtc.so.13"),
    ]:
        (tmp_path / place).parent.mkdir(parents=True)
        (tmp_path / place).symlink_to(source)
    program = """
import ctypes, sys
library = ctypes.CDLL(sys.argv[1])
sys.exit(library.ncclCommInitAll(ctypes.byref(ctypes.c_void_p()), 1, None))"""
    command = [sys.executable, "-c", program, tmp_path / "symwin/lib/libsymwin_nccl.so"]
    environment = mock | {"SYMWIN_NVRTC_LIBRARY": "", "PATH": os.environ["PATH"]}
    subprocess.run(command, env=environment, check=True)


def test_the_search_for_a_vendors_library_never_takes_this_one(tmp_path):
    (disguised := tmp_path / "libcuda.so.1").symlink_to(OURS)
    environment = os.environ | {"SYMWIN_CUDA_LIBRARY": str(disguised), "LD_PRELOAD": str(disguised)}
    command = [sys.executable, "-c", "import symwin; symwin.init(device='cuda')"]
    errors = subprocess.run(command, env=environment, capture_output=True, text=True).stderr
    assert "MissingLibrary" in errors and "symwin's stand-in, not the real one" in errors


@pytest.mark.parametrize("size", [2, 4])
@pytest.mark.parametrize(("client", "module"), [("torch",) * 2, ("cupy",) * 2, ("nccl4py", "nccl")])
def test_a_client_runs_and_gains_the_errors(gpu, client, module, size, tmp_path):
    if not importlib.util.find_spec(module):
        pytest.skip(f"{client} is not installed")
    program = [sys.executable, HERE / f"clients/with_{client}.py", tmp_path / "id"]
    run = subprocess.run([*RUN, str(size), "--", *program], capture_output=True, text=True)
    assert run.stdout.count("is right") == size, run.stderr
    assert run.returncode and "(symwin: " in run.stderr and f"rank {size - 1}" in run.stderr
    assert "all_reduce(count=" in run.stderr


@pytest.mark.kills
@pytest.mark.parametrize("steps", ["eager", "replayed"])
def test_ddp_that_loses_a_rank_names_it_and_saves_nothing(gpu, steps, tmp_path):
    program = [sys.executable, HERE / "clients/ddp_loses_a_rank.py", steps, tmp_path]
    command = [*RUN, "2", "--keep-going", "--", *program]
    run = subprocess.run(command, capture_output=True, text=True, timeout=150)
    assert run.stdout.count("has trained") == 2, run.stderr
    assert not (tmp_path / "weights").exists(), run.stderr
    assert "the process of rank 1 ended" in run.stderr and "rank 0 failed" in run.stderr, run.stderr


def test_a_psum_of_jax(gpu):
    if not any(importlib.util.find_spec(f"jax_cuda{major}_plugin") for major in (12, 13)):
        pytest.skip("JAX has no plug-in for CUDA")
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NCCL_DEBUG": "TRACE"}
    command = [*RUN, "2", "--", sys.executable, HERE / "clients/with_jax.py"]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert not run.returncode and run.stdout.count("is right") == 2, run.stderr
    assert "symwin: all_reduce(count=1000" in run.stderr
