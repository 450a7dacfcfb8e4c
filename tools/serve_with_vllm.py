"""Times models in an installed vLLM, with its own choice of kernels and with ferrogemm's. It needs a GPU.

Each model is cut to a few layers and gets random weights, so only its config.json is read. The engines start side by
side, so the card must hold every model twice, and are then timed in turn. With so few layers the host would bound a
step, so the GPU's time is taken: of the replayed graph for decode, and of a prefill's forward pass, queued ahead.
"""

import argparse
import importlib
import json
import multiprocessing
import os
import random
import re
import statistics
import tempfile
import zlib
from concurrent.futures import ProcessPoolExecutor, wait
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedConfig

TOKENS, BATCHES = 4096, (1, 16, 128)


def fill(name: str, parameters: dict[str, Any]) -> None:
    """vLLM's own dummy weights make every token choose the same experts. These keep activations near 1."""
    weight, gain = parameters[name], 0.3 if re.search("o_proj|down_proj|w2", name) else 1
    torch.manual_seed(zlib.crc32(name.encode()))
    if weight.dtype == torch.float8_e4m3fn:
        for part in weight.split(16) if weight.dim() == 3 else [weight]:
            part.copy_((torch.randn_like(part, dtype=torch.bfloat16) * 110).clamp(-448, 448))
    elif name.endswith("_scale_inv"):
        weight.uniform_(0.7, 1.3).mul_(gain / 110 / parameters[name.removesuffix("_scale_inv")].shape[-1] ** 0.5)
    elif name.endswith("weight_scale"):
        weight.fill_(127 + torch.tensor(gain / 3 / (32 * weight.shape[-1]) ** 0.5).log2().round())
    elif weight.dtype == torch.uint8:
        weight.random_(256)
    elif weight.dim() == 1 or "bias" in name:
        weight.fill_("norm" in name)
    else:
        weight.normal_(0, 1 if "embed" in name else gain * weight.shape[-1] ** -0.5)


def write_cut_config(model: str, layers: int, folder: str) -> None:
    config = PreTrainedConfig.get_config_dict(model)[0]
    # So that the output layer keeps its share of a step.
    config["vocab_size"] = config["vocab_size"] * layers // config["num_hidden_layers"] // 64 * 64
    config["num_hidden_layers"] = layers
    if "layer_types" in config:
        config["layer_types"] = config["layer_types"][:layers]
    config.pop("auto_map", None)
    Path(folder, "config.json").write_text(json.dumps(config))


def start_engine(folder: str) -> Any:
    vllm, loaders = map(importlib.import_module, ("vllm", "vllm.model_executor.model_loader"))

    def load_weights(_loader: Any, loaded: Any, _config: Any) -> None:
        # Single numbers are the scales of the KV cache, which have a default.
        parameters = {name: each.data for name, each in loaded.named_parameters() if each.dim()}
        for name in parameters:
            fill(name, parameters)

    loaders.DummyModelLoader.load_weights = load_weights
    return vllm.LLM(
        folder,
        load_format="dummy",
        skip_tokenizer_init=True,
        max_model_len=TOKENS + 128,
        max_num_seqs=max(BATCHES),
        max_num_batched_tokens=TOKENS,
        enable_prefix_caching=False,
        gpu_memory_utilization=0.02,
        kv_cache_memory_bytes=1 << 29,
        kernel_config={"enable_jit_warmup": False},
        compilation_config={"cudagraph_mode": "FULL_DECODE_ONLY", "decode_cudagraph_capture_request_sizes": [*BATCHES]},
    )


def serve(engine: Any, batch: int, steps: int) -> None:
    words, choose = engine.llm_engine.model_config.get_vocab_size(), random.Random(batch)
    prompts = [{"prompt_token_ids": choose.choices(range(2, words), k=TOKENS // batch)} for _ in range(batch)]
    settings = {"temperature": 0, "max_tokens": steps, "ignore_eos": True, "detokenize": False}
    engine.generate(prompts, importlib.import_module("vllm").SamplingParams(**settings), use_tqdm=False)


def prefill_milliseconds(engine: Any, repeats: int) -> float:
    start, end, times = torch.cuda.Event(True), torch.cuda.Event(True), []

    def hold_the_gpu(*_: Any) -> None:
        # For as long as the host needs to queue the whole pass.
        torch.cuda._sleep(100_000_000), start.record()

    (model,) = engine.apply_model(lambda model: model)
    model.register_forward_pre_hook(hold_the_gpu), model.register_forward_hook(lambda *_: end.record())
    for _ in range(repeats):
        serve(engine, 1, 1)
        end.synchronize()
        times.append(start.elapsed_time(end))
    return float(statistics.median(times))


def replay_milliseconds(graph: Any, repeats: int) -> float:
    start, end = torch.cuda.Event(True), torch.cuda.Event(True)
    graph.replay(), start.record()
    for _ in range(repeats):
        graph.replay()
    end.record(), end.synchronize()
    return float(start.elapsed_time(end) / repeats)


def measure(model: str, layers: int, switch: str, all_ready: Any, gpu: Any) -> list[float]:
    os.environ.update(FERROGEMM_ENGINES=switch, VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_DEEP_GEMM_WARMUP="skip")
    latest, replay = {}, torch.cuda.CUDAGraph.replay

    def note_and_replay(graph: Any) -> None:
        latest["graph"] = graph
        replay(graph)

    torch.cuda.CUDAGraph.replay = note_and_replay
    try:
        with tempfile.TemporaryDirectory() as folder:
            write_cut_config(model, layers, folder)
            engine = start_engine(folder)
        for batch in BATCHES:
            serve(engine, batch, 4)
    finally:
        all_ready.wait()
    with gpu:
        times = []
        for batch in BATCHES:
            serve(engine, batch, 40)
            times.append(statistics.median(replay_milliseconds(latest["graph"], 20) for _ in range(5)))
        return [*times, prefill_milliseconds(engine, 7)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", help="names on the Hugging Face hub, or folders with a config.json")
    parser.add_argument("--layers", type=int, default=4)
    given = parser.parse_args()
    jobs = [(model, switch) for model in given.models for switch in ("off", "on")]
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(len(jobs), context) as pool:
        turns = manager.Barrier(len(jobs)), manager.Lock()
        times = {job: pool.submit(measure, job[0], given.layers, job[1], *turns) for job in jobs}
        wait(times.values())
        print(f"{torch.cuda.get_device_name()}: vLLM's ms over ours, for {BATCHES} requests and {TOKENS} tokens")
        for model in given.models:
            pairs = zip(times[model, "off"].result(), times[model, "on"].result(), strict=True)
            print(model, *(f"{theirs:.3f} / {ours:.3f} = {theirs / ours:.2f}x" for theirs, ours in pairs), sep=", ")


if __name__ == "__main__":
    main()
