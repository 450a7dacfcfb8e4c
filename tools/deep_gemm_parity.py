"""Compares `ferrogemm.deep_gemm` with an installed DeepGEMM: its public names, their arguments, and its helpers' bytes.

Without a GPU it leaves out the helpers that are kernels in DeepGEMM. The exit status is 1 if anything differs.
"""

import inspect
import itertools
import sys
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import deep_gemm
import torch

from ferrogemm import UnsupportedError
from ferrogemm import deep_gemm as ours

Helper = tuple[str, Callable[[Any], Any]]
DEVICES = ["cpu", "cuda"][: 1 + torch.cuda.is_available()]
# What DeepGEMM's modules hold only because they import it.
IMPORTED = {"Callable", "Iterable", "Optional", "Tuple", "envs", "persistent_envs", "mlopart"}


def differing_names(theirs: ModuleType, own: ModuleType) -> Iterator[str]:
    """A name that ferrogemm refuses with a reason is no difference."""
    for name, their in vars(theirs).items():
        is_foreign = isinstance(their, ModuleType) and not their.__name__.startswith("deep_gemm")
        if name.startswith("_") or name in IMPORTED or is_foreign:
            continue
        try:
            found = getattr(own, name)
        except UnsupportedError:
            continue
        except AttributeError:
            yield f"{theirs.__name__}.{name} is absent"
            continue
        if inspect.isfunction(their) and "mega" not in name:
            yield from (f"{name} lacks the argument {lacked}" for lacked in _lacked_arguments(their, found))


def _lacked_arguments(theirs: Callable[..., Any], own: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(own).parameters
    takes_any = any(each.kind is each.VAR_KEYWORD for each in parameters.values())
    return [] if takes_any else [name for name in inspect.signature(theirs).parameters if name not in parameters]


def casts(device: str) -> Iterator[Helper]:
    for dtype, (rows, k), power_of_two in itertools.product(
        (torch.bfloat16, torch.float32), ((256, 512), (128, 320), (7, 130)), (False, True)
    ):
        x = (torch.randn(rows, k) * 10.0 ** torch.randint(-7, 4, (rows, 1))).to(device, dtype)
        x[0], x[1, :8] = 0, torch.tensor([0.25, 0.75, 1.25, 1.75, -2.5, -3.5, 5, 6])
        x[1, 8:] = 0
        yield from _casts_of(x, power_of_two)


def _casts_of(x: Any, power_of_two: bool) -> Iterator[Helper]:
    label = f"{list(x.shape)} of {x.dtype}, use_ue8m0={power_of_two}"
    for kind, block, packed in itertools.product(("fp8", "fp4"), (32, 128), {False, power_of_two}):

        def there_and_back(library: Any, kind: str = kind, block: int = block, packed: bool = packed) -> Any:
            pair = getattr(library, f"per_token_cast_to_{kind}")(x, power_of_two, block, packed)
            return *pair, getattr(library, f"cast_back_from_{kind}")(*pair, block, packed)

        yield f"per_token_cast_to_{kind} and back, {label}, {block}, {packed}", there_and_back
    yield f"per_block_cast_to_fp8, {label}", lambda library: library.per_block_cast_to_fp8(x, power_of_two)
    for dims in ((0,), (1,), (0, 2), (0, 1, 2)):

        def along(library: Any, dims: tuple[int, ...] = dims) -> Any:
            return library.per_custom_dims_cast_to_fp8(x[:, :, None], dims, power_of_two)

        yield f"per_custom_dims_cast_to_fp8, {label}, {dims}", along
    if len(x) % 128 == 0:
        yield f"per_channel_cast_to_fp8, {label}", lambda library: library.per_channel_cast_to_fp8(x, power_of_two)
        yield f"per_token_cast_to_nvfp4, {label}", lambda library: library.per_token_cast_to_nvfp4(x, 16, power_of_two)
        yield f"with a global scale, {label}", lambda library: library.per_token_cast_to_nvfp4(x, global_scale=3.7)


def others(device: str) -> Iterator[Helper]:
    codes = torch.arange(256, dtype=torch.uint8, device=device).view(8, 32)
    scales = (codes.int() << 23).view(torch.float32)
    edges = torch.tensor([0, 1e-45, 1, 1.0001, -3, 3e38, torch.inf, torch.nan], device=device)
    yield "ceil_to_ue8m0", lambda library: library.ceil_to_ue8m0(edges)
    yield "pack_ue8m0_to_int", lambda library: library.pack_ue8m0_to_int(scales)
    yield "unpack_ue8m0_from_int", lambda library: library.unpack_ue8m0_from_int(codes.view(torch.int32))
    yield "unpack_e4m3_sf_from_int", lambda library: library.unpack_e4m3_sf_from_int(codes.view(torch.int32))
    yield "transpose_packed_fp4", lambda library: library.transpose_packed_fp4(codes.view(torch.int8))
    yield "cast_back_from_fp4", lambda library: library.cast_back_from_fp4(codes.view(torch.int8), scales[:, 9:11], 32)


def layouts() -> Iterator[Helper]:
    scales, ends = (
        2.0 ** torch.randint(-9, 9, (3, 301, 7), device="cuda"),
        torch.tensor([5, 128, 200], device="cuda").int(),
    )
    lengths = torch.randint(0, 9000, (37, 2), device="cuda").int().sort().values
    a, b = torch.randn(2, 3, 64, 64, device="cuda").round().bfloat16()
    yield "get_mn_major_tma_aligned_tensor", lambda library: library.get_mn_major_tma_aligned_tensor(scales)
    yield "packed", lambda library: library.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales)
    yield "packed by ends", lambda library: library.get_mn_major_tma_aligned_packed_ue8m0_tensor(scales[0], ends)
    yield "transform_sf", lambda library: library.transform_sf_into_required_layout(scales, 301, 896, (1, 128), 3)
    yield (
        "the indexer's schedule",
        lambda library: library.get_paged_mqa_logits_metadata(lengths, 64, library.get_num_sms()),
    )
    yield "the alignment", lambda library: torch.tensor(library.get_theoretical_mk_alignment_for_contiguous_layout(4))
    yield "batched_syrk", lambda library: library.batched_syrk(a, d := torch.empty_like(a)) or d
    yield "batched_symm", lambda library: library.batched_symm(a + a.mT, b, d := torch.empty_like(a)) or d


def as_bytes(result: Any) -> list[Any]:
    tensors = result if isinstance(result, tuple) else (result,)
    return [(each.dtype, each.shape, each.flatten().contiguous().view(torch.uint8).tolist()) for each in tensors]


def main() -> int:
    torch.manual_seed(0)
    modules = [(deep_gemm, ours)] + [
        (getattr(deep_gemm, name), getattr(ours, name)) for name in ("utils", "testing", "locality_domain", "epilogue")
    ]
    differences = [each for pair in modules for each in differing_names(*pair)]
    helpers = [(f"{name} on {device}", call) for device in DEVICES for name, call in (*casts(device), *others(device))]
    helpers += layouts() if "cuda" in DEVICES else ()
    differences += [
        f"{name} gives other bytes" for name, call in helpers if as_bytes(call(deep_gemm)) != as_bytes(call(ours))
    ]
    print(
        *differences,
        f"DeepGEMM {vars(deep_gemm)['__version__']}: {len(helpers)} calls, {len(differences)} differences",
        sep="\n",
    )
    return int(bool(differences))


if __name__ == "__main__":
    sys.exit(main())
