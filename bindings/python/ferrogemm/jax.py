"""Runs an operation from JAX, whose arrays are immutable: XLA makes the outputs, and the work joins its stream."""

import inspect
from collections.abc import Callable
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

import ferrogemm

from ._arrays import describe_memory
from ._dlpack import device_of, read
from ._errors import InvalidArgumentError
from ._tensors import CPU, Operand

__all__ = ["call"]

# Or `jit` would trace the block sizes.
jax.tree_util.register_pytree_node(
    Operand,
    lambda each: ((*each[:2], *each[5:]), each[2:5]),
    lambda form, arrays: Operand(*arrays[:2], *form, *arrays[2:]),
)


def call(operation: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls an operation such as `ferrogemm.gemm`, with a `jax.ShapeDtypeStruct` in place of each output.

    It returns the output, or a tuple of several, and works under `jit` and `vmap`. Workspace comes from XLA. What the
    operation does not write, such as a dead row, holds any bits.
    """
    leaves, tree = jax.tree.flatten((arguments, keywords))
    inputs = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)]
    outputs = [index for index, leaf in enumerate(leaves) if isinstance(leaf, jax.ShapeDtypeStruct)]
    if not outputs or {"stream", "workspace"} & set(keywords):
        raise InvalidArgumentError("give a jax.ShapeDtypeStruct for each output, and neither stream nor workspace")
    # The callback must not hold on to tracers.
    constants = [None if index in inputs else leaf for index, leaf in enumerate(leaves)]

    def with_tensors(function: Callable[..., Any], tensors: list[ferrogemm.Tensor], **more: Any) -> Any:
        placed = dict(zip(inputs + outputs, tensors, strict=True))
        positional, named = tree.unflatten([placed.get(index, leaf) for index, leaf in enumerate(constants)])
        return function(*positional, **named, **more)

    shapes = [leaves[index] for index in outputs]
    device = CPU if jax.default_backend() == "cpu" else jax.local_devices()[0].local_hardware_id
    if "workspace" in inspect.signature(operation).parameters:
        explain = getattr(ferrogemm, f"explain_{operation.__name__}")
        plan = with_tensors(explain, [describe_memory(leaves[index], 0, device) for index in inputs + outputs])
        shapes += [jax.ShapeDtypeStruct((plan.workspace_bytes,), "uint8")] * bool(plan.workspace_bytes)

    def run(context: Any, results: list[Any], *given: Any) -> None:
        tensors = [_describe(buffer) for buffer in (*given, *results)]
        workspace = {"workspace": tensors.pop()} if len(results) > len(outputs) else {}
        with_tensors(operation, tensors, stream=0 if tensors[-1].device == CPU else context.stream, **workspace)

    results = buffer_callback(run, shapes, vmap_method="sequential")(*(leaves[index] for index in inputs))[
        : len(outputs)
    ]
    return results[0] if len(outputs) == 1 else tuple(results)


def _describe(buffer: Any) -> ferrogemm.Tensor:
    return describe_memory(buffer, read("a buffer", buffer.__dlpack__()).address, device_of("a buffer", buffer))
