"""Models of transformers: trained whole in FP8, and with LoRA over frozen FP8 weights."""

import copy
import pickle

import pytest
from support.hugging_face import integration, torch, transformers

from ferrogemm import InvalidArgumentError, UnsupportedError
from ferrogemm.torch import Experts, Linear, convert

SIZES = {"vocab_size": 64, "hidden_size": 128, "intermediate_size": 256, "moe_intermediate_size": 96, "head_dim": 64}
SIZES |= {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 4}


@pytest.fixture
def place(enabled_place):
    with torch.enable_grad():
        yield enabled_place


def new_model(name, place, **changes):
    """Every token takes all four experts, so that no rounding changes a choice."""
    config = transformers.AutoConfig.for_model(name, **SIZES | changes)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(place)


def gradients_of(model, tokens):
    model.zero_grad(), model(tokens, labels=tokens).loss.backward()
    return {name: each.grad for name, each in model.named_parameters() if each.grad is not None}


def assert_alike(found, expected, limit):
    assert found.keys() == expected.keys()
    errors = {name: ((found[name] - each).norm() / each.norm()).item() for name, each in expected.items() if each.any()}
    assert 0 < max(errors.values()) < limit, errors


def test_a_converted_model_has_the_same_parameters_and_gradients(place):
    plain, tokens = (
        new_model("qwen2_moe", place, num_experts=4, shared_expert_intermediate_size=64),
        torch.randint(64, (4, 40)),
    )
    model = copy.deepcopy(plain)
    parameters = dict(model.named_parameters())
    assert convert(model, skip=["layers.0.self_attn", "o_proj"]) is model
    assert all(each is parameters[name] for name, each in model.named_parameters())
    ours = {
        name.removeprefix("model.layers.")
        for name, each in model.named_modules()
        if isinstance(each, (Linear, Experts))
    }
    parts = ["experts", *(f"shared_expert.{name}_proj" for name in ("gate", "up", "down"))]
    assert ours == {f"{layer}.mlp.{part}" for layer in "01" for part in parts} | {
        f"1.self_attn.{name}_proj" for name in "qkv"
    }
    assert_alike(*(gradients_of(each, tokens.to(place)) for each in (model, plain)), 0.2)


def test_converted_experts_keep_their_hooks_and_their_models_way_to_start(place):
    model, calls = convert(new_model("qwen3_moe", "meta", num_experts=4)).to_empty(device=place), []
    experts = model.model.layers[0].mlp.experts
    torch.nn.init.zeros_(experts.down_proj), model._init_weights(experts)
    assert experts.down_proj.std().item() == pytest.approx(0.02, rel=0.1)
    assert isinstance(pickle.loads(pickle.dumps(experts)), Experts)

    model = new_model("qwen3_moe", place, num_experts=4)
    model.model.layers[0].mlp.experts.register_forward_hook(lambda *_: calls.append(1))
    copy.deepcopy(convert(model))(torch.ones(1, 2, dtype=torch.long, device=place))
    assert calls == [1]


def test_a_router_with_layers_of_its_own_stays(place):
    model = convert(new_model("hunyuan_v1_moe", place, num_experts=4, moe_topk=2))
    block = model.model.layers[0].mlp
    assert (type(block.gate.wg), type(block.shared_mlp.up_proj), isinstance(block.experts, Experts)) == (
        torch.nn.Linear,
        Linear,
        True,
    )


def test_what_cannot_be_converted_leaves_the_model_as_it_was(place):
    model = new_model("gpt_oss", place, num_local_experts=4)
    kinds = list(map(type, model.modules()))
    with pytest.raises(UnsupportedError, match=r"layers\.0\.mlp\.experts.*name it in skip"):
        convert(model)
    with pytest.raises(InvalidArgumentError, match="'expert', but GptOssForCausalLM has no such module"):
        convert(model, skip="expert")
    layer = model.model.layers[1].self_attn.o_proj
    layer.forward = layer.forward
    with pytest.raises(UnsupportedError, match="o_proj has a forward of its own"):
        convert(model, skip="experts")
    del layer.forward
    assert kinds == list(map(type, model.modules()))
    assert isinstance(convert(model, skip="experts").model.layers[0].self_attn.q_proj, Linear)
    with pytest.raises(InvalidArgumentError, match=r"no plain torch\.nn\.Linear"):
        convert(model, skip="experts")


def test_lora_trains_over_fp8_weights(place):
    peft = pytest.importorskip("peft")
    plain, tokens = (
        new_model("qwen3_moe", place, num_experts=4, mlp_only_layers=[0]),
        torch.randint(64, (4, 40)).to(place),
    )
    settings = peft.LoraConfig(r=4, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model, plain = (
        peft.get_peft_model(each, copy.deepcopy(settings))
        for each in (integration.quantize(copy.deepcopy(plain)), plain)
    )
    peft.set_peft_model_state_dict(model, peft.get_peft_model_state_dict(plain))
    assert_alike(gradients_of(model, tokens), gradients_of(plain, tokens), 0.2)

    optimizer, losses = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.02), []
    for _ in range(12):
        optimizer.zero_grad(), losses.append(model(tokens, labels=tokens).loss), losses[-1].backward(), optimizer.step()
    assert losses[-1] < losses[0] - 0.1
