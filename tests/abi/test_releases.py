"""Each folder of tests/released has a release's header and a program written against it."""

import re

import pytest
from support.processes import ROOT, link_program, run

RELEASES = sorted(folder.name for folder in (ROOT / "tests/released").iterdir())


def declarations(folder):
    """The constants, each struct's fields and the functions, as text without comments."""
    text = " ".join(re.sub(r"//.*", "", (folder / "ferrogemm.h").read_text()).split())
    structs = dict(re.findall(r"typedef struct (\w+) \{(.*?) \}", text))
    return set(re.findall(r"#define FG_\w+ \d+", text)), structs, dict(re.findall(r"(fg_\w+)\((.*?)\);", text))


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("header", ["released", "current"])
def test_its_program_runs_with_this_library(release, header, tmp_path):
    folder = f"tests/released/{release}"
    assert run(link_program(f"{folder}/program.c", tmp_path, folder if header == "released" else "include")) == "ok\n"


@pytest.mark.parametrize("release", RELEASES)
def test_the_header_has_only_grown_since(release):
    folder = ROOT / "tests/released" / release
    (constants, structs, functions), now = declarations(folder), declarations(ROOT / "include")
    assert min(len(constants), len(structs), len(functions)) > 20
    assert constants <= now[0]
    assert functions.items() <= now[2].items()
    for name, fields in structs.items():
        assert now[1][name].startswith(fields) if "struct_size" in fields else now[1][name] == fields, name
