"""The plugin for SGLang, on the CPU. These skip where SGLang is not installed."""

import importlib.util
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from engines.conftest import generate, serve_and_kill

pytestmark = [
    pytest.mark.timeout(1200),
    pytest.mark.skipif(not importlib.util.find_spec("sglang"), reason="no SGLang"),
]


def test_two_ranks_have_the_greedy_tokens_of_one_without_symwin(distilgpt2):
    # On the CPU, SGLang's wheel starts several ranks only with the plugin.
    def tokens(ranks, cores, switch):
        variables = {"SGLANG_CPU_OMP_THREADS_BIND": cores, "SYMWIN_SGLANG": switch}
        return generate("sglang", distilgpt2, {"tp_size": ranks}, SYMWIN_LOG="debug", **variables)

    with ThreadPoolExecutor() as pool:
        ours, theirs = pool.map(tokens, [2, 1], ["0|1", "0"], "10")
    assert ours["texts"] == theirs["texts"] and all(len(text) > 12 for text in ours["texts"])
    # Six layers with two reductions each, for twelve tokens, on two ranks.
    assert ours["log"].count("all_reduce(count=") >= 6 * 2 * 12 * 2
    assert "all_reduce(count=" not in theirs["log"]


def test_the_fused_norm_gives_the_greedy_tokens_of_plain_transformers(distilgpt2, llama, tmp_path):
    import transformers

    reference = transformers.LlamaForCausalLM.from_pretrained(llama)
    tokenizer = transformers.AutoTokenizer.from_pretrained(distilgpt2)
    tokenizer.save_pretrained(llama)
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    expected = tokenizer.decode(reference.generate(**prompt, max_new_tokens=12)[0, -12:])

    switches = {"SYMWIN_SGLANG": "1", "SYMWIN_SGLANG_FUSE": "1"}
    # On the CPU, SGLang imports this kernel of vLLM's, and never calls it.
    (tmp_path / "vllm").mkdir()
    (tmp_path / "vllm/_custom_ops.py").write_text("rotary_embedding = None")
    on_cpu = {"PYTHONPATH": str(tmp_path), "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    ours = generate("sglang", llama, {"tp_size": 2}, **on_cpu, **switches)
    assert ours["texts"][0] == expected
    assert ours["log"].count("symwin fuses the norms of") >= 2


def test_the_server_answers_and_ends_with_a_worker(distilgpt2, tmp_path):
    command = ["-m", "sglang.launch_server", "--model-path", distilgpt2, "--tp=2", "--device=cpu"]
    command += ["--attention-backend=torch_native", "--dtype=float32", "--max-total-tokens=256"]
    switches = {"SYMWIN_SGLANG": "1", "SYMWIN_LOG": "debug", "SGLANG_CPU_OMP_THREADS_BIND": "0|1"}
    answer = serve_and_kill(command, "scheduler_TP1", log := tmp_path / "log", **switches)
    assert answer == " 4, 5, 6,"
    assert re.search(r"(?s)all_reduce\(count=.*(scheduler_1|rank 1 ended)", log.read_text())
