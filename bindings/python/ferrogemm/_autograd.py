"""Keeps torch's autograd from taking a result of ours for a constant. Nothing here imports torch."""

import functools
import sys
from collections.abc import Iterable
from typing import Any, NoReturn

from ._errors import UnsupportedError


def raise_no_gradient(*_: Any) -> NoReturn:
    raise UnsupportedError(
        "ferrogemm has no gradient for this input. In ferrogemm.torch, linear, mlp and moe have those of tokens "
        "that are not quantised, and Linear and Experts those of their weights too"
    )


def refuse_tangents(torch: Any, arguments: Iterable[Any]) -> None:
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level < 0:
        return
    for each in (each for each in arguments if isinstance(each, torch.Tensor)):
        # Under torch.func, the tangent may lie below another transform's wrapper.
        if torch._C._functorch.is_functorch_wrapped_tensor(each) or forward_ad.unpack_dual(each).tangent is not None:
            raise UnsupportedError("ferrogemm's operations have no forward-mode derivative")


def note_writes(outputs: list[Any], arguments: list[Any]) -> None:
    """Before `outputs` are written from `arguments`, which include them. All are torch tensors.

    A backward pass then raises if it goes through an output, or needs the values that one held.
    """
    torch = sys.modules["torch"]
    refuse_tangents(torch, arguments)
    torch._C._increment_version(outputs)
    if not torch.is_grad_enabled():
        return
    # Parameters require a gradient by default, in inference too.
    sources = [each for each in arguments if each.requires_grad and not _is_parameter(torch, each)]
    for whole in map(_whole, outputs) if sources else ():
        if not whole.is_floating_point() or (whole.is_leaf and whole.requires_grad) or whole.is_inference():
            continue
        others = [each for each in sources if _whole(each) is not whole]
        if isinstance(whole.grad_fn, _overwritten()._backward_cls):
            if not others:
                continue
            # Or an output that is used again and again would hold on to every input.
            whole.detach_()
        _overwritten().apply(whole, (others or sources)[0])


def _whole(tensor: Any) -> Any:
    return tensor if tensor._base is None else tensor._base


def _is_parameter(torch: Any, tensor: Any) -> bool:
    return isinstance(_whole(tensor), torch.nn.Parameter)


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
