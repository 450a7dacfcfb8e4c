"""DeepGEMM's epilogues. Those that change nothing are None, as if none were given, and the others are refused."""

from typing import Any

from ._operands import refuse_epilogue


def Identity() -> None:
    """The plain product."""


def Alpha(alpha: float) -> None:
    refuse_epilogue(None, alpha)


def _refuse(*_: Any, **__: Any) -> None:
    refuse_epilogue(epilogue=True)


BF16StochasticRounding = FP8CastWithClamp = FP8Quantization = FP8StochasticRounding = _refuse
