"""SYMWIN_TEST_CUTE names a folder from cute_probes.py, for a GPU machine that lacks CuTe DSL."""

import functools
import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def compile_cute(tmp_path_factory):
    @functools.cache
    def compile_for(target):
        if not importlib.util.find_spec("cutlass"):
            pytest.skip("CuTe DSL is not installed")
        folder, script = tmp_path_factory.mktemp(target), Path(__file__).with_name("cute_probes.py")
        subprocess.run([sys.executable, script, target, folder], check=True)
        return folder

    return compile_for


@pytest.fixture(params=["c++", pytest.param("cute", marks=pytest.mark.only("cuda"))])
def cubins(request, world, compile_cute):
    """The folder of the CuTe DSL probes, or None for those in C++."""
    if request.param == "c++":
        return None
    if "SYMWIN_TEST_CUTE" in os.environ:
        return Path(os.environ["SYMWIN_TEST_CUTE"])
    import torch

    major, minor = torch.cuda.get_device_capability()
    return compile_cute(f"sm_{major}{minor}a")
