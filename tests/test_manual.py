"""The manual's examples run, and its links lead somewhere."""

import importlib.util
import re
import shlex
import shutil

import pytest
from support.processes import ROOT, link_program, run, run_python

from ferrogemm import CPU

PAGES = {
    str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}
LARGE_MODEL = "Qwen/Qwen3-30B-A3B-FP8"
SMALL_MODEL = """
import transformers, ferrogemm.transformers
sizes = dict(vocab_size=256, hidden_size=256, moe_intermediate_size=256, num_hidden_layers=1, num_experts=8)
heads = dict(num_attention_heads=2, num_key_value_heads=1, head_dim=128)
config = transformers.AutoConfig.for_model("qwen3_moe", **sizes, **heads)
ferrogemm.transformers.quantize(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained("{}")
"""


def examples(language):
    """Each page's blocks, as one program."""
    blocks = {
        page: re.findall(rf"^```{language}\n(.*?)^```", text, re.DOTALL | re.MULTILINE) for page, text in PAGES.items()
    }
    return [pytest.param("\n".join(found), id=page) for page, found in blocks.items() if found]


@pytest.mark.parametrize("code", examples("python"))
def test_python(device, code, tmp_path):
    for package in re.findall(r"^import (torch|transformers|jax)\b", code, re.MULTILINE):
        if not importlib.util.find_spec(package):
            pytest.skip(f"no {package}")
    if LARGE_MODEL in code:
        code = SMALL_MODEL.format(tmp_path) + code.replace(LARGE_MODEL, str(tmp_path))
    place = "cpu" if device == CPU else "cuda"
    code = code.replace('"cuda"', f'"{place}"') + "print('the end')"
    assert "the end" in run_python(code, JAX_PLATFORMS=place, XLA_PYTHON_CLIENT_PREALLOCATE="false")


@pytest.mark.parametrize("code", examples("c"))
def test_c(code, tmp_path):
    (tmp_path / "example.c").write_text(code)
    assert run(link_program(str(tmp_path / "example.c"), tmp_path))


@pytest.mark.parametrize("line", re.findall(r"^ferrogemm \w+ .*#.*", "".join(PAGES.values()), re.MULTILINE))
def test_the_command(line, request):
    if line.startswith("ferrogemm check"):
        request.getfixturevalue("gpu")
    if not shutil.which("ferrogemm"):
        pytest.skip("the ferrogemm command is not on PATH")
    assert run(*shlex.split(line, comments=True))


@pytest.mark.parametrize("page", PAGES)
def test_links(page):
    for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", PAGES[page]):
        target = (ROOT / page).parent / name if name else ROOT / page
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
        assert anchor in ["", *(re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings)], (
            name
        )
    assert page == "README.md" or f"]({page})" in PAGES["README.md"]
