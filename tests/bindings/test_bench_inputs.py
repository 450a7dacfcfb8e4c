"""The shapes that ferrogemm.bench reads from tables and from models."""

import json
import os
from pathlib import Path

import pytest

from ferrogemm import bench
from ferrogemm.bench.models import read_model
from ferrogemm.bench.results import Run
from ferrogemm.bench.shapes import BenchError, Shape
from ferrogemm.bench.tables import read_shapes

DEEPSEEK_V3 = {"hidden_size": 7168, "num_attention_heads": 128, "intermediate_size": 18432, "first_k_dense_replace": 3}
DEEPSEEK_V3 |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64}
DEEPSEEK_V3 |= {"v_head_dim": 128, "n_routed_experts": 256, "moe_intermediate_size": 2048, "num_experts_per_tok": 8}
DEEPSEEK_V3 |= {"n_shared_experts": 1, "num_hidden_layers": 61, "model_type": "deepseek_v3"}
QWEN3_32B = {"hidden_size": 5120, "num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
QWEN3_32B |= {"intermediate_size": 25600, "num_hidden_layers": 64, "model_type": "qwen3"}


@pytest.fixture
def saved(tmp_path):
    def save(contents):
        path = tmp_path / "input"
        path.write_bytes(contents if isinstance(contents, bytes) else contents.encode())
        return path

    return save


@pytest.mark.parametrize(
    "text",
    [
        "m,n,k\n1,4096,7168\n16,576,128\n",
        "\ufeffM;N;K\r\n1;4,096;7 168\r\n;;\r\n16;576,0;128",
        "Our shapes, as of May\n\nK\tremark\t N \tM\n7168\tslow, sadly\t4096.0\t1\n\n128\t\t576\t16\n\n",
        ",m,n,k,calls\n0,1,4096,7168,61\n1,16,576,128,3\n",
        '"m", "n", "k",\n1, "4,096", 7168,\n"m","n","k",\n16, 576, 128,\n',
    ],
)
def test_a_table_as_people_save_it(saved, text):
    assert read_shapes(saved(text)) == [Shape(1, 4096, 7168), Shape(16, 576, 128)]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("title\nm,n,k\n\n1,4,096,7168", "line 4: it has 4 fields, but the header has 3"),
        ("m,n,k,remark\n1,4,096,7168", "line 2: k is '096'"),
        ("m,n,k,name\n1,4096,7,168", "line 2: .* a comma may have cut a size in two"),
        ("m,n,k,\n1,24,576,1536", "line 2: .* a comma may have cut a size in two"),
        ("m;n;k\n1;4.096;128", "line 2: n is '4.096', but must be a whole number"),
        ("m,n,k\n1,8,8\n1,8", "line 3: k is ''"),
        ("m,n,k\n0,8,8", "line 2: m is 0, but must be from 1"),
        ("m,n,k,op\n1,8,8,sparse", "line 2: op is 'sparse'"),
        ("m,n,k,groups\n1,8,8,4", "line 2: groups is 4, but dense has none"),
        ('m,n,k,name\n1,8,8,"open\n2,8,8,next', "line 3: unexpected end of data"),
        ("m,n,k,N\n1,8,8,9", "line 1: the header names n twice"),
        ("1,8,8", "no line that names the columns"),
        ("m,n,k\n\n", "no shapes"),
        ("m,n,k\n1,8,8".encode("utf-16"), "not UTF-8"),
    ],
)
def test_a_bad_table_gets_its_line_and_the_cause(saved, text, message):
    with pytest.raises(BenchError, match=message):
        read_shapes(saved(text))


def test_a_name_may_span_lines(saved):
    assert read_shapes(saved('m,n,k,name\r\n1,8,8,"q\r\nproj"')) == [Shape(1, 8, 8, name="q\nproj")]


def test_the_built_in_suites():
    shapes = read_shapes(Path(bench.__file__).with_name("suites.csv"))
    assert Shape(4, 7168, 2048, "masked", 32, "masked") in shapes
    assert len(set(shapes)) == len(shapes) == 98
    assert max(shape.most_bytes() for shape in shapes) < 7e9


def test_a_model_with_latent_attention_and_experts(saved):
    shapes = read_model(saved(json.dumps(DEEPSEEK_V3)), 8, [1, 4096], pytest.fail)
    layers = [(2112, 7168), (3072, 1536), (4096, 512), (7168, 2048), (4608, 7168), (7168, 2304)]
    layers += [(512, 7168), (7168, 256)]
    assert [(shape.n, shape.k) for shape in shapes if shape.op == "dense" and shape.m == 1] == layers
    experts = [str(shape) for shape in shapes if shape.suite == "experts"]
    assert experts[::3] == ["masked 8 of 1x512x7168", "contiguous 256 of 128x7168x256"]


@pytest.mark.parametrize(("ranks", "qkv"), [(1, 10240), (16, 768)])
def test_a_dense_model_whose_ranks_may_outnumber_its_kv_heads(saved, ranks, qkv):
    shapes = read_model(saved(json.dumps({"text_config": QWEN3_32B})), ranks, [1], pytest.fail)
    expected = [(qkv, 5120), (5120, 8192 // ranks), (51200 // ranks, 5120), (5120, 25600 // ranks)]
    assert [(shape.n, shape.k) for shape in shapes] == 2 * expected


def test_an_unknown_model_is_called_a_guess(saved):
    said = []
    assert read_model(saved(json.dumps(QWEN3_32B | {"model_type": "new"})), 1, [1], said.append)
    assert "model_type new is not known" in said[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps(QWEN3_32B), "num_attention_heads is 64, which 3 ranks cannot share"),
        ('{"hidden_size": "wide"}', "hidden_size is 'wide'"),
        ("{}", "no hidden_size"),
        ("[]", "not a JSON object"),
        ("{\n,", "line 2"),
    ],
)
def test_a_bad_model(saved, text, message):
    with pytest.raises(BenchError, match=message):
        read_model(saved(text), 3, [1], print)


def test_ignored_columns_are_named_with_the_first_shape(saved):
    said = []
    assert read_shapes(saved("m,n,k,tflops\n16,4096,7,168\n"), said.append) == [Shape(16, 4096, 7)]
    assert said[0].endswith("these columns are ignored: tflops. The first shape is dense 16x4096x7.")
    read_shapes(saved("name,m,n,k,\nq,16,4096,7168,\n"), pytest.fail)


def test_comments(saved):
    text = '# was: name,m,n,k\nname,m,n,k\n#old,1,2,3\n  # a "quote\nq,1,8,8\n"two\n# lines",2,8,8\n'
    assert read_shapes(saved(text)) == [Shape(1, 8, 8, name="q"), Shape(2, 8, 8, name="two\n# lines")]
    assert read_shapes(saved("#,m,n,k\n1,4,8,8\n"), print) == [Shape(4, 8, 8)]


@pytest.mark.parametrize("read", [read_shapes, lambda path: read_model(path, 1, [1], print), Run.read])
def test_a_huge_file_is_refused_unread(saved, read):
    path = saved("")
    os.truncate(path, 6 << 30)
    with pytest.raises(BenchError, match=r"larger than \d+ MiB, which is the limit"):
        read(path)


def test_too_many_lines_and_too_deep_a_config(saved):
    with pytest.raises(BenchError, match="line 20001: the limit is 20,000 lines"):
        read_shapes(saved("m,n,k\n" + "1,8,8\n" * 1_000_000))
    with pytest.raises(BenchError, match="line 2 is nested over 100 deep"):
        read_model(saved('{"a":\n' + "[" * 2000 + "]" * 2000 + "}"), 1, [1], print)
    assert read_model(saved(json.dumps(QWEN3_32B | {"template": '"' + "{" * 200})), 1, [1], pytest.fail)
