"""One of two ranks, which drives vLLM's groups, DeepEP classes and compiler with no engine."""

import os
import pickle

import torch
import torch.distributed as dist
from vllm import distributed, plugins
from vllm.compilation.passes.inductor_pass import CallableInductorPass, pass_context
from vllm.config import CompilationConfig, ParallelConfig, VllmConfig, set_current_vllm_config

RANK, KEY, GRAPHS = int(os.environ["RANK"]), "post_grad_custom_post_pass", []


def users_pass(graph):
    GRAPHS.append(str(graph))


def part(rank, rows=4):
    return (torch.arange(6.0 * rows).view(rows, 2, 3) + 100 * rank).transpose(1, 2)


def same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


def collectives(group):
    own, both, comm = part(RANK), [part(0), part(1)], group.device_communicator.comm
    same(group.all_reduce(own), sum(both))
    for dim in 0, 2, -1:
        same(group.all_gather(own, dim), torch.cat(both, dim))
        same(group.reduce_scatter(own, dim), sum(both).chunk(2, dim)[RANK])
        same(group.gather(own, 1, dim), torch.cat(both, dim) if RANK else None)
    for sizes in [1, 3], [4, 0], [2, 2]:
        whole = torch.cat([part(rank, rows) for rank, rows in enumerate(sizes)])
        same(group.all_gatherv([part(RANK, sizes[RANK])] * 2, 0, sizes), [whole] * 2)
        same(group.reduce_scatterv(own, 0, sizes), sum(both).split(sizes)[RANK])
    same(own, part(RANK))
    same(group.broadcast(own.clone(), 1), both[1])
    same(group.device_communicator.broadcast(own.clone(), 1), both[1])
    message = {"hidden": both[0], "count": 3, "none": torch.empty(0, 2, dtype=torch.bfloat16)}
    if RANK == 0:
        group.send(own), group.send_tensor_dict(message)
    else:
        same(group.recv(own.shape, own.dtype), both[0]), same(group.recv_tensor_dict(), message)
    assert comm.calls > 15 and dist.get_backend(group.device_group) == "symwin"
    assert comm.timeout == 77


def experts(group):
    """Expert `e` multiplies by 2 ** e."""
    import deep_ep
    from vllm.model_executor.layers.fused_moe import config, topk_weight_and_reduce
    from vllm.model_executor.layers.fused_moe.prepare_finalize import deepep_ht, deepep_ll

    torch.manual_seed(RANK)
    x, (weights, ids) = torch.randn(5 + RANK, 2048).bfloat16(), torch.rand(5 + RANK, 4).topk(2)
    expected, buffer = x * (weights * 2**ids).sum(1, keepdim=True), deep_ep.Buffer(group.cpu_group)
    for stage in (
        deepep_ht.DeepEPHTPrepareAndFinalize(buffer, 2, 2, 2 * RANK),
        deepep_ll.DeepEPLLPrepareAndFinalize(buffer, 8, 2),
        deepep_ll.DeepEPLLPrepareAndFinalize(buffer, 8, 2, use_fp8_dispatch=True),
    ):
        plain, out = config.FUSED_MOE_UNQUANTIZED_CONFIG, torch.empty_like(x)
        tokens, _, _, there, factors = stage.prepare(x, weights, ids, 4, None, False, plain)
        if there is None:
            y = tokens * 2 ** torch.arange(2 * RANK, 2 * RANK + 2).view(2, 1, 1)
            reduce = topk_weight_and_reduce.TopKWeightAndReduceDelegate()
        else:
            y = (tokens * (factors * 2**there * (there // 2 == RANK)).sum(1, True)).bfloat16()
            reduce = topk_weight_and_reduce.TopKWeightAndReduceNoOP()
        stage.finalize(out, y, weights, ids, False, reduce)
        error = 0.08 if getattr(stage, "use_fp8_dispatch", False) else 0.01
        torch.testing.assert_close(out.float(), expected, rtol=error, atol=1e-3)


def fusion(group):
    """vLLM's own passes and inductor compile two layers, of which only the first can be fused."""
    from vllm import ir
    from vllm.compilation.passes.pass_manager import PostGradPassManager
    from vllm.config import get_current_vllm_config
    from vllm.config.utils import Range

    manager = PostGradPassManager()
    manager.configure(config := get_current_vllm_config())
    # That pass looks for the operators of vLLM's kernels for CUDA.
    manager.fix_functionalization = CallableInductorPass(lambda _: None, "none")
    manager.add(pickle.loads(pickle.dumps(config.compilation_config.inductor_compile_config[KEY])))

    def layers(x, residual, weight):
        x, residual = ir.ops.fused_add_rms_norm(group.all_reduce(x), residual, weight, 1e-5)
        shared = group.all_reduce(x)
        return x, residual, shared, *ir.ops.fused_add_rms_norm(shared, residual, weight, 1e-5)

    torch.manual_seed(0)
    x, residual = torch.randn(2, 40, 96)[RANK], torch.randn(40, 96)
    weight, before, comm = torch.randn(96), residual.clone(), group.device_communicator.comm
    compiled = torch.compile(layers, fullgraph=True, dynamic=True, options={KEY: manager})
    with pass_context(Range(1, 64)), ir.enable_torch_wrap(True), torch.no_grad():
        whole, few = (compiled(x[:n].clone(), residual[:n].clone(), weight) for n in (40, 3))
        with torch.profiler.profile() as profile:
            compiled(x, residual, weight)
    same(residual, before)
    torch.testing.assert_close(whole, layers(x, residual, weight))
    fused = comm.all_reduce_rms_norm(x.clone(), before, weight, eps=1e-5)
    same(whole[:2], (fused, before))
    same(few[:3], tuple(each[:3] for each in whole[:3]))
    names = [event.name for event in profile.events()]
    assert [names.count(it) for it in ("symwin::all_reduce_rms_norm", "vllm::all_reduce")] == [1, 1]
    assert "fused_add_rms_norm" in GRAPHS[0]


def main():
    plugins.load_general_plugins()
    from vllm.platforms import current_platform

    # vLLM's custom all-reduce would look for a second GPU.
    distributed.set_custom_all_reduce(False)
    os.environ["VLLM_DIST_IDENT"] = os.environ["MASTER_PORT"]
    options = CompilationConfig(inductor_compile_config={KEY: CallableInductorPass(users_pass)})
    ranks = ParallelConfig(distributed_timeout_seconds=77)
    with set_current_vllm_config(VllmConfig(compilation_config=options, parallel_config=ranks)):
        distributed.init_distributed_environment(
            2, RANK, "env://", 0, current_platform.dist_backend
        )
        distributed.initialize_model_parallel(2)
        group = distributed.get_tp_group()
        torch.set_default_device(group.device)
        collectives(group), experts(group), fusion(group)
        dist.barrier()
        distributed.destroy_model_parallel()
        distributed.destroy_distributed_environment()


if __name__ == "__main__":
    main()
