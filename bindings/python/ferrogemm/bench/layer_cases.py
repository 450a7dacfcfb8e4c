"""Random linear layers and layers of experts, with weights in any format."""

import functools
from typing import Any

import torch

import ferrogemm
from ferrogemm import DType, Operand, Tensor

from .._abi import BLOCKS, NAMED_FORMATS
from . import formats
from .cases import BF16, FP8, Case, bind, relative_error
from .shapes import Shape

_FLOATS = {DType.F32: torch.float32, DType.BF16: BF16, DType.F16: torch.float16, DType.E4M3: FP8}
_FLOATS |= {DType.UE8M0: torch.float8_e8m0fnu}
_CHECKED_TOKENS = 2
#: The hidden values are rounded to E4M3.
_LAYER_TOLERANCE = 0.06


def linear(shape: Shape) -> Case:
    (name, _), m, n, k = shape.formats(), shape.m, shape.n, shape.k
    x, weights, y = _tokens(name, m, k), formats.weights_of(name, (n, k), _random), torch.empty(m, n, dtype=BF16)
    return Case(
        2 * m * n * k,
        formats.bytes_of(name, n, k) + 2 * m * (k + n),
        y,
        *bind("linear", x, _described(name, weights), y, weight_only=formats.is_weight_only(name)),
        None,
        lambda found: relative_error(found, x.float() @ _values(name, weights, ..., n, k).T),
    )


def moe(shape: Shape) -> Case:
    """Each token chooses its experts at random."""
    (first, second), m, inner, width = shape.formats(), shape.m, shape.n, shape.k
    x, y = _tokens(first, m, width), torch.empty(m, width, dtype=BF16)
    shares, ids = torch.rand(m, shape.groups).topk(shape.top_k)
    gate_up = formats.weights_of(first, (shape.groups, 2 * inner, width), _random)
    down = formats.weights_of(second, (shape.groups, width, inner), _random)

    def result(token: int, expert: int) -> Any:
        gate, up = (_values(first, gate_up, expert, 2 * inner, width) @ x[token].float()).chunk(2)
        return _values(second, down, expert, width, inner) @ (torch.nn.functional.silu(gate) * up)

    def error(found: Any) -> float:
        tokens = range(m)[-_CHECKED_TOKENS:]
        expected = [
            shares[token] @ torch.stack([result(token, each) for each in ids[token].tolist()]) for token in tokens
        ]
        return relative_error(found[tokens.start :], torch.stack(expected))

    layer = x, ids.int(), shares, _described(first, gate_up), _described(second, down), y
    expert_bytes = formats.bytes_of(first, 2 * inner, width) + formats.bytes_of(second, width, inner)
    return Case(
        6 * m * shape.top_k * inner * width,
        len(ids.unique()) * expert_bytes + 4 * m * width,
        y,
        *bind("moe", *layer, weight_only=formats.is_weight_only(first)),
        None,
        error,
        tolerance=_LAYER_TOLERANCE,
    )


def _tokens(name: str, m: int, k: int) -> Any:
    """Each block has the largest E4M3 value, so that quantising them changes none."""
    codes = (torch.randn(m, k) * 100).clamp(-448, 448)
    codes[:, ::32] = 448
    return (codes.to(FP8).float() / 256).to(_FLOATS[formats.token_type(name)])


def _random(dtype: DType, shape: tuple[int, ...], is_scales: bool) -> Any:
    if is_scales:
        return (2.0 ** -torch.randint(6, 8, shape)).to(_FLOATS[dtype])
    if dtype in _FLOATS:
        # A matrix at a time, since FP32 takes up to four times the room.
        data = torch.empty(shape, dtype=_FLOATS[dtype])
        for matrix in data.view(-1, *shape[-2:]):
            matrix.copy_(torch.randn(shape[-2:]) * (64 if dtype is DType.E4M3 else 1 / 64))
        return data
    values, block_bytes = BLOCKS.get(dtype, (1, dtype.bits // 8))
    if dtype.name.startswith("GGUF"):
        blocks = _usual_blocks(dtype, torch.get_default_device())
        return blocks[torch.randint(len(blocks), (*shape[:-1], shape[-1] // values), dtype=torch.int32)].flatten(-2)
    data = torch.randint(256, (*shape[:-1], shape[-1] // values * block_bytes), dtype=torch.uint8)
    return data.view(torch.int32 if dtype is DType.U4X8 else torch.int8)


@functools.cache
def _usual_blocks(dtype: DType, device: Any) -> Any:
    """Of random bytes, those whose scales happen to be of an ordinary size."""
    (values, block_bytes), count = BLOCKS[dtype], 4096
    blocks = torch.randint(256, (count, block_bytes), dtype=torch.uint8, device=device)
    largest = ferrogemm.dequantize(Tensor.of(blocks, dtype), torch.empty(count, values, device=device)).abs().amax(1)
    return blocks[(largest > 2**-6) & (largest < 1)]


def _described(name: str, weights: Operand) -> Operand:
    """Torch's integer types do not say what the codes are."""
    dtype = NAMED_FORMATS[name][0]
    return weights if dtype in _FLOATS else weights._replace(data=Tensor.of(weights.data, dtype))


def _values(name: str, weights: Operand, index: Any, n: int, k: int) -> Any:
    if name in ("bf16", "f16"):
        return weights.data[index].float()
    one = weights._replace(data=weights.data[index], scales=None if weights.scales is None else weights.scales[index])
    return ferrogemm.dequantize(_described(name, one), torch.empty(n, k))
