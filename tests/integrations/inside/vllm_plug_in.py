"""When the plug-in stands aside. Each case loads it in a fork, since importing vLLM takes long."""

import multiprocessing
import os

import pytest
import vllm.model_executor.models.qwen3_moe
import vllm.plugins
from vllm.model_executor.layers.quantization import mxfp4
from vllm.platforms import current_platform
from vllm.utils import deep_gemm as wrapper

from ferrogemm.deep_gemm import _settings

H100 = "NVIDIA H100 80GB HBM3", 9


def load(card, settings, has_changed):
    """Whether vLLM has our back ends, our `deep_gemm`, K unsplit and batch invariance; and what was logged."""
    (name, major), platform, lines = card, type(current_platform), []
    platform.get_device_name, platform.support_deep_gemm = lambda *_: name, lambda _: True
    platform.is_device_capability_family = lambda _, family, *__: family == 10 * major
    os.environ.update(settings)
    vllm.logger.init_logger("vllm.ferrogemm").warning = lines.append
    if has_changed:
        mxfp4.select_mxfp4_moe_backend = lambda layer: None
    vllm.plugins.load_general_plugins()
    is_ours = getattr(wrapper._import_deep_gemm(), "__name__", "") == "ferrogemm.deep_gemm"
    found = "ferrogemm" in current_platform.get_moe_backends(), is_ours and wrapper.is_deep_gemm_supported()
    return (*found, _settings.options.unsplit_k, _settings.options.batch_invariant), "".join(lines)


@pytest.mark.parametrize(
    ("case", "expected", "words"),
    [
        ((H100, {}, False), (True, True, False, False), ""),
        ((H100, {"VLLM_BATCH_INVARIANT": "1"}, False), (True, True, True, True), ""),
        ((H100, {"FERROGEMM_ENGINES": "0"}, False), (False, False, True, False), "aside: FERROGEMM_ENGINES is off"),
        ((("NVIDIA H20", 9), {}, False), (False, True, False, False), "H100 or H200, and this is NVIDIA H20"),
        ((("NVIDIA B200", 10), {}, False), (False, False, True, False), "this is NVIDIA B200"),
        ((H100, {}, True), (False, True, False, False), "select_mxfp4_moe_backend has no config"),
    ],
    ids=["on", "batch invariant", "off", "H20", "B200", "another interface"],
)
def test_what_vllm_gets(case, expected, words):
    with multiprocessing.get_context("fork").Pool(1) as pool:
        found, logged = pool.apply(load, case)
    assert found == expected
    assert words in logged if words else not logged
