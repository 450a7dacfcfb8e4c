"""Every mixture-of-experts architecture computes its own function on ferrogemm, or is refused by name."""

import copy

import pytest
from support.hugging_face import error, integration, torch

from ferrogemm import UnsupportedError

architectures = pytest.importorskip("support.architectures")

# Their experts have biases, other layouts or identities among them, or are no plain weighted sum.
REFUSED = {"aria", "dbrx", "gpt_oss", "jetmoe", "llama4", "longcat_flash", "nllb_moe", "openai_privacy_filter"}
REFUSED |= {"switch_transformers", "vitpose_backbone"}


def with_rounding_noise(plain):
    """Architectures differ tenfold in how much they amplify the 3% by which FP8 rounds each layer's input."""
    noisy = copy.deepcopy(plain)
    for name, module in noisy.named_modules():
        if isinstance(module, torch.nn.Linear) or name.endswith(".experts"):
            module.register_forward_pre_hook(
                lambda _, given: (given[0] * (1 + 0.03 * torch.randn_like(given[0])), *given[1:])
            )
    return architectures.outputs(noisy)


def check(model, plain):
    names = [name for name, _ in plain.named_modules() if name.endswith(".experts")]
    assert names
    for name in names:
        own, ours = plain.get_submodule(name), model.get_submodule(name)
        assert ours.down_proj.dtype == torch.float8_e4m3fn
        assert ours.ferrogemm_definition.swiglu, "they would not be fused"
        count, width = own.down_proj.shape[:2]
        routing = torch.rand(24, count, device=plain.device).topk(2)
        # The larger inputs reach any clamp.
        for size in (1, 30):
            given = size * torch.randn(24, width, device=plain.device), routing.indices, routing.values
            assert error(ours(*given), own(*given)) < (0.07 if size == 1 else 0.2), name
    expected = architectures.outputs(plain)
    assert error(architectures.outputs(model), expected) < 2 * error(with_rounding_noise(plain), expected)


@pytest.mark.parametrize("folder", architectures.folders())
def test_it_matches_its_unquantised_self_or_is_refused(enabled_place, folder, tmp_path):
    pytest.importorskip("accelerate")
    plain, place = architectures.shrunk(folder), enabled_place
    architectures.save_as_fp8(plain, tmp_path)
    plain.to(place)
    for make in (
        lambda: integration.quantize(copy.deepcopy(plain)),
        lambda: type(plain).from_pretrained(tmp_path, device_map=place),
    ):
        if folder in REFUSED:
            with pytest.raises(UnsupportedError, match=r"cannot run \S+\.experts, a \w+, in FP8"):
                make()
        else:
            check(make(), plain)
