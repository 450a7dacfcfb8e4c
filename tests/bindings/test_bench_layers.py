"""ferrogemm.bench on layers in every format, and on a whole model's step."""

import json
import re
import sys
from dataclasses import replace

import gguf
import numpy as np
import pytest
from support.processes import ROOT, bench, run

from ferrogemm import CPU
from ferrogemm.bench.formats import NAMES, bytes_of
from ferrogemm.bench.gguf_models import read_gguf
from ferrogemm.bench.models import KNOWN_TYPES, read_model
from ferrogemm.bench.quantization import MODULES, format_of
from ferrogemm.bench.results import Result, Run
from ferrogemm.bench.shapes import BenchError, Shape, for_the_cpu
from ferrogemm.bench.tables import read_shapes

SMALL = {"model_type": "qwen3_moe", "hidden_size": 256, "num_attention_heads": 2, "num_hidden_layers": 3}
SMALL |= {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def test_a_layer_of_every_format_is_checked_and_timed(device, tmp_path):
    pytest.importorskip("torch")
    rows = [f"{op},{name},5,256,512" for name in NAMES for op in ("linear,,", "moe,3,2")]
    (tmp_path / "layers.csv").write_text(
        "\n".join(["op,groups,top_k,format,m,n,k", *rows, "moe,3,2,gguf_q4_k/gguf_q6_k,1,256,256"])
    )
    bench(
        "--shapes", tmp_path / "layers.csv", "--device", "cpu" if device == CPU else device, "--out", tmp_path / "out"
    )
    results = Run.read(*(tmp_path / "out").glob("*.csv")).results
    assert [result.shape for result in results] == read_shapes(tmp_path / "layers.csv", pytest.fail)
    assert all(result.ours for result in results)


@pytest.mark.parametrize("op", ["linear", "moe"])
def test_a_wrong_result_would_show(op):
    cases = pytest.importorskip("ferrogemm.bench.layer_cases")
    case = getattr(cases, op)(Shape(5, 256, 512, op, 1 + 3 * (op == "moe"), format="int4_32", top_k=2))
    assert case.error(case.ours()) < case.tolerance < case.error(1.1 * case.ours())


def test_the_bytes_of_weights_count_their_scales():
    assert [bytes_of(name, 256, 512) // 256 for name in ("bf16", "nvfp4", "int4_128", "gguf_q4_k")] == [
        1024,
        288,
        264,
        288,
    ]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("linear,1,,q4,1,8,8", "format is 'q4', but must be one of fp8, "),
        ("linear,1,,fp8/fp8,1,8,8", "format is"),
        ("moe,4,2,gguf_q4_k,1,128,256", "128 values, but 256 must divide"),
        ("moe,4,,fp8,1,8,8", "top_k is 0"),
    ],
)
def test_a_bad_layer(row, message, tmp_path):
    (tmp_path / "shapes.csv").write_text(f"op,groups,top_k,format,m,n,k\n{row}")
    with pytest.raises(BenchError, match=f"line 2: .*{message}"):
        read_shapes(tmp_path / "shapes.csv")


def test_a_column_of_formats_means_nothing_to_a_bare_product(tmp_path):
    (tmp_path / "shapes.csv").write_text("m,n,k,format\n1,8,8,E4M3")
    assert read_shapes(tmp_path / "shapes.csv", (said := []).append) == [Shape(1, 8, 8)]
    assert "ignored: format" in said[0]


def compressed(weights, tokens=None, **others):
    group = {"weights": weights, "input_activations": tokens}
    return {"quant_method": "compressed-tensors", "config_groups": {"group_0": group}, **others}


@pytest.mark.parametrize(
    ("settings", "attention", "experts"),
    [
        (None, "bf16", "bf16"),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128], "modules_to_not_convert": ["mlp.gate"]},
            "fp8",
            "fp8",
        ),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, "bf16", "mxfp4"),
        ({"quant_method": "awq", "bits": 4, "group_size": 128}, "int4_128", "int4_128"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "ignore": ["*self_attn*"]}, "bf16", "nvfp4"),
        (compressed({"type": "float", "num_bits": 8}, {"num_bits": 8}), "fp8_channel", "fp8_channel"),
        (compressed({"type": "float", "num_bits": 4, "group_size": 32}), "mxfp4_a16", "mxfp4_a16"),
        (compressed({"type": "int", "num_bits": 4, "group_size": 32}, ignore=["re:.*self_attn.*"]), "bf16", "int4_32"),
    ],
)
def test_the_formats_of_a_checkpoint(settings, attention, experts):
    found = {part: format_of({"quantization_config": settings}, part) for part in MODULES}
    assert (found["attention"], found["experts"]) == (attention, experts)


@pytest.mark.parametrize(
    ("settings", "words"), [({"quant_method": "hqq"}, "quantised by hqq"), ("fp8", "cannot be read")]
)
def test_a_step_that_cannot_be_timed_is_left_out_with_the_reason(settings, words, tmp_path):
    (path := tmp_path / "config.json").write_text(json.dumps(SMALL | {"quantization_config": settings}))
    said = []
    assert {shape.suite for shape in read_model(path, 1, [1], said.append)} == {"layers", "experts"}
    assert words in said[0]


@pytest.mark.parametrize("kind", sorted(KNOWN_TYPES))
def test_a_step_has_the_weights_of_the_model_in_transformers(kind, tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    sizes = {"num_experts_per_tok": 6} if kind == "deepseek_v2" else {}
    # Kimi K2 has the layers of DeepSeek-V3, under its own name.
    config = transformers.AutoConfig.for_model({"kimi_k2": "deepseek_v3"}.get(kind, kind), **sizes)
    with torch.device("meta"):
        weights = transformers.AutoModel.from_config(config).layers.named_parameters()
    skipped = re.compile(r"indexer|compressor|_hc|gate\.|router|bias|conv1d")
    theirs = sum(weight.numel() for name, weight in weights if weight.dim() > 1 and not skipped.search(name))
    (path := tmp_path / "config.json").write_text(config.to_json_string(use_diff=False))
    step = read_model(path, 1, [1], pytest.fail)
    assert sum(each.calls * each.n * each.k * (3 * each.groups if each.op == "moe" else 1) for each in step) == theirs


def test_the_report_adds_up_a_step(tmp_path):
    pytest.importorskip("torch")
    quantised = {"text_config": SMALL, "quantization_config": {"quant_method": "gptq", "bits": 4, "group_size": 64}}
    (tmp_path / "config.json").write_text(json.dumps(quantised))
    said = bench("--model", tmp_path / "config.json", "--m", 1, 9, "--device", "cpu", "--out", tmp_path)
    stored = Run.read(tmp_path / "cpu.csv")
    step = [each for each in stored.results if each.shape.suite == "step" and each.shape.m == 9]
    assert [str(each.shape) for each in step][1:] == ["linear 9x256x256 in int4_64", "moe 2 of 4, 9x128x256 in int4_64"]
    assert stored.steps()[9] == (9, pytest.approx(3 * sum(each.ours for each in step)))
    assert "A step of 9 tokens has 9 calls" in said
    assert "| 9 | 9 | " in (tmp_path / "cpu.md").read_text()
    assert set(replace(stored, results=[*stored.results, Result(step[0].shape)]).steps()) == {1}


def test_part_of_a_step_is_no_estimate():
    small, large = (Shape(1, n, n, "linear", calls=2) for n in (64, 1 << 16))
    assert for_the_cpu([small, large, other := replace(small, m=2)], 10) == [replace(small, calls=0), other]


def test_a_gguf_file(tmp_path):
    file = gguf.GGUFWriter(path := tmp_path / "model.gguf", "qwen3moe")
    file.add_expert_used_count(2)
    for block, down in enumerate(["Q6_K", "Q4_K", "Q6_K"]):
        tensors = {"attn_q": ("Q8_0", 64, 512), "attn_k": ("IQ1_S", 64, 512), "attn_norm": ("F32", 512)}
        tensors |= {"ffn_gate_inp": ("F32", 4, 512), "ffn_down_exps": (down, 4, 512, 256)}
        for role, (name, *shape) in (
            tensors | dict.fromkeys(("ffn_gate_exps", "ffn_up_exps"), ("Q4_K", 4, 256, 512))
        ).items():
            kind = gguf.GGMLQuantizationType[name]
            file.add_tensor(
                f"blk.{block}.{role}.weight",
                np.zeros(gguf.quant_shape_to_byte_shape(shape, kind), "u1"),
                raw_dtype=kind,
            )
    file.write_header_to_file(), file.write_kv_data_to_file(), file.write_tensors_to_file(), file.close()
    said = []
    assert {str(shape): shape.calls for shape in read_gguf(path, [7], said.append)} == {
        "linear 7x64x512 in gguf_q8_0": 3,
        "moe 2 of 4, 7x256x512 in gguf_q4_k/gguf_q6_k": 2,
        "moe 2 of 4, 7x256x512 in gguf_q4_k": 1,
    }
    assert "left out: attn_k in gguf_iq1_s." in said[0]
    assert "step,attn_q,linear,1,7,64,512,gguf_q8_0,,3\n" in bench("--model", path, "--m", 7, "--list")
    whole = path.read_bytes()
    for spoilt in (whole[:-999], whole[:100], b"", b"<html>"):
        path.write_bytes(spoilt)
        assert f"ferrogemm.bench: {path}: " in bench("--model", path, "--list", expect=2)


def test_the_manuals_table_of_formats_is_what_the_library_plans():
    assert run(sys.executable, ROOT / "tools/support_table.py") in (ROOT / "docs/cards.md").read_text()


def test_the_readmes_chart_shows_the_manuals_table_of_served_models():
    chart = run(sys.executable, ROOT / "tools/serving_chart.py")
    assert chart == (ROOT / "results/served.svg").read_text()
    assert chart.count("x</text>") == 5 * 4
