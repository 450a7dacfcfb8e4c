"""Random weights in each format that the engines load, and what layers of their exact values give."""

from typing import NamedTuple

import torch

EXPERTS, TOP_K, WIDTH, INNER = 8, 2, 256, 256
# Activations are rounded twice, to FP8 or to 16 bits.
LIMITS = {"fp8": 0.06, "mxfp4": 0.06, "bf16": 0.015}
FP8_CONFIG = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


class Matrix(NamedTuple):
    stored: torch.Tensor
    scales: torch.Tensor | None
    exact: torch.Tensor


def matrix(form, n, k):
    if form == "bf16":
        stored = (torch.randn(n, k, device="cpu") * 2 / k**0.5).bfloat16()
        return Matrix(stored, None, stored.float())
    if form == "fp8":
        stored = (torch.randn(n, k, device="cpu") * 64).to(torch.float8_e4m3fn)
        scales = (0.5 + torch.rand(-(-n // 128), -(-k // 128), device="cpu").float()) / 32 / k**0.5
        spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[:n, :k]
        return Matrix(stored, scales, stored.float() * spread)
    stored = torch.randint(256, (n, k // 2), dtype=torch.uint8, device="cpu")
    scales = torch.randint(121, 124, (n, k // 32), dtype=torch.uint8, device="cpu")
    return Matrix(stored, scales, e2m1(stored) * (scales.float() - 127).exp2().repeat_interleave(32, 1))


def e2m1(pairs):
    magnitudes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float32, device="cpu")
    return torch.cat([magnitudes, -magnitudes])[torch.stack([pairs & 15, pairs >> 4], -1).flatten(1).long()]


def new_experts(form, width=WIDTH, inner=INNER):
    """Each is gate, down and up, under the engines' names for them."""
    shapes = {"w1": (inner, width), "w2": (width, inner), "w3": (inner, width)}
    return [{name: matrix(form, *shape) for name, shape in shapes.items()} for _ in range(EXPERTS)]


def route(logits, top_k=TOP_K):
    shares, ids = logits.float().softmax(-1).topk(top_k)
    return shares, ids.int()


def swiglu(gate, up, limit=torch.inf, alpha=1.0, beta=0.0, function=None):
    if function:
        return function(gate, up)
    gate = gate.clamp(max=limit)
    return gate * torch.sigmoid(alpha * gate) * (up.clamp(-limit, limit) + beta)


def gelu(gate, up):
    return torch.nn.functional.gelu(gate) * up


def step(gate, up):
    return torch.nn.functional.silu(gate).clamp(max=1) * up.clamp(-1, 1)


def situ(gate, up):
    return 1.5 * (gate / 1.5).tanh() * gate.sigmoid() * 2 * (up / 2).tanh()


def squared_relu(gate, _up):
    return gate.relu().square()


def expert_output(expert, x, biases=(0, 0, 0), **activation):
    gate, up = (x @ expert[name].exact.T + bias for name, bias in zip(("w1", "w3"), biases[:2], strict=True))
    return swiglu(gate, up, **activation) @ expert["w2"].exact.T + biases[2]


def layer_output(experts, x, shares, ids, biases=None, **activation):
    x, shares, ids = x.float().cpu(), shares.cpu(), ids.cpu()
    return sum(
        (shares * (ids == index)).sum(1, keepdim=True)
        * expert_output(expert, x, biases[index] if biases else (0, 0, 0), **activation)
        for index, expert in enumerate(experts)
    )


def assert_close(found, expected, form):
    assert found.shape == expected.shape
    error, size = (found.float().cpu() - expected).norm(), expected.norm()
    assert error <= LIMITS[form] * size, error / size
