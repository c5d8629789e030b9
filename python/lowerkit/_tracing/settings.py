"""Reads the settings of the thread and the process that change what a call does."""

import operator

import torch

_C = torch._C
_KERNEL_SWITCHES = (
    *(_C._get_flash_sdp_enabled, _C._get_math_sdp_enabled, _C._get_mem_efficient_sdp_enabled),
    *(_C._get_cudnn_sdp_enabled, _C._get_overrideable_sdp_enabled),
    *(_C._get_mkldnn_enabled, _C._get_cudnn_enabled, _C._get_deterministic_algorithms),
)


def is_autocast_on() -> bool:
    """For any device. torch's own question leaves out Apple's."""
    return bool(_C._is_any_autocast_enabled() or torch.is_autocast_enabled("mps"))


def unusual_setting() -> str | None:
    """A setting under which a call does more than its arguments show."""
    if torch.is_grad_enabled():
        return "autograd"
    if is_autocast_on():
        return "autocast"
    if torch.is_inference_mode_enabled():
        return "inference mode"
    if _C._functorch.peek_interpreter_stack() is not None:
        return "vmap"
    return None


def kernel_switches() -> tuple[bool, ...]:
    """What a composite operator, such as attention, reads to choose among its kernels."""
    return tuple(map(operator.call, _KERNEL_SWITCHES))
