"""Keeps torch's autograd from taking a result of ours for a constant. Nothing here imports torch."""

import functools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from ._errors import UnsupportedError


def raise_no_gradient(*_: Any) -> NoReturn:
    raise UnsupportedError("ferrogemm's operations have no gradient; ferrogemm.torch.Linear has one")


def refuse_tangents(torch: Any, arguments: Iterable[Any]) -> None:
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level < 0:
        return
    for each in (each for each in arguments if isinstance(each, torch.Tensor)):
        # Under torch.func, the tangent may lie below another transform's wrapper.
        if torch._C._functorch.is_functorch_wrapped_tensor(each) or forward_ad.unpack_dual(each).tangent is not None:
            raise UnsupportedError("ferrogemm's operations have no forward-mode derivative; detach their inputs")


def note_writes(outputs: list[Any], arguments: list[Any]) -> None:
    """Before `outputs` are written from `arguments`, which include them. All are torch tensors.

    A backward pass then raises if it goes through an output, or needs the values that one held.
    """
    torch = sys.modules["torch"]
    refuse_tangents(torch, arguments)
    torch._C._increment_version(outputs)
    if not torch.is_grad_enabled() or not (sources := [each for each in arguments if each.requires_grad]):
        return
    for output in outputs:
        whole = output if output._base is None else output._base
        is_parameter = whole.is_leaf and whole.requires_grad
        if whole.is_floating_point() and not is_parameter and not whole.is_inference():
            _overwritten().apply(whole, sources[0])


@functools.cache
def _overwritten() -> Any:
    function: Any = sys.modules["torch"].autograd.Function

    class FerrogemmOutput(function):
        @staticmethod
        def forward(ctx: Any, output: Any, _source: Any) -> Any:
            ctx.mark_dirty(output)
            return output

        backward = staticmethod(raise_no_gradient)

    return FerrogemmOutput
