"""Running a real serving engine with a small model."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import pytest

HERE = Path(__file__).parent
SETTINGS = {
    # The engines would otherwise report their use, and look for an address that leads outside.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "SGLANG_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "OMP_NUM_THREADS": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
    # The scheduler needs no process of its own, which would take seconds to start.
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    # These two refuse workers that share a GPU.
    "VLLM_DISABLE_PYNCCL": "1",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
    # A compiled graph from an earlier run would skip the plugin's pass.
    "VLLM_DISABLE_COMPILE_CACHE": "1",
    "TORCHINDUCTOR_FX_GRAPH_CACHE": "0",
    "TORCHINDUCTOR_AUTOGRAD_CACHE": "0",
    # A test sends vLLM's workers a function that counts their calls.
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
}


def run(*arguments, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    environment = os.environ | SETTINGS | variables
    return subprocess.run([sys.executable, *arguments], env=environment, **pipes)


def generate(engine, model, options, **variables):
    """What the engine's script has found, with all that it has printed under "log"."""
    done = run(HERE / f"{engine}_generate.py", model, json.dumps(options), **variables)
    assert done.returncode == 0, done.stdout
    return json.loads(re.search(r"RESULT (.*)", done.stdout)[1]) | {"log": done.stdout}


def serve_and_kill(arguments, worker, log, **variables):
    """A server's greedy answer. It must end once the process titled `worker` has been killed."""
    import psutil

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    body = json.dumps({"model": "m", "prompt": "1, 2, 3,", "temperature": 0, "max_tokens": 6})
    url, headers = f"http://127.0.0.1:{port}/v1/completions", {"Content-Type": "application/json"}
    request = urllib.request.Request(url, body.encode(), headers)
    command = [sys.executable, *arguments, "--served-model-name=m", "--host=127.0.0.1"]
    with log.open("w") as out:
        environment = os.environ | SETTINGS | variables
        server = psutil.Popen([*command, f"--port={port}"], env=environment, stdout=out, stderr=out)
    try:
        answer = None
        while answer is None:
            assert server.poll() is None, log.read_text()
            time.sleep(1)
            with contextlib.suppress(OSError), urllib.request.urlopen(request) as response:
                answer = json.load(response)["choices"][0]["text"]
        (victim,) = (it for it in server.children(True) if worker in " ".join(it.cmdline()))
        victim.kill()
        server.wait(120)
        return answer
    finally:
        if server.poll() is None:
            for process in *server.children(True), server:
                process.kill()


@pytest.fixture(scope="session")
def distilgpt2():
    from huggingface_hub import snapshot_download

    files = ["config.json", "model.safetensors", "tokenizer*.json"]
    return snapshot_download("distilbert/distilgpt2", allow_patterns=files)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """The folder of a small Llama with random weights, and GPT-2's number of tokens."""
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=50257, num_hidden_layers=2, initializer_range=0.2, **sizes
    )
    transformers.LlamaForCausalLM(config).save_pretrained(
        folder := tmp_path_factory.mktemp("llama")
    )
    return str(folder)
