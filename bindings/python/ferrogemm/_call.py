"""Packs an operation's arguments as its declaration says, and calls the library."""

import dataclasses
import inspect
import struct
import sys
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar, cast

from ._abi import OPERATIONS
from ._arrays import Tensor, current_stream, in_users_words, is_torch
from ._autograd import note_writes
from ._context import Context, shared_contexts
from ._dlpack import LEGACY_DEFAULT_STREAM
from ._errors import InvalidArgumentError, UnsupportedError, WorkspaceError
from ._library import check, library
from ._options import OPTIONS, Explanation, query
from ._packing import PACKERS, Call, describe_for
from ._streams import hold_until_done
from ._tensors import CPU

Arguments = ParamSpec("Arguments")
Output = TypeVar("Output")

_SIZE, _WORKSPACE = struct.Struct("Q"), struct.Struct("QQ")
_WORKSPACE_AT = _SIZE.size + OPTIONS.offset_of("workspace")
_ASKED = _WORKSPACE.pack(0, 2**64 - 1)
_FIELDS = {name: [(field, PACKERS[kind]) for field, kind, _ in fields] for name, fields in OPERATIONS.items()}
_OUTPUTS = {
    name: [(field, kind) for field, kind, is_output in fields if is_output] for name, fields in OPERATIONS.items()
}


def run(name: str, arguments: dict[str, Any], *also_written: str) -> None:
    """`arguments` has each field of the function's struct by its name, and `options`, `stream` and `context`."""
    outputs, context, options = {}, arguments["context"], arguments["options"]
    for field, kind in _OUTPUTS[name]:
        output = arguments[field]
        if kind == "operand":
            parts = [*output, None, None] if isinstance(output, (tuple, list)) else [output, None]
            outputs[f"{field}.data"], outputs[f"{field}.scales"] = parts[:2]
        else:
            outputs[field] = output
    for field in also_written:
        outputs[field] = arguments[field]
    call, arguments["reserved"], arguments["also_reserved"] = Call(arguments["stream"], outputs), 0, 0
    fields = b"".join([pack(field, arguments[field], call) for field, pack in _FIELDS[name]])
    if options.trust_pointers and any(each.device != call.device for each in call.described):
        options = dataclasses.replace(options, trust_pointers=False)
    args = _SIZE.pack(_SIZE.size + OPTIONS.size + len(fields)) + options._packed + fields
    if (workspace := arguments.get("workspace")) is not None:
        args = _with_workspace(args, workspace, call)
    try:
        if type(context) is _Question:
            return context.ask(name, call.device, args)
        return _launch(getattr(library, name), (context or shared_contexts[call.device])._handle, args, call)
    except (InvalidArgumentError, UnsupportedError) as error:
        raise type(error)(in_users_words(str(error), call.arrays)) from None


def _launch(function: Callable[..., int], context: int | None, args: bytes, call: Call) -> None:
    torch, output = sys.modules.get("torch"), next(iter(call.outputs.values()))
    tensors = _torch_tensors(torch, [array for _, array in call.arrays]) if torch else []
    on_torch_stream = is_torch(output) and (not call.has_stream or call.stream == current_stream(output, call.device))
    strangers = [] if on_torch_stream or call.device == CPU else _on_other_streams(torch, tensors, call)
    if tensors:
        note_writes(_torch_tensors(torch, list(call.outputs.values())), tensors)
    # Torch's allocator is safe on its current stream.
    can_allocate = on_torch_stream and "workspace" not in call.outputs
    try:
        check(function(context, _with_workspace_fields(args, _ASKED) if can_allocate else args, call.stream))
    except WorkspaceError as error:
        if not can_allocate:
            raise
        workspace = output.new_empty(-(-error.needed_bytes // output.element_size()))
        check(function(context, _with_workspace(args, workspace, call), call.stream))
    if call.device != CPU and (strangers or call.described):
        arrays = strangers + [each.owner for each in call.described if _may_be_freed_early(each, call)]
        capsules = [each.capsule for each in call.described if each.capsule is not None]
        if arrays or capsules:
            hold_until_done(call.device, call.stream, arrays, capsules)


def _torch_tensors(torch: Any, arrays: list[Any]) -> list[Any]:
    owners = [array.owner if type(array) is Tensor else array for array in arrays]
    return [owner for owner in owners if isinstance(owner, torch.Tensor)]


def _on_other_streams(torch: Any, tensors: list[Any], call: Call) -> list[Any]:
    """Unless the caller chose the stream, it then waits for torch's, as DLPack would have it."""
    if not tensors or not torch.cuda.is_initialized():
        return []
    own = torch.cuda.current_stream(call.device)
    if _is_same_stream(own.cuda_stream, call.stream):
        return []
    if not call.has_stream:
        is_default = _is_same_stream(call.stream, 0)
        ours = (
            torch.cuda.default_stream(call.device)
            if is_default
            else torch.cuda.ExternalStream(call.stream, call.device)
        )
        ours.wait_stream(own)
    return tensors


def _may_be_freed_early(tensor: Tensor, call: Call) -> bool:
    """A library's allocator hands memory out again in the order of its own stream, and host memory at once."""
    if tensor.owner is None or tensor.device == CPU:
        return tensor.owner is not None
    if is_torch(tensor.owner):
        return False  # see `_on_other_streams`
    own = getattr(tensor.owner, "__cuda_array_interface__", {}).get("stream")
    return own is None or not _is_same_stream(own, call.stream)


def _is_same_stream(first: int, second: int) -> bool:
    return (first or LEGACY_DEFAULT_STREAM) == (second or LEGACY_DEFAULT_STREAM)


class _Question(Context):
    """Stands in for a context, and makes of the call a query."""

    answer: Explanation

    def __init__(self, context: Context | None) -> None:
        self._context = context

    def ask(self, name: str, device: int, args: bytes) -> None:
        self.answer = query(getattr(library, f"{name}_query"), (self._context or shared_contexts[device])._handle, args)


def explaining(operation: Callable[Arguments, Any]) -> Callable[Arguments, Explanation]:
    """The operation's query, which takes the same arguments."""

    def explain(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Explanation:
        question = keywords["context"] = _Question(cast(Context | None, keywords.get("context")))
        operation(*arguments, **keywords)
        return question.answer

    name = operation.__name__
    explain.__name__ = explain.__qualname__ = f"explain_{name}"
    explain.__module__ = operation.__module__
    explain.__doc__ = f"Says how `{name}` would run these arguments, and with what workspace. Addresses may be 0."
    vars(explain)["__signature__"] = inspect.signature(operation).replace(return_annotation=Explanation)
    return explain


def _with_workspace(args: bytes, workspace: Any, call: Call) -> bytes:
    call.outputs["workspace"] = workspace
    call.arrays.append(("workspace", workspace))
    tensor = describe_for(call, "workspace", workspace)
    if list(tensor.element_strides()) != [1]:
        raise InvalidArgumentError("workspace must be a writable, contiguous array with one axis")
    return _with_workspace_fields(args, _WORKSPACE.pack(tensor.address, tensor.shape[0] * tensor.dtype.bits // 8))


def _with_workspace_fields(args: bytes, fields: bytes) -> bytes:
    return args[:_WORKSPACE_AT] + fields + args[_WORKSPACE_AT + len(fields) :]
