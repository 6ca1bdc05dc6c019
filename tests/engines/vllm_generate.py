"""Greedy tokens from vLLM: `vllm_generate.py MODEL OPTIONS_AS_JSON [kill]`."""

import json
import os
import signal
import sys

import torch
from vllm import LLM, EngineArgs, SamplingParams
from vllm.platforms import current_platform

# In GPT-2's tokens: "The capital of France is", "Once upon a time, in a small village" and "1, 2,".
PROMPTS = [
    [464, 3139, 286, 4881, 318],
    [7454, 2402, 257, 640, 11, 287, 257, 1402, 7404],
    [16, 11, 362, 11],
]
DEFAULTS = {
    "distributed_executor_backend": "mp",
    "distributed_timeout_seconds": 100,
    "dtype": "float32",
    "enable_prefix_caching": False,
    "enforce_eager": True,
    "gpu_memory_utilization": 0.02,
    "kv_cache_memory_bytes": 128 << 20,
    "max_model_len": 64,
    "max_num_batched_tokens": 64,
    "max_num_seqs": 4,
    "skip_tokenizer_init": True,
}


def watch(worker):
    """symwin's log has no line for a message, so the pipeline's communicator is wrapped."""
    from unittest.mock import Mock

    from vllm.distributed import get_pp_group

    if hasattr(communicator := get_pp_group().device_communicator, "comm"):
        communicator.comm = Mock(wraps=communicator.comm, rank=communicator.comm.rank, size=2)


def pipeline(worker):
    """The backend of the pipeline's group, and the calls that its communicator has made."""
    from vllm.distributed import get_pp_group

    comm = getattr(get_pp_group().device_communicator, "comm", None)
    backend = torch.distributed.get_backend(get_pp_group().device_group)
    return {"backend": str(backend), "calls": len(comm.mock_calls) if comm else 0}


def complete(llm, prompts):
    """Each prompt's tokens, and the logarithm of their probability."""
    greedy = SamplingParams(temperature=0, max_tokens=12, logprobs=0, ignore_eos=True)
    outputs = llm.generate([{"prompt_token_ids": ids} for ids in prompts], greedy, use_tqdm=False)
    return [(out.outputs[0].token_ids, out.outputs[0].cumulative_logprob) for out in outputs]


def main(model, options, kill=None):
    if current_platform.is_cuda():
        # vLLM refuses to put two workers on one GPU.
        EngineArgs._resolve_device_ids = lambda _: [0, 1 % current_platform.device_count()]
    llm = LLM(model, **DEFAULTS | json.loads(options))
    llm.collective_rpc(watch)
    tokens, batched = zip(*complete(llm, PROMPTS), strict=True)
    alone = [complete(llm, [prompt])[0][1] for prompt in PROMPTS]
    result = {"tokens": tokens, "batched": batched, "alone": alone}
    print("RESULT", json.dumps(result | {"pipeline": llm.collective_rpc(pipeline)}), flush=True)
    if kill:
        os.kill(llm.collective_rpc(lambda _: os.getpid())[1], signal.SIGKILL)
        complete(llm, PROMPTS)


if __name__ == "__main__":
    main(*sys.argv[1:])
