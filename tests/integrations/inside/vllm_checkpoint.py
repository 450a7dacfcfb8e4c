"""vLLM serves a block-FP8 checkpoint that transformers saved, compiled and with both kinds of CUDA graph."""

from types import SimpleNamespace

import torch
import transformers
import vllm

from ferrogemm import transformers as integration
from ferrogemm.engines.vllm import _report

WORDS, LAYERS = 512, 2


def test_log_probabilities_are_those_of_the_unquantised_model(tmp_path, monkeypatch):
    torch.manual_seed(0), monkeypatch.setattr(_report, "logger", SimpleNamespace(info_once=(lines := []).append))
    sizes = {"hidden_size": 512, "moe_intermediate_size": 256, "num_experts": 8, "num_experts_per_tok": 4}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
    config = transformers.Qwen3MoeConfig(
        vocab_size=WORDS, num_hidden_layers=LAYERS, initializer_range=0.04, **sizes, **heads
    )
    model = transformers.Qwen3MoeForCausalLM(config).bfloat16().eval().requires_grad_(False)
    model.model.embed_tokens.weight.normal_()
    plain = transformers.Qwen3MoeForCausalLM(config).eval().requires_grad_(False)
    plain.load_state_dict(model.state_dict())
    integration.quantize(model, [f"model.layers.{layer}.mlp.gate" for layer in range(LAYERS)]).save_pretrained(tmp_path)

    small = {"max_model_len": 512, "max_num_seqs": 8, "kv_cache_memory_bytes": 1 << 26, "gpu_memory_utilization": 0.02}
    small |= {"kernel_config": {"enable_jit_warmup": False}}
    graphs = {"cudagraph_mode": "FULL_AND_PIECEWISE"}
    llm = vllm.LLM(str(tmp_path), dtype="bfloat16", skip_tokenizer_init=True, compilation_config=graphs, **small)
    assert lines[0].startswith(f"ferrogemm runs {2 * LAYERS} x block-FP8 linear, {LAYERS} x block-FP8 experts;")
    sampling = vllm.SamplingParams(max_tokens=8, logprobs=0, prompt_logprobs=0, detokenize=False, ignore_eos=True)
    found, expected = [], []
    for lengths in [(5,), (37,), (3, 100, 230)]:
        prompts = [{"prompt_token_ids": torch.randint(2, WORDS, (length,)).tolist()} for length in lengths]
        for result in llm.generate(prompts, sampling, use_tqdm=False):
            words = torch.tensor([*result.prompt_token_ids, *result.outputs[0].token_ids])
            expected += plain(words[None, :-1]).logits[0].log_softmax(-1).gather(1, words[1:, None]).flatten().tolist()
            steps = [*result.prompt_logprobs[1:], *result.outputs[0].logprobs]
            found += [step[word].logprob for step, word in zip(steps, words[1:].tolist(), strict=True)]
    gap, spread = (torch.tensor(found) - torch.tensor(expected)).abs().mean(), torch.tensor(expected).std()
    print(f"the mean gap is {gap:.4f}, and the spread {spread:.3f}")
    assert gap < 0.035 * spread
