"""Defines an operator of `torch.ops.ferrogemm`. Each of its derivatives is right, or an error."""

import functools
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.compiler import config as compiler_config

from .. import __version__
from .._autograd import raise_no_gradient, refuse_tangents
from .._errors import InvalidArgumentError, UnsupportedError
from ._pieces import OPTIONS, PARTS, options_from

# torch finds a compiled backward pass on disk by its forward pass alone, and another release's calls other operators.
compiler_config.cache_key_tag += f" ferrogemm {__version__}"

_guards = torch.library.Library("ferrogemm", "IMPL")

# torch.compile traces a backward pass that may never run, so the refusal is an operator too.
_no_gradient = torch.library.custom_op(
    "ferrogemm::no_gradient",
    raise_no_gradient,
    mutates_args=(),
    schema="(Tensor of_output, SymInt[] shape, ScalarType dtype) -> Tensor",
)
_no_gradient.register_fake(lambda of_output, shape, dtype: of_output.new_empty(shape, dtype=dtype))


@dataclass(frozen=True)
class Backward:
    #: From the first result's gradient, the arguments by name, and the shapes of those that want one.
    #: Any that it leaves out are refused.
    gradients: Callable[[Any, dict[str, Any], dict[str, Any]], dict[str, Any]]
    #: The arguments that it does not read.
    unread: Collection[str] = ()
    #: Its names for the results after the first.
    results: Collection[str] = ()


def refuse_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError("ferrogemm has no second derivative, so create_graph must be False")


def operator(
    arguments: str, allocate: Callable[..., Any], results: str = "Tensor", backward: Backward | None = None
) -> Callable[[Callable[..., Any]], Any]:
    """The decorated function fills what `allocate` makes of the arguments, which is all that tracing needs."""

    def swapped(given: Sequence[Any]) -> Sequence[Any]:
        """DTensor finds its mesh in an operator's first argument, so a setting in that place goes second."""
        return given if arguments.startswith("Tensor") else (given[1], given[0], *given[2:])

    def define(fill: Callable[..., Any]) -> Any:
        def run(*given: Any) -> Any:
            *rest, options, kernel = swapped(given)
            output = allocate(*rest)
            fill(output, options_from(kernel, *options), *rest)
            return output

        schema = f"({', '.join(swapped(arguments.split(', ')))}, {OPTIONS}) -> {results}"
        custom = torch.library.custom_op(f"ferrogemm::{fill.__name__}", run, mutates_args=(), schema=schema)
        custom.register_fake(lambda *given: allocate(*_on_one_device(swapped(given)[:-2])))
        registered = getattr(torch.ops.ferrogemm, fill.__name__).default
        names = argument_names(registered)
        custom.register_autograd(
            functools.partial(_gradients, names, backward), setup_context=functools.partial(_save, names, backward)
        )
        for key in ("AutogradCPU", "AutogradCUDA"):
            guarded = functools.partial(_without_tangents, torch.library.get_kernel(registered, key))
            _guards.impl(fill.__name__, guarded, key, with_keyset=True)
        return lambda *given: registered(*swapped(given))

    return define


def argument_names(registered: Any) -> list[str]:
    return [argument.name for argument in registered._schema.arguments]


def _on_one_device(given: Sequence[Any]) -> Sequence[Any]:
    """One tensor on the meta device brings a call here, which would return real memory that nothing has written."""
    devices = {each.device for each in given if isinstance(each, torch.Tensor)}
    if len(devices) > 1 and torch.device("meta") in devices:
        raise InvalidArgumentError(f"the tensors are on {' and '.join(sorted(map(str, devices)))}, but need one device")
    return given


def _without_tangents(kernel: Any, keys: Any, *given: Any) -> Any:
    """Torch's own kernel would drop them without a word."""
    refuse_tangents(torch, given)
    return kernel.call_boxed(keys, *given)


def _save(names: list[str], backward: Backward | None, ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    given = dict(zip(names, inputs, strict=True))
    ctx.wanted = {
        name: (each.shape, each.dtype) for name, each in given.items() if getattr(each, "requires_grad", False)
    }
    if backward is None:
        return
    if backward.results:
        given |= zip(backward.results, output[1:], strict=True)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
    given = {name: each for name, each in given.items() if name not in backward.unread}
    # Autograd will not save what was made in inference mode. Frozen weights are too large to copy, and are only held.
    weights = {name + part for name in given if f"{name}_form" in given and name != "tokens" for part in PARTS}
    tensors = {name: each for name, each in given.items() if isinstance(each, torch.Tensor)}
    given |= {name: each.clone() for name, each in tensors.items() if each.is_inference() and name not in weights}
    ctx.saved_names = [name for name in tensors if not given[name].is_inference()]
    ctx.save_for_backward(*(given.pop(name) for name in ctx.saved_names))
    ctx.others = given


def _gradients(names: list[str], backward: Backward | None, ctx: Any, *of_results: Any) -> tuple[Any, ...]:
    gradient, found = of_results[0 if backward else -1], {}
    if gradient is None:
        return (None,) * len(names)
    if backward:
        refuse_second_derivative()
        given = ctx.others | dict(zip(ctx.saved_names, ctx.saved_tensors, strict=True))
        with torch.autocast(gradient.device.type, enabled=False):
            found = backward.gradients(
                gradient.contiguous(), given, {name: shape for name, (shape, _) in ctx.wanted.items()}
            )
    by_name = {
        name: found[name].to(dtype) if name in found else _no_gradient(gradient, shape, dtype)
        for name, (shape, dtype) in ctx.wanted.items()
    }
    return tuple(map(by_name.get, names))
