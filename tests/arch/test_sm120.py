"""The path for RTX Blackwell: its instruction's layouts, its binaries, its packed scales, and its check of a card."""

import ast
import os
import re
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from support import cuda
from support.cubins import instructions_in, newest_cubin
from support.groups import Grouped, ids_of
from support.memory import aligned_column_major, padded
from support.processes import ROOT, compile_program, run, run_python
from support.products import KERNEL_FORMATS, Product, format_of

import ferrogemm
from ferrogemm import CPU, Context, DType, UnsupportedError

PACKING = [name for name in ferrogemm.kernel_names() if re.match("sm120.*(x32|fp4)$", name)]
FORMS = ["scales1x128", "scales1x32", "fp4", "fp4x32"]
HALF_RATE_MMA, BLOCK_SCALED_MMA = 0x27A, 0x47A  # the opcodes of QMMA and QMMA.SF
LOCAL_STORE = 0x387  # STL


@pytest.fixture
def context(gpu):
    try:
        return Context.cuda(gpu, path="sm120")
    except UnsupportedError as error:
        pytest.skip(str(error))


def cutlass_layout(name):
    """The row that each lane's scale is for. vLLM's package holds CUTLASS's headers."""
    folders = map(Path, os.environ.get("FERROGEMM_TEST_ENGINES", "").split())
    headers = [header for folder in folders for header in folder.glob("vllm/**/cute/atom/mma_traits_sm120.hpp")]
    text = re.sub(r"//.*", "", (headers or pytest.skip("no vLLM"))[-1].read_text())
    layout = re.search(rf"SM120_16x8x32_TN_VS.*?using {name}\s*=\s*(.*?);", text, re.DOTALL)[1]
    (shape, _), (strides, _) = ast.literal_eval(re.sub(r"[A-Za-z_\s]", "", layout).translate(str.maketrans("<>", "()")))
    return np.dot(strides, np.unravel_index(np.arange(32), shape, order="F"))


def test_the_lanes_of_the_scales_are_those_of_cutlass(tmp_path):
    rows, columns = cutlass_layout("SFALayout"), cutlass_layout("SFBLayout")
    program = compile_program("tests/native/scale_lanes.cpp", tmp_path, f"-I{ROOT}/kernels", "-Wno-unknown-pragmas")
    supplied, for_rows, for_columns = np.split(np.array(run(program).split(), int), [64, 80])
    assert (supplied[::2].tolist(), supplied[1::2].tolist()) == (rows.tolist(), columns.tolist())
    assert (rows[for_rows].tolist(), columns[for_columns].tolist()) == (list(range(16)), list(range(8)))


@pytest.mark.parametrize("target", ["sm_120a", "sm_121a"])
def test_the_binaries_have_the_block_scaled_instruction_and_no_spills(target):
    cubins = list(newest_cubin("sm120_16x64_fp8_mx", target).parent.glob(f"sm120_*.{target}.cubin"))
    assert len(cubins) == 15
    for cubin in cubins:
        counts = Counter(low & 0xFFF for low, _ in instructions_in(cubin))
        assert (counts[BLOCK_SCALED_MMA] > 0, counts[HALF_RATE_MMA], counts[LOCAL_STORE]) == (True, 0, 0), cubin.name
        assert b"__cuda_syscall" not in cubin.read_bytes(), cubin.name


@pytest.mark.parametrize("card", ["rtx5090", "spark"])
def test_the_query_says_whose_scales_the_instruction_takes(card):
    def explain(form, **types):
        product = Product(CPU, 40, 64, 256, types=types, **KERNEL_FORMATS[form])
        return ferrogemm.explain_gemm(**product.arguments(), context=Context.model(card, path="sm120"))

    assert "scales of 1" in explain("").text
    assert "both operands' scales" in explain("scales1x32", a_scales=DType.UE8M0X4, b_scales=DType.UE8M0).text
    assert "the weights' scales" in explain("fp4").text
    assert explain("fp4", b_scales=DType.F32).kernel.startswith("portable")


@pytest.mark.parametrize("kernel", PACKING)
@pytest.mark.parametrize(("dtype", "layout"), [(DType.UE8M0X4, aligned_column_major), (DType.UE8M0, padded(4))])
def test_scales_that_the_instruction_takes(gpu, kernel, dtype, layout):
    sides = "a_scales", "b_scales"
    keywords = KERNEL_FORMATS[format_of(kernel)] | {
        "types": dict.fromkeys(sides, dtype),
        "layouts": dict.fromkeys(sides, layout),
    }
    # Bytes count as packed only if they fill whole words.
    tail = 128 if dtype == DType.UE8M0 else 32
    for size, settings in [((1, 8, tail), ""), ((389, 1000, 896 + tail), ",stages=2"), ((21, 200, 2432), ",split=3")]:
        product = Product(gpu, *size, **keywords)
        assert "scales of 1" not in product.explain(kernel=kernel + settings).text
        product.check(kernel=kernel + settings, sm_budget=0 if "split" in settings else 3)
    sizes = [130, 0, 1, 64]
    Grouped(gpu, ids_of(sizes), 4, 136, 384 + tail, **keywords).check("sizes", sizes, options={"kernel": kernel})


def test_a_context_passes_its_check_within_a_graph_capture(gpu, context):
    product, stream = Product(gpu, 70, 136, 384), cuda.new_stream()
    with cuda.capture(stream) as replay:
        fresh = Context.cuda(gpu, path="sm120")
        product.launch(stream=stream, context=fresh)
    assert fresh.info() == context.info()
    assert (fresh.info().path, fresh.info().remark, product.d.is_untouched()) == ("sm120", "", True)
    replay(), product.verify()
    assert ferrogemm.explain_gemm(**product.arguments(), context=fresh).kernel.startswith("sm120")


@pytest.mark.usefixtures("context")
@pytest.mark.parametrize("form", FORMS)
def test_a_wrong_answer_of_any_form_leads_to_the_portable_path(form, tmp_path):
    corrupter = compile_program("tests/native/corrupt_copies.c", tmp_path, "-shared", "-fPIC", "-ldl")
    code = f"""
        from support import cuda
        from support.products import Product

        cuda.start()
        product = Product(0, 70, 136, 384)
        plan = product.explain()
        assert plan.path == "portable" and "sm120_16x64_{form}," in plan.text, plan
        product.check()
    """
    settings = {"LD_PRELOAD": str(corrupter), "FERROGEMM_PATH": "sm120", "CORRUPT_COPY": str(FORMS.index(form))}
    run_python(code, **settings)
