"""No module imports itself by way of others, and the folders of src/ use only those below them."""

import ast
import graphlib
import re

from support.processes import ROOT

LAYERS = ["spec", "types", "abi", "steps", "arch", "cpu", "cuda", "ops", "context", "command", "ffi"]


def assert_acyclic(imports):
    assert sum(map(len, imports.values())) > len(imports)
    graphlib.TopologicalSorter({module: used - {module} for module, used in imports.items()}).prepare()


def longest_known(path, known):
    return next((path[:length] for length in range(len(path), 0, -1) if path[:length] in known), ())


def rust_imports():
    files = {tuple(path.relative_to(ROOT / "src").with_suffix("").parts): path for path in ROOT.glob("src/*/**/*.rs")}
    # The build's own modules, and the command's `main`, are of other crates.
    files = {name: path for name, path in files.items() if name[-1] != "entry" and name[0] != "bin"}
    modules = {name[:-1] if name[-1] == "mod" else name: path for name, path in files.items()}
    imports = {}
    for name, path in modules.items():
        text = re.sub(r"//.*|\$crate[:\w]*|pub\(in [:\w]*\)", "", path.read_text().partition("\nmod tests {")[0])
        starts = {"crate": (), "super": name[:-1]} | {child[-1]: child for child in modules if child[:-1] == name}
        imports[name] = set()
        for start, middle, last in re.findall(r"(?<![\w:])(\w+)::((?:\w+::)*)(\{[^}]*|\w+)", text):
            for end in re.findall(r"\w+", last) if start in starts else ():
                imports[name].add(longest_known((*starts[start], *middle.split("::")[:-1], end), modules))
    return imports


def test_the_rust_modules_have_no_cycle_and_keep_to_their_layers():
    imports = rust_imports()
    assert_acyclic(imports)
    for module, used in imports.items():
        assert all(other and LAYERS.index(other[0]) <= LAYERS.index(module[0]) for other in used), (module, used)


def test_the_python_modules_have_no_cycle():
    package = ROOT / "bindings/python/ferrogemm"
    files = {path: path.relative_to(package.parent).with_suffix("").parts for path in package.rglob("*.py")}
    modules = {name[:-1] if name[-1] == "__init__" else name: path for path, name in files.items()}
    imports = {name: set() for name in modules}
    for name, path in modules.items():
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom):
                start = (
                    *(files[path][: -node.level] if node.level else ()),
                    *filter(None, (node.module or "").split(".")),
                )
                imports[name] |= {longest_known((*start, each.name), modules) for each in node.names}
    assert_acyclic(imports)


def test_the_kernels_headers_have_no_cycle():
    headers = {str(path.relative_to(ROOT / "kernels")): path.read_text() for path in ROOT.glob("kernels/**/*.cuh")}
    assert_acyclic({name: set(re.findall(r'#include "(.*)"', text)) for name, text in headers.items()})
