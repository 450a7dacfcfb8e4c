"""Prints the table of docs/cards.md that says which kernels each format takes, from the library's own plans."""

from collections.abc import Iterator

import ferrogemm
from ferrogemm import Context, DType, Explanation, Operand, Tensor
from ferrogemm.bench import formats

CARDS = {"H100, H200": ("h100", "hopper"), "RTX Blackwell": ("rtx5090", "sm120"), "other cards": ("l40s", "portable")}
TOKENS, WIDTH, EXPERTS = 256, 2048, 8


def weights(name: str, *shape: int) -> Operand:
    return formats.weights_of(name, shape, lambda dtype, extents, _: Tensor(0, dtype, extents))


def plans(name: str, context: Context) -> Iterator[Explanation]:
    x, choices = Tensor(0, formats.token_type(name), (TOKENS, WIDTH)), (TOKENS, 2)
    weight_only = formats.is_weight_only(name)
    yield ferrogemm.explain_linear(x, weights(name, WIDTH, WIDTH), x, weight_only=weight_only, context=context)
    routing = Tensor(0, DType.I32, choices), Tensor(0, DType.F32, choices)
    experts = weights(name, EXPERTS, 2 * WIDTH, WIDTH), weights(name, EXPERTS, WIDTH, WIDTH)
    yield ferrogemm.explain_moe(x, *routing, *experts, x, weight_only=weight_only, context=context)


def cell(name: str, context: Context) -> str:
    linear, experts = (plan.kernel.partition("_")[0] for plan in plans(name, context))
    return "portable" if "portable" in (linear, experts) else "tuned, experts fused" if experts == "gated" else "tuned"


def table() -> str:
    contexts, names = (
        [Context.model(card, path=path) for card, path in CARDS.values()],
        dict[tuple[str, ...], list[str]](),
    )
    for name in formats.NAMES:
        tokens = "FP8" if formats.meets_fp8_tokens(name) else "16-bit"
        cells = (cell(name, context) for context in contexts)
        names.setdefault((tokens, *cells), []).append(f"`{name}`")
    rows = [["Weights", "Tokens", *CARDS], ["---"] * (2 + len(CARDS))]
    rows += [[", ".join(alike), *cells] for cells, alike in names.items()]
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


if __name__ == "__main__":
    print(table())
