"""Loads the C library. Argument structs are passed as packed bytes, which is ten times quicker than Structures."""

import ctypes
from ctypes import c_char_p, c_int32, c_int64, c_uint32, c_void_p
from pathlib import Path
from typing import Any

from ._errors import BY_STATUS, InternalError

_SIGNATURES: dict[str, tuple[Any, list[Any]]] = {
    "fg_version": (c_char_p, []),
    "fg_last_error": (c_char_p, []),
    "fg_kernel_name": (c_char_p, [c_uint32]),
    "fg_device_count": (c_int32, [c_void_p]),
    "fg_device_describe": (c_int32, [c_uint32, c_void_p]),
    "fg_context_create": (c_int32, [c_char_p, c_void_p]),
    "fg_context_destroy": (None, [c_void_p]),
    "fg_context_describe": (c_int32, [c_void_p, c_void_p]),
    "fg_preload": (c_int32, [c_void_p]),
    "fg_tma_aligned_size": (c_int64, [c_int64, c_uint32]),
}
_OPERATIONS = (
    "fg_gemm",
    "fg_grouped_gemm",
    "fg_masked_gemm",
    "fg_k_grouped_gemm",
    "fg_linear",
    "fg_moe",
    "fg_moe_gate_up",
    "fg_prenorm_gemm",
    "fg_indexer_logits",
    "fg_paged_indexer_logits",
    "fg_quantize",
)
_SIGNATURES |= dict.fromkeys(
    (
        *_OPERATIONS,
        *(f"{name}_query" for name in _OPERATIONS),
        "fg_dequantize",
        "fg_convert_scales",
        "fg_repack_fp4",
        "fg_indexer_schedule",
        "fg_moe_route",
        "fg_moe_combine",
    ),
    (c_int32, [c_void_p, c_char_p, c_void_p]),
)


def _load() -> ctypes.CDLL:
    path = Path(__file__).with_name("libferrogemm.so")
    if not path.exists():
        raise ImportError(f"{path} is missing: install ferrogemm with pip, or run `make build` in its checkout")
    loaded = ctypes.CDLL(str(path))
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(loaded, name)
        function.restype, function.argtypes = result, arguments
    return loaded


library = _load()


def check(status: int) -> None:
    if status:
        raise BY_STATUS.get(status, InternalError)(text(library.fg_last_error()))


def text(field: bytes) -> str:
    return field.partition(b"\0")[0].decode(errors="replace")


def version() -> str:
    return text(library.fg_version())
