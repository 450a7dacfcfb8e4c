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


def members(fields):
    """With each reserved word on its own."""
    spread = re.sub(r"uint32_t reserved\[(\d+)\];", lambda found: "uint32_t reserved;" * int(found[1]), fields)
    # A pointer takes the place of two.
    spread = re.sub(r"const struct \w+ \*extension;", "uint32_t extension;" * 2, spread)
    return [member.strip() for member in spread.split(";")[:-1]]


@pytest.mark.parametrize("release", RELEASES)
@pytest.mark.parametrize("header", ["released", "current"])
def test_its_program_runs_with_this_library(release, header, tmp_path):
    folder = f"tests/released/{release}"
    # A list of initialisers that ends at the reserved words leaves the fields after them zero.
    headers, *flags = (folder,) if header == "released" else ("include", "-Wno-missing-field-initializers")
    assert run(link_program(f"{folder}/program.c", tmp_path, headers, *flags)) == "ok\n"


@pytest.mark.parametrize("release", RELEASES)
def test_the_header_has_only_grown_since(release):
    folder = ROOT / "tests/released" / release
    (constants, structs, functions), now = declarations(folder), declarations(ROOT / "include")
    assert min(len(constants), len(structs), len(functions)) > 20
    assert constants <= now[0]
    assert functions.items() <= now[2].items()
    for name, fields in structs.items():
        old, new = members(fields), members(now[1][name])
        assert len(new) >= len(old) if "struct_size" in fields else len(new) == len(old), name
        # A reserved word may get a name.
        assert all(was in (member, "uint32_t reserved") for was, member in zip(old, new, strict=False)), name
        assert all(
            member.split()[0] in ("uint32_t", "float") for was, member in zip(old, new, strict=False) if was != member
        )
