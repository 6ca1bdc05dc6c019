"""Inline PTX in CuTe DSL."""

from typing import Any

from cutlass import Int32, Int64
from cutlass._mlir.dialects import llvm
from cutlass.cutlass_dsl import CuTeDSL

_CONSTRAINTS = {32: "r", 64: "l"}


def run(text: str, *operands: Int32 | Int64, result: Any = None) -> Any:  # noqa: ANN401
    """Emits `text`, in which $0 is the result if there is one, and the operands follow."""
    constraints = [f"={_CONSTRAINTS[result.width]}"] if result else []
    constraints += [_CONSTRAINTS[operand.width] for operand in operands]
    value = llvm.inline_asm(
        result.mlir_type if result else None,
        [operand.ir_value() for operand in operands],
        text,
        ",".join([*constraints, "~{memory}"]),
        has_side_effects=True,
    )
    return result(value) if result else None


def register(name: str) -> Int32:
    """A special register."""
    return run(f"mov.u32 $0, %{name};", result=Int32)


def has_launch_control() -> bool:
    """Whether the kernel is being compiled for sm_100a or a later target of its kind."""
    target: str = CuTeDSL._get_dsl().get_arch_enum().name.removeprefix("sm_")
    return target[-1] in "af" and int(target[:-1]) >= 100
