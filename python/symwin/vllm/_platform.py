"""Telling vLLM's platform which communicator and which torch backend to use."""

from vllm.config import VllmConfig, get_current_vllm_config_or_none
from vllm.platforms import current_platform

import symwin
import symwin.torch
from symwin._plugins import is_on


def _communicator() -> str:
    config = get_current_vllm_config_or_none()
    for option in "enable_elastic_ep", "enable_fault_tolerance":
        if config is not None and getattr(config.parallel_config, option, False):
            raise symwin.Unsupported(f"{option} needs vLLM's own communicator; unset SYMWIN_VLLM")
    if current_platform.is_cpu():
        return "symwin.vllm._cpu.Communicator"
    return "symwin.vllm._cuda.Communicator"


def adapt() -> None:
    if not (current_platform.is_cpu() or current_platform.is_cuda()):
        raise symwin.Unsupported(
            f"symwin works with vLLM on the CPU and on CUDA, and its platform is "
            f"{type(current_platform).__name__}; unset SYMWIN_VLLM"
        )
    # vLLM takes only one platform plugin and hides its errors, so the platform keeps its class.
    platform = type(current_platform)
    platform.get_device_communicator_cls = staticmethod(_communicator)
    # For what vLLM sends through torch.distributed itself.
    platform.dist_backend = "symwin"
    # torch.compile cannot look into a `Comm`, so it must see each collective as an operator.
    platform.use_custom_op_collectives = staticmethod(lambda: True)
    # On the CPU, vLLM's engine gives the compiler no norm that a pass could recognize.
    if is_on("SYMWIN_VLLM_FUSE", default=current_platform.is_cuda()):
        apply_defaults = platform.apply_config_platform_defaults

        def with_fusion(config: VllmConfig) -> None:
            from symwin.vllm import _fusion

            apply_defaults(config)
            _fusion.install(config.compilation_config, current_platform.pass_key)

        platform.apply_config_platform_defaults = staticmethod(with_fusion)
