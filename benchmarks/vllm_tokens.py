"""vLLM's time for each token on two tensor-parallel workers, with symwin and without.

    python benchmarks/vllm_tokens.py --attention TRITON_ATTN
    python benchmarks/vllm_tokens.py --model distilbert/distilgpt2 --eager

Each contender is an engine in processes of its own. All are started first, and then take turns to
decode. Without a model, it makes one with the shape of Llama 3.2 1B and random weights. Two
workers on one GPU run under MPS, and need NCCL 2.30 or newer as the NCCL that they load.
"""

import argparse
import contextlib
import functools
import multiprocessing
import os
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from tables import cores, print_table

BATCHES, PROMPT_TOKENS = (1, 32), 4
LLAMA = {
    "hidden_size": 2048,
    "intermediate_size": 8192,
    "num_hidden_layers": 16,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "tie_word_embeddings": True,
}
SETTINGS = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
    # The workers are sent a function that looks at their communicator.
    "VLLM_ALLOW_INSECURE_SERIALIZATION": "1",
}
# Both workers' blocks must fit at once, and torch's symmetric memory refuses a shared GPU.
ON_ONE_GPU = {
    "NCCL_MULTI_RANK_GPU_ENABLE": "1",
    "NCCL_MAX_CTAS": "64",
    "SYMWIN_MAX_SMS": "64",
    "VLLM_ALLREDUCE_USE_SYMM_MEM": "0",
}
# A worker that has finished spins for a second before it sleeps.
SPIN_SECONDS = 1.1

# The engine of this process.
llm: Any = None


@contextlib.contextmanager
def mps_daemon() -> Iterator[dict[str, str]]:
    """The variables for a daemon's clients.

    Each engine needs its own, since the kernels of several may wait for ever for each other's SMs.
    """
    with tempfile.TemporaryDirectory() as folder:
        variables = {"CUDA_MPS_PIPE_DIRECTORY": folder, "CUDA_MPS_LOG_DIRECTORY": folder}
        control = functools.partial(
            subprocess.run, env=os.environ | variables, stdout=2, check=True
        )
        control(["nvidia-cuda-mps-control", "-d"])
        try:
            yield variables
        finally:
            control(["nvidia-cuda-mps-control"], input=b"quit\n")


def share_one_gpu() -> None:
    """vLLM refuses a GPU that is named twice, or is its own peer. Its workers are forks."""
    from vllm import EngineArgs
    from vllm.distributed.device_communicators import custom_all_reduce

    EngineArgs._resolve_device_ids = lambda _: [0, 0]
    custom_all_reduce._can_p2p = lambda *_: True


def all_reduce_in_use(worker: object) -> str:
    from vllm.distributed import get_tp_group

    communicator = get_tp_group().device_communicator
    if hasattr(communicator, "comm"):
        return "symwin"
    if hasattr(communicator, "ca_comm") and getattr(communicator.ca_comm, "disabled", True):
        return "NCCL"
    return "vLLM"


def start(name: str, model: str, options: argparse.Namespace, mps: dict[str, str]) -> None:
    global llm
    os.dup2(2, 1)  # vLLM's log must stay out of the table.
    kind = name.split()[0]
    os.environ.update(SETTINGS | (ON_ONE_GPU | mps if mps else {}))
    os.environ.update(SYMWIN_VLLM=f"{kind == 'symwin':d}", SYMWIN_VLLM_FUSE=f"{'fused' in name:d}")
    import vllm

    if mps:
        share_one_gpu()
    llm = vllm.LLM(
        model,
        tensor_parallel_size=2,
        distributed_executor_backend="mp",
        distributed_timeout_seconds=100,
        disable_custom_all_reduce=kind == "NCCL",
        enforce_eager=options.eager,
        attention_backend=options.attention,
        dtype="bfloat16",
        skip_tokenizer_init=True,
        enable_prefix_caching=False,
        max_model_len=PROMPT_TOKENS + options.tokens,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=512,
        compilation_config={"cudagraph_capture_sizes": list(BATCHES)},
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=256 << 20,
    )
    if (found := llm.collective_rpc(all_reduce_in_use)) != [kind] * 2:
        raise RuntimeError(f"the workers of {name} use {found}")


def decode(batch: int, tokens: int) -> tuple[float, list[list[int]]]:
    """The milliseconds of a step, and each prompt's greedy tokens."""
    import vllm

    ids = torch.arange(1000, 1000 + batch * PROMPT_TOKENS).view(batch, -1).tolist()
    greedy = vllm.SamplingParams(temperature=0, max_tokens=tokens, ignore_eos=True)
    begun = time.perf_counter()
    outputs = llm.generate([{"prompt_token_ids": each} for each in ids], greedy, use_tqdm=False)
    step = (time.perf_counter() - begun) / tokens * 1e3
    return step, [output.outputs[0].token_ids for output in outputs]


def stop() -> None:
    if llm is not None:
        llm.llm_engine.engine_core.shutdown()


def make_llama(folder: str, gpus: int) -> str:
    import transformers

    torch.manual_seed(0)
    with torch.device("cuda" if gpus else "cpu"):
        config = transformers.LlamaConfig(**LLAMA)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folder)
    return folder


def measure(
    engines: dict[str, ProcessPoolExecutor], options: argparse.Namespace, gpus: int
) -> list[list[str]]:
    """A row for each engine, with its median and its fastest step in each batch."""
    steps: dict[tuple[str, int], list[float]] = {(n, b): [] for n in engines for b in BATCHES}
    alone = {}
    for _ in range(1 + options.rounds):
        for name, engine in engines.items():
            for batch in BATCHES:
                step, tokens = engine.submit(decode, batch, options.tokens).result()
                steps[name, batch].append(step)
                alone.setdefault(name, tokens[0])
            time.sleep(0 if gpus else SPIN_SECONDS)
    rows = []
    for name in engines:
        cells = []
        for batch in BATCHES:
            timed, theirs = steps[name, batch][1:], statistics.median(steps["vLLM", batch][1:])
            median = statistics.median(timed)
            cells += [f"{median:.3f}", f"{min(timed):.3f}", f"{theirs / median:.2f}x"]
        differs = [a != b for a, b in zip(alone[name], alone["vLLM"], strict=True)]
        same = [*differs, True].index(True)
        rows.append(["eager" if options.eager else "compiled", name, *cells, str(same)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="a folder, or a model of the Hugging Face hub")
    parser.add_argument("--eager", action="store_true", help="no compiler and no graphs")
    parser.add_argument("--attention", help="vLLM's back end for attention")
    parser.add_argument("--tokens", type=int, default=128, help="for each prompt")
    parser.add_argument("--rounds", type=int, default=7)
    options, gpus = parser.parse_args(), torch.cuda.device_count()
    names = ["NCCL"] * bool(gpus) + ["vLLM", "symwin"]
    names += ["symwin with the fused norm"] * bool(gpus and not options.eager)
    with contextlib.ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        model, engines = options.model or make_llama(folder, gpus), {}
        starts = []
        for name in names:
            mps = stack.enter_context(mps_daemon()) if gpus == 1 else {}
            pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
            engines[name] = stack.enter_context(pool)
            stack.callback(pool.submit, stop)
            starts.append(pool.submit(start, name, model, options, mps))
        for started in starts:
            started.result()
        rows = measure(engines, options, gpus)
    where = f"an {torch.cuda.get_device_name()}" if gpus else cores()
    print(f"{options.model or 'A Llama of 1B'} on {where}; ms for each token")
    figures = [cell for batch in BATCHES for cell in (f"batch of {batch}", "fastest", "ratio")]
    print_table(["mode", "all-reduce", *figures, "same tokens"], rows)


if __name__ == "__main__":
    main()
