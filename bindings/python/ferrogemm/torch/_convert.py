"""Makes a model train in FP8."""

import functools
import re
from collections.abc import Sequence
from typing import Any

import torch

from .._errors import InvalidArgumentError, UnsupportedError
from .._options import Swiglu
from ._definition import define
from ._experts import Experts
from ._training import Linear

_ROUTER_CLASS = re.compile(r"Router|Gating|Gate$")
_HINT = "to leave it as it is, name it in skip"


def convert(model: Any, skip: Sequence[str] = ()) -> Any:
    """Turns each plain `torch.nn.Linear` of `model` into a `Linear`, and its experts into `Experts`, and returns it.

    Modules and parameters stay the same objects. Routers stay as they are, and in a model of transformers so do the
    output layer and what it keeps in FP32. `skip` names more modules to leave, by a whole name or by parts of one that
    dots bound. If it raises, the model is unchanged.
    """
    modules, skip = dict(model.named_modules()), [skip] if isinstance(skip, str) else skip
    for part in skip:
        if not any(_is_within(name, part) for name in modules):
            raise InvalidArgumentError(f"skip has {part!r}, but {type(model).__name__} has no such module")
    left = [*skip, *_routers(modules)]
    left += [part for kind in ("", "_strict") for part in getattr(model, f"_keep_in_fp32_modules{kind}", None) or ()]
    output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    taken = {
        name: each
        for name, each in modules.items()
        if (type(each) is torch.nn.Linear or _holds_experts(name, each))
        and each is not output
        and not any(_is_within(name, part) for part in left)
    }
    if not taken:
        raise InvalidArgumentError(f"{type(model).__name__} has no plain torch.nn.Linear or experts to convert")
    if name := next((name for name, each in taken.items() if "forward" in vars(each)), None):
        raise UnsupportedError(
            f"{name} has a forward of its own, as from offloading or sharding; convert first, or {_HINT}"
        )
    activations = {
        each: _activation_of(name, each) for name, each in taken.items() if type(each) is not torch.nn.Linear
    }
    for module in taken.values():
        if module in activations:
            module.__class__ = _converted(module.__class__)
            vars(module).update(activation=activations[module], fp8=True)
        else:
            module.__class__ = Linear
    return model


def _is_within(name: str, part: str) -> bool:
    return f".{part}." in f".{name}."


def _holds_experts(name: str, module: Any) -> bool:
    """In tensors, and not as linear layers."""
    if isinstance(module, Experts) or any(isinstance(each, (torch.nn.Linear, Experts)) for each in module.modules()):
        return False
    is_stacked = any(each.dim() == 3 for each in module.parameters(recurse=False))
    return name.rpartition(".")[2] == "experts" or (is_stacked and "expert" in type(module).__name__.lower())


def _routers(modules: dict[str, Any]) -> list[str]:
    """They lie beside the experts."""
    blocks = {
        name.rpartition(".")[0]
        for name, each in modules.items()
        if name.split(".")[-1] == "experts" or isinstance(each, Experts) or _holds_experts(name, each)
    }
    return [
        name
        for name, each in modules.items()
        if name
        and name.rpartition(".")[0] in blocks
        and (
            isinstance(each, torch.nn.Linear)
            or name.split(".")[-1] in ("gate", "router")
            or _ROUTER_CLASS.search(type(each).__name__)
        )
    ]


def _activation_of(name: str, module: Any) -> Swiglu:
    try:
        activation = define(name, module).swiglu
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}; {_HINT}") from error.__cause__
    if activation is None:
        raise UnsupportedError(
            f"ferrogemm cannot train {name}, a {type(module).__name__}: its activation is another; {_HINT}"
        )
    return activation


@functools.cache
def _converted(original: type) -> Any:
    """It is still of its own class, by which a model knows how to initialise it."""

    def forward(self: Any, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        return Experts.forward(self, hidden_states, top_k_index, top_k_weights)

    def reduce(self: Any) -> tuple[Any, ...]:
        return _blank, (original,), self.__getstate__()

    return type(original.__name__, (Experts, original), {"forward": forward, "__reduce__": reduce})


def _blank(original: type) -> Any:
    return object.__new__(_converted(original))
