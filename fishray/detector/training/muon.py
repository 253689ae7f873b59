"""timm's Muon, configured for a detector: orthogonalized updates for convolution filters, and AdamW for the rest."""

from collections.abc import Callable
from typing import Any

import timm.optim
import torch
from torch.overrides import TorchFunctionMode

_FILTER_WEIGHT_DECAY = 0.03
_ADAM_LEARNING_RATE_FACTOR, _ADAM_BETA2 = 0.4, 0.99
_MIN_CHANNELS = 8  # filters with fewer, such as depthwise ones, use AdamW


class Muon(timm.optim.Muon):
    def __init__(self, network: torch.nn.Module, learning_rate: float, momentum: float) -> None:
        filters: list[torch.Tensor] = []
        others: list[torch.Tensor] = []
        for parameter in (parameter for parameter in network.parameters() if parameter.requires_grad):
            is_filter = parameter.ndim == 4 and min(parameter.shape[:2]) >= _MIN_CHANNELS
            (filters if is_filter else others).append(parameter)
        groups = [
            {"params": filters, "use_muon": True, "nesterov": True, "weight_decay": _FILTER_WEIGHT_DECAY},
            {"params": others, "use_fallback": True, "fallback_lr_scale": _ADAM_LEARNING_RATE_FACTOR},
        ]
        options: dict[str, Any] = {"ns_coefficients": "original", "adjust_lr_fn": "original"}
        super().__init__(groups, learning_rate, momentum=momentum, betas=(momentum, _ADAM_BETA2), **options)

    def step(self, closure: Any = None) -> Any:
        """Run in float32. timm hard-codes bfloat16, which is about 13 times slower on a CPU that emulates it."""
        with _Float32Mode():
            return super().step(closure)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Ignore the incompatible state that earlier releases stored, so that their trainings still resume."""
        if "ns_steps" in state_dict["param_groups"][0]:
            for state in state_dict["state"].values():  # ultralytics stores the momentum in half precision
                state.update({name: value.float() for name, value in state.items() if torch.is_tensor(value)})
            super().load_state_dict(state_dict)


class _Float32Mode(TorchFunctionMode):
    """Replaces the argument `dtype=torch.bfloat16` by float32 in every torch call."""

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if kwargs and kwargs.get("dtype") is torch.bfloat16:
            kwargs = kwargs | {"dtype": torch.float32}
        return func(*args, **(kwargs or {}))
