"""The plugin for vLLM, on a GPU if vLLM finds one, and else with its build for the CPU."""

import functools
import importlib.util
import json
import os
import re
import sys
from pathlib import Path

import pytest

import symwin
from engines.conftest import HERE, generate, run, serve_and_kill

if not importlib.util.find_spec("vllm"):
    pytest.skip("no vLLM", allow_module_level=True)

from vllm.platforms import current_platform

ON_GPU = current_platform.is_cuda()
TENSOR, PIPELINE = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
COMPILED = {"enforce_eager": False}

pytestmark = pytest.mark.timeout(1200)
on_gpu = pytest.mark.skipif(not ON_GPU, reason="only on a GPU does vLLM run its compiler's passes")


@pytest.fixture
def model(request):
    """GPT-2 has no RMSNorm for a GPU to fuse."""
    return request.getfixturevalue("llama" if ON_GPU else "distilgpt2")


@functools.cache
def without_symwin(model):
    result = generate("vllm", model, {"distributed_executor_backend": "uni"}, SYMWIN_VLLM="0")
    assert "symwin" not in result["pipeline"][0]["backend"]
    assert len({token for tokens in result["tokens"] for token in tokens}) > 12
    return result["tokens"]


def with_symwin(model, options, **variables):
    return generate("vllm", model, options, SYMWIN_VLLM="1", SYMWIN_LOG="debug", **variables)


def test_each_call_of_a_group_the_classes_for_deep_ep_and_the_fusion():
    alias = Path(symwin.__file__).parent / "deep_ep/_alias"
    path = os.pathsep.join([str(alias), os.environ.get("PYTHONPATH", "")])
    launcher = ["-m", "symwin", "run", "-n", "2", "--", sys.executable]
    switches = dict.fromkeys(["SYMWIN_VLLM", "SYMWIN_VLLM_FUSE", "VLLM_BATCH_INVARIANT"], "1")
    script = HERE / "vllm_calls.py"
    done = run(*launcher, script, PYTHONPATH=path, SYMWIN_REPRODUCIBLE="0", **switches)
    assert done.returncode == 0, done.stdout


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=pytest.mark.slow)])
def test_tensor_parallel_tokens_are_those_without_symwin(model, mode):
    options = TENSOR | (COMPILED if mode == "compiled" else {})
    result = with_symwin(model, options, SYMWIN_VLLM_FUSE="0")
    assert result["tokens"] == without_symwin(model)
    assert result["log"].count("all_reduce(count=") > 12 and "rms_norm(tokens=" not in result["log"]
    assert ("Graph capturing finished" in result["log"]) == (ON_GPU and mode == "compiled")


@pytest.mark.parametrize("mode", ["eager", pytest.param("compiled", marks=on_gpu)])
def test_a_pipelines_tokens_are_those_without_symwin(model, mode):
    result = with_symwin(model, PIPELINE | (COMPILED if mode == "compiled" else {}))
    assert result["tokens"] == without_symwin(model)
    # On a GPU, vLLM sends the tensors through torch.distributed.
    for stage in result["pipeline"]:
        assert stage["backend"] == "symwin" and (ON_GPU or stage["calls"] > 12)


@on_gpu
def test_with_the_fused_norm_the_tokens_are_those_without_symwin(model):
    result = with_symwin(model, TENSOR | COMPILED)
    assert result["tokens"] == without_symwin(model)
    assert result["log"].count("all_reduce_rms_norm(tokens=") > 12


@on_gpu
def test_in_batch_invariant_mode_a_prompt_has_the_same_bits_alone_and_in_a_batch(model):
    options = TENSOR | COMPILED | {"dtype": "bfloat16", "attention_backend": "TRITON_ATTN"}
    result = with_symwin(model, options, VLLM_BATCH_INVARIANT="1")
    assert result["alone"] == result["batched"] and max(result["alone"]) < 0
    assert result["log"].count("all_reduce_rms_norm(tokens=") > 12


@pytest.mark.skipif("CUDA_MPS_PIPE_DIRECTORY" in os.environ, reason="a kill can harm MPS's server")
def test_a_worker_that_dies_ends_the_engine_and_is_named(model):
    done = run(HERE / "vllm_generate.py", model, json.dumps(TENSOR), "kill", SYMWIN_VLLM="1")
    assert done.returncode != 0 and "RESULT" in done.stdout, done.stdout
    assert re.search(r"PeerLost.*rank 1|VllmWorker-1 died", done.stdout), done.stdout


@pytest.mark.slow
@pytest.mark.skipif(ON_GPU, reason="the command refuses to put two workers on one GPU")
def test_the_server_answers_and_ends_with_a_worker(distilgpt2, tmp_path):
    # This is the server of `vllm serve`, a command that fails in the build of scripts/test-vllm.
    command = ["-m", "vllm.entrypoints.openai.api_server", "--model", distilgpt2, "-tp=2"]
    command += ["--enforce-eager", "--gpu-memory-utilization=0.02", "--kv-cache-memory=128M"]
    switches = {"SYMWIN_VLLM": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "1"}
    answer = serve_and_kill(command, "Worker_TP1", log := tmp_path / "log", **switches)
    assert answer == " 4, 5, 6,"
    assert re.search(r"(?s)symwin carries .*VllmWorker-1 died", log.read_text())
