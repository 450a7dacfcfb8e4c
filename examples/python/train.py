"""Trains a small mixture-of-experts language model on Python's own help texts, in torch's BF16 and then in FP8."""

import argparse
from pydoc_data.topics import topics

import torch
from torch.nn import Linear, Parameter, functional

import ferrogemm.torch

WIDTH, HEADS, LAYERS, EXPERTS, TOP_K, CONTEXT, BATCH, BYTES = 128, 4, 2, 4, 2, 32, 8, 256


class PlainExperts(torch.nn.Module):
    """In the form that transformers' models have, which `convert` knows."""

    def __init__(self) -> None:
        super().__init__()
        self.gate_up_proj = Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 20)
        self.down_proj = Parameter(torch.randn(EXPERTS, WIDTH, WIDTH) / 20)
        self.act_fn = torch.nn.SiLU()

    def forward(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        gate, up = (x @ self.gate_up_proj.mT).chunk(2, -1)
        results = (self.act_fn(gate) * up) @ self.down_proj.mT
        return (results[ids, torch.arange(len(x), device=x.device)[:, None]] * weights[..., None]).sum(1)


class Mixture(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.router, self.experts = Linear(WIDTH, EXPERTS), PlainExperts()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, ids = self.router(x.flatten(0, 1)).softmax(1).topk(TOP_K)
        return self.experts(x.flatten(0, 1), ids, weights).view_as(x)


class Block(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv, self.out, self.mixture = Linear(WIDTH, 3 * WIDTH), Linear(WIDTH, WIDTH), Mixture()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        q, k, v = self.qkv(functional.rms_norm(x, [WIDTH])).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.out(functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2))
        return x + self.mixture(functional.rms_norm(x, [WIDTH]))


class Model(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.places = torch.nn.Embedding(BYTES, WIDTH), Parameter(torch.randn(CONTEXT, WIDTH))
        self.layers = torch.nn.Sequential(*(Block() for _ in range(LAYERS)), Linear(WIDTH, BYTES))

    def loss(self, text: torch.Tensor, sequences: int) -> torch.Tensor:
        batch = text[torch.randint(len(text) - CONTEXT, (sequences, 1)) + torch.arange(CONTEXT + 1)]
        with torch.autocast(text.device.type, torch.bfloat16):
            logits = self.layers(self.embedding(batch[:, :-1]) + self.places)
        return functional.cross_entropy(logits.float().flatten(0, 1), batch[:, 1:].flatten())


def loss_after(steps: int, text: torch.Tensor, *, fp8: bool = False) -> float:
    """On the last tenth of the text, which it does not train on."""
    torch.manual_seed(0)
    model, cut = Model().to(text.device), len(text) * 9 // 10
    if fp8:
        ferrogemm.torch.convert(model)
    optimizer = torch.optim.AdamW(model.parameters(), 3e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
    for _ in range(steps):
        optimizer.zero_grad()
        model.loss(text[:cut], BATCH).backward()
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return float(model.loss(text[cut:], 512))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--steps", type=int, default=600)
    args = parser.parse_args()
    corpus = torch.tensor(list(" ".join(" ".join(topics.values()).split()).encode()), device=args.device)
    print(f"untrained: {loss_after(0, corpus):.5f}")
    print(f"BF16:      {loss_after(args.steps, corpus):.5f}")
    print(f"FP8:       {loss_after(args.steps, corpus, fp8=True):.5f}")
