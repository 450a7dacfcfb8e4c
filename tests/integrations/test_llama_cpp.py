"""llama.cpp on examples/llama_cpp. `make test-llama-cpp` builds both, and runs these."""

import os
import re
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest
from support.processes import run

from ferrogemm import DType

FOLDER = Path(
    os.environ.get("FERROGEMM_TEST_LLAMA_CPP") or pytest.skip("llama.cpp is not built", allow_module_level=True)
)
TOOLS = FOLDER / "build/bin"
ON_FERROGEMM = {"GGML_BACKEND_PATH": str(TOOLS / "libggml-ferrogemm.so")}


@pytest.mark.parametrize("operation", ["MUL_MAT", "MUL_MAT_ID"])
def test_ggmls_own_cases(operation):
    output = run(TOOLS / "test-backend-ops", "-b", "ferrogemm", "-o", operation, timeout=3600, **ON_FERROGEMM)
    passed = re.findall(rf"{operation}\(type_a=(\w+),.*OK", output)
    print(operation, len(passed), "passed;", output.count("not supported"), "are left to ggml")
    assert "FAIL" not in output
    ours = {dtype.name.removeprefix("GGUF_").lower() for dtype in DType if dtype.name.startswith("GGUF_")}
    assert {name.lower() for name in passed} == ours | {"f16", "bf16"}


def test_gpt_2_in_q4_k_m_has_the_perplexity_of_its_dequantised_self(tmp_path):
    transformers, (checkpoint, whole, model, text) = (
        pytest.importorskip("transformers"),
        (tmp_path / name for name in "abcd"),
    )
    # Saved anew, it lacks the attention masks that the converter refuses.
    for kind in transformers.AutoModelForCausalLM, transformers.AutoTokenizer:
        kind.from_pretrained("openai-community/gpt2").save_pretrained(checkpoint)
    run(sys.executable, FOLDER / "source/convert_hf_to_gguf.py", checkpoint, "--outfile", whole)
    run(TOOLS / "llama-quantize", whole, model, "Q4_K_M")
    text.write_text(" ".join((topics["objects"] + topics["execmodel"] + topics["types"]).split()))
    run(TOOLS / "llama-quantize", "--allow-requantize", model, whole, "F32")

    def output_of(file, *more, **environment):
        return run(TOOLS / "llama-perplexity", "-m", file, "-f", text, "-c", 512, "-b", 512, *more, **environment)

    exact, theirs, ours = (
        float(re.search(r"PPL = (\S+)", output_of(file, "--chunks", 8, **environment))[1])
        for file, environment in [(whole, {}), (model, {}), (model, ON_FERROGEMM)]
    )
    print(f"perplexity {exact} dequantised, {theirs} in llama.cpp, and {ours} on ferrogemm")
    assert ours == pytest.approx(exact, rel=0.005)
    assert abs(ours - exact) < abs(theirs - exact)

    graphs = output_of(model, "--chunks", 1, "--verbose", GGML_SCHED_DEBUG="2", **ON_FERROGEMM)
    places = re.findall(r"\( *MUL_MAT\):[^\[]*\[ *(\w+).*(?:blk\.|token_embd|output\.weight)", graphs)
    assert len(places) > 4 * 12
    assert set(places) == {"ferro"}
