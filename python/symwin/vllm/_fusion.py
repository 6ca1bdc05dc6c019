"""A pass for vLLM's compiler, which makes one call of an all-reduce, a residual add and an RMSNorm.

It goes into vLLM's options, and so into the key of its cache. A run without symwin therefore never
loads a graph that needs this module.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, fx
from vllm.compilation.passes.inductor_pass import InductorPass, get_pass_context
from vllm.distributed import get_tp_group

import symwin

_LONGEST_ROW = 32768
_DTYPES = torch.bfloat16, torch.float16, torch.float32


@torch.library.custom_op("symwin::all_reduce_rms_norm", mutates_args=())
def _all_reduce_rms_norm(
    x: Tensor, residual: Tensor, weight: Tensor, eps: float
) -> tuple[Tensor, Tensor]:
    comm: symwin.Comm = get_tp_group().device_communicator.comm
    out, total = torch.empty_like(x), torch.empty_like(x)
    comm.all_reduce_rms_norm(x, residual, weight, eps=eps, out=out, residual_out=total)
    return out, total


@_all_reduce_rms_norm.register_fake
def _(x: Tensor, residual: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), torch.empty_like(x)


class Fusion(InductorPass):
    """It fuses at every number of tokens, so a token's bits do not depend on its batch."""

    def __init__(self, other: InductorPass | None) -> None:
        """vLLM has room for one pass of its user's, so this one runs that first."""
        self._other = other

    def __call__(self, graph: fx.Graph) -> None:
        if self._other and self._other.is_applicable_for_range(get_pass_context().compile_range):
            self._other(graph)
        for norm in list(graph.nodes):
            if (arguments := _arguments_if_fused(norm, get_tp_group().unique_name)) is not None:
                reduction = _named(norm)["x"]
                # It gives the output and the new residual, as the norm did.
                norm.target = torch.ops.symwin.all_reduce_rms_norm.default
                norm.args, norm.kwargs = tuple(arguments.values()), {}
                norm.meta.pop("eager_input_vals", None)  # It describes the earlier arguments.
                graph.erase_node(reduction)

    def uuid(self) -> str:
        return f"symwin {symwin.__version__} after {self._other and self._other.uuid()}"


def install(options: Any, key: str) -> None:
    """Puts the pass in the place of FlashInfer's, in a `CompilationConfig`."""
    if not isinstance(other := options.inductor_compile_config.get(key), Fusion):
        options.inductor_compile_config[key] = Fusion(other)
    options.pass_config.fuse_allreduce_rms = False


def _named(node: Any) -> dict[str, Any]:
    names = (argument.name for argument in node.target._schema.arguments)
    return {**dict(zip(names, node.args, strict=False)), **node.kwargs}


def _arguments_if_fused(node: fx.Node, group_name: str) -> dict[str, Any] | None:
    if str(node.target) != "vllm_ir.fused_add_rms_norm.default":
        return None
    norm = _named(node)
    if str(norm["x"].target) != "vllm.all_reduce.default" or len(norm["x"].users) > 1:
        return None
    reduction = _named(norm["x"])
    if reduction["group_name"] != group_name or norm.get("variance_size") is not None:
        return None
    operands = {"x": reduction["tensor"], "residual": norm["x_residual"], "weight": norm["weight"]}
    if norm["weight"] is None or norm["x"] in operands.values():
        return None
    x, residual, weight = tensors = [operand.meta["val"] for operand in operands.values()]
    fits = (
        all(it.dtype == x.dtype and it.is_contiguous() for it in tensors)
        and x.dtype in _DTYPES
        and (x.dim(), residual.dim(), weight.dim()) == (2, 2, 1)
        and len(weight) <= _LONGEST_ROW
    )
    return operands | {"eps": norm["epsilon"]} if fits else None
