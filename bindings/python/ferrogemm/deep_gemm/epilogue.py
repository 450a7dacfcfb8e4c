"""DeepGEMM's epilogues. Each is a few keywords of ferrogemm's products."""

from dataclasses import dataclass
from typing import Any

from .._errors import InvalidArgumentError
from .utils._torch import torch
from .utils.math import _LEAST_MAGNITUDE


@dataclass(frozen=True)
class _Epilogue:
    keywords: dict[str, Any]


def Identity() -> _Epilogue:
    return _Epilogue({})


def Alpha(alpha: float) -> _Epilogue:
    return _Epilogue({"alpha": alpha})


def BF16StochasticRounding() -> _Epilogue:
    return _Epilogue({"stochastic_rounding": True})


def FP8CastWithClamp(sfd: Any, clamp_value: float | None = None, clamped_count: Any = None) -> _Epilogue:
    """`sfd` gets packed UE8M0 scales for each 32 columns, and `clamped_count` the number of values past the clamp."""
    count = None if clamped_count is None else clamped_count.view(torch.int32).view(-1)
    if clamp_value == 0:
        raise InvalidArgumentError("clamp_value is 0, but must be above 0, or None")
    return _Epilogue(
        {"d_scales": sfd, "least_magnitude": _LEAST_MAGNITUDE, "clamp": clamp_value or 0, "clamped_count": count}
    )


def FP8StochasticRounding(sfd: Any) -> _Epilogue:
    return _Epilogue(FP8CastWithClamp(sfd).keywords | BF16StochasticRounding().keywords)


FP8Quantization = FP8CastWithClamp
