"""Makes a model train in FP8."""

from collections.abc import Sequence
from typing import Any

import torch

from .._errors import InvalidArgumentError, UnsupportedError
from ._definition import define
from ._experts import Experts
from ._linear import Linear


class _ExpertsOfTransformers(Experts):
    """Some models name the arguments."""

    def forward(self, hidden_states: Any, top_k_index: Any, top_k_weights: Any) -> Any:
        return super().forward(hidden_states, top_k_index, top_k_weights)


def convert(model: Any, skip: Sequence[str] = ()) -> Any:
    """Turns each plain `torch.nn.Linear` of `model` into a `Linear`, and its experts into `Experts`, and returns it.

    The parameters stay the same objects, under the same names. Routers stay as they are, and so does the output layer
    of a model of transformers. `skip` names more modules to leave, by a whole name or by parts of one that dots bound.
    If it raises, the model is unchanged.
    """
    modules, skip = dict(model.named_modules(remove_duplicate=False)), [skip] if isinstance(skip, str) else skip
    for part in skip:
        if not any(_is_within(name, part) for name in modules):
            raise InvalidArgumentError(f"skip has {part!r}, but {type(model).__name__} has no such module")
    taken = {name: each for name, each in modules.items() if not any(_is_within(name, part) for part in skip)}
    blocks = {
        _parent(name) for name, each in modules.items() if name.rpartition(".")[2] == "experts" or _holds_experts(each)
    }
    output = model.get_output_embeddings() if hasattr(model, "get_output_embeddings") else None
    layers = [
        each
        for name, each in taken.items()
        if type(each) is torch.nn.Linear and each is not output and _parent(name) not in blocks
    ]
    experts = {
        name: _as_experts(name, each)
        for name, each in taken.items()
        if name and _holds_experts(each) and not isinstance(each, Experts)
    }
    if not layers and not experts:
        raise InvalidArgumentError(f"{type(model).__name__} has no plain torch.nn.Linear or experts to convert")
    for layer in layers:
        layer.__class__ = Linear
    for name, replacement in experts.items():
        model.set_submodule(name, replacement)
    return model


def _is_within(name: str, part: str) -> bool:
    return f".{part}." in f".{name}."


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _holds_experts(module: Any) -> bool:
    return "expert" in type(module).__name__.lower() and any(
        each.dim() == 3 for each in module.parameters(recurse=False)
    )


def _as_experts(name: str, module: Any) -> Any:
    hint = "to leave it as it is, name it in skip"
    try:
        activation = define(name, module).swiglu
    except UnsupportedError as error:
        raise UnsupportedError(f"{error}; {hint}") from error.__cause__
    if activation is None:
        raise UnsupportedError(
            f"ferrogemm cannot train {name}, a {type(module).__name__}: its activation is another; {hint}"
        )
    experts = _ExpertsOfTransformers(*module.down_proj.shape, activation=activation, device="meta").train(
        module.training
    )
    for key, parameter in module.named_parameters():
        setattr(experts, key, parameter)
    return experts
