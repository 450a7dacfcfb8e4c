"""Builds the library with cargo, and puts it in the wheel."""

import importlib.util
import json
import os
import shutil
import subprocess
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CargoHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        built = _cargo_build(self.root)
        if version == "editable":
            shutil.copy(built / "libferrogemm.so", Path(self.root, "bindings/python/ferrogemm"))
        else:
            build_data["force_include"][str(built / "libferrogemm.so")] = "ferrogemm/libferrogemm.so"
        # ctypes ties the wheel to a platform, but to no version of Python.
        build_data["tag"] = "py3-none-" + sysconfig.get_platform().replace("-", "_")
        build_data["pure_python"] = False


def _cargo_build(root: str) -> Path:
    if not shutil.which("cargo"):
        raise RuntimeError("building ferrogemm takes Rust, and cargo is not on PATH: see https://rustup.rs")
    environment = dict(os.environ)
    # pip has fetched NVRTC as a build requirement.
    nvrtc = importlib.util.find_spec("nvidia") and importlib.util.find_spec("nvidia.cuda_nvrtc")
    if nvrtc and nvrtc.submodule_search_locations:
        environment.setdefault("FERROGEMM_NVRTC", str(Path(next(iter(nvrtc.submodule_search_locations)), "lib")))
    subprocess.run(["cargo", "build", "--release", "--locked", "--lib"], cwd=root, env=environment, check=True)
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"], cwd=root)
    return Path(json.loads(metadata)["target_directory"], "release")
