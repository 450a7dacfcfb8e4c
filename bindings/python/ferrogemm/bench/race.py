"""Checks and times every entrant on a shape."""

import datetime
import importlib
import importlib.metadata
import math
import os
import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

import ferrogemm

from . import layer_cases
from .cases import BF16, FP8, Case, product_case
from .clock import Clock
from .results import Result, Setting
from .shapes import BenchError, Shape

# Inputs rotate through this much, so that no call finds them in L2.
ROTATE_BYTES = 200e6
MOST_SETS = 64


class Race:
    def __init__(self, device: int, mode: str, say: Callable[[str], None]) -> None:
        self.mode, self.on_gpu = mode, device != ferrogemm.CPU
        self.info = ferrogemm.device_info(device) if self.on_gpu else ferrogemm.Context.cpu().info()
        if self.info.path == "none":
            raise BenchError(f"ferrogemm has no kernels for {self.info.name}")
        if self.on_gpu:
            if not torch.cuda.is_available():
                raise BenchError("this build of torch cannot use the GPU")
            torch.cuda.set_device(device)
            torch.set_default_device("cuda")
        self.options = ferrogemm.Options(
            dependent_launch=True, constant_weights=mode == "constant-weights", unsplit_k=mode == "unsplit"
        )
        self.clock = Clock(self.on_gpu, mode == "isolated")
        # Elsewhere the rivals lack FP32 block scales, and DeepGEMM traps on them.
        self.on_hopper = self.info.compute_capability == (9, 0)
        self.deep_gemm = _find_deep_gemm(say) if self.on_hopper else None

    def check_room(self, shapes: list[Shape]) -> None:
        in_host = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 2
        room = torch.cuda.mem_get_info()[0] if self.on_gpu else in_host
        for shape in shapes:
            if (needed := shape.most_bytes() + ROTATE_BYTES) > room:
                raise BenchError(f"{shape} needs {needed / 1e9:,.1f} GB, but {self.info.name} has {room / 1e9:,.1f}")

    def measure_setting(self) -> Setting:
        side = 8192 if self.on_gpu else 256
        large, a, one = torch.randn(8 * side * side), torch.randn(side, side, dtype=BF16), torch.ones(())
        b, has_fp8 = (a * 100).clamp(-448, 448).to(FP8), self.info.compute_capability >= (8, 9)
        in_fp8 = partial(torch._scaled_mm, b, b.T, one, one, out_dtype=BF16, use_fast_accum=True)
        product = in_fp8 if has_fp8 else partial(torch.mm, a, a.T)
        clock = Clock(self.on_gpu, isolated=False)
        times = clock.microseconds({"read": clock.record([large.sum], 4), "math": clock.record([product], 4)}, 4)
        # Without FP8, twice the rate of BF16 stands in.
        tflops = 2 * side**3 / times["math"] / 1e6 * (1 if has_fp8 else 2)
        versions = f"ferrogemm {ferrogemm.__version__}, torch {torch.__version__}"
        if self.deep_gemm:
            package = importlib.metadata.packages_distributions().get("deep_gemm")
            versions += f", {package[0]} {importlib.metadata.version(package[0])}" if package else ", deep_gemm"
        driver, today = _driver_version() if self.on_gpu else "none", datetime.date.today().isoformat()
        forced = self.on_gpu and os.environ.get("FERROGEMM_PATH")
        card = f"{self.info.name}, forced to {self.info.path}" if forced else self.info.name
        return Setting(card, driver, versions, today, self.mode, large.nbytes / times["read"] / 1e3, tflops)

    def run(self, shape: Shape) -> Result:
        torch.manual_seed(0)
        torch.cuda.empty_cache()  # or what earlier shapes left would count as taken
        try:
            return self._run(shape)
        except (ferrogemm.InvalidArgumentError, ferrogemm.UnsupportedError, torch.OutOfMemoryError) as error:
            return Result(shape, notes=f"It could not run: {_first_line(error)}")
        except RuntimeError as error:  # after a fault, the GPU runs nothing more
            raise BenchError(f"{shape}: {_first_line(error)}") from None

    def _run(self, shape: Shape) -> Result:
        make_case = {"linear": layer_cases.linear, "moe": layer_cases.moe}.get(shape.op, product_case)
        first = make_case(shape)
        plan = first.explain(options=self.options)
        cases = [first, *(make_case(shape) for _ in range(self._count_sets(shape, first) - 1))]
        least = 1 if not self.on_gpu else 4 if first.flops > 1e11 else 24
        repeats, recordings = len(cases) * -(-least // len(cases)), {}
        notes = [plan.why_slow] * plan.slow
        if self.on_gpu and len(cases) * first.bytes < torch.cuda.get_device_properties().L2_cache_size:
            notes.append("Its inputs stay in L2.")
        for name, call in self._entrants(shape, first).items():
            try:
                _check(call, first, accumulates=shape.op == "wgrad")
                recordings[name] = self.clock.record([partial(call, case) for case in cases], repeats)
            except Exception as error:  # a rival may refuse a shape in any way
                notes.append(f"{name} failed: {_first_line(error)}.")
        times = self.clock.microseconds(recordings, repeats)
        if (with_pdl := times.pop("deep_gemm_pdl", math.inf)) < times.get("deep_gemm", math.inf):
            times["deep_gemm"] = with_pdl
        return Result(shape, first.flops, first.bytes, plan.path, plan.kernel, plan.slow, " ".join(notes), times)

    def _count_sets(self, shape: Shape, example: Case) -> int:
        if not self.on_gpu:
            return 1
        fitting: int = torch.cuda.mem_get_info()[0] // shape.most_bytes()
        return 1 + min(MOST_SETS - 1, int(ROTATE_BYTES // example.bytes), fitting)

    def _entrants(self, shape: Shape, example: Case) -> dict[str, Callable[[Case], Any]]:
        entrants: dict[str, Callable[[Case], Any]] = {"ferrogemm": lambda case: case.ours(options=self.options)}
        if example.deep_gemm and hasattr(self.deep_gemm, "set_pdl"):
            entrants["deep_gemm"] = partial(_call_deep_gemm, self.deep_gemm, False)
            entrants["deep_gemm_pdl"] = partial(_call_deep_gemm, self.deep_gemm, True)
        elif example.deep_gemm and self.deep_gemm:
            entrants["deep_gemm"] = lambda case: case.deep_gemm and case.deep_gemm(self.deep_gemm)
        if example.cublaslt and (self.on_gpu if shape.op == "bf16" else self.on_hopper):
            entrants["cublaslt"] = lambda case: case.cublaslt and case.cublaslt()
        return entrants


def _call_deep_gemm(library: Any, dependent_launch: bool, case: Case) -> Any:
    library.set_pdl(dependent_launch)
    return case.deep_gemm and case.deep_gemm(library)


def _check(call: Callable[[Case], Any], case: Case, accumulates: bool) -> None:
    case.output.fill_(0 if accumulates else math.nan)
    returned = call(case)
    if (distance := case.error(returned if isinstance(returned, torch.Tensor) else case.output)) >= case.tolerance:
        raise BenchError(f"it was wrong by {distance:.1e}")


def _first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0][:160]


def _find_deep_gemm(say: Callable[[str], None]) -> Any:
    try:
        library = importlib.import_module("deep_gemm")
    except Exception as error:  # it loads compiled code as it is imported
        return say(f"DeepGEMM is no entrant: {error}")
    if hasattr(library, "set_constant_weights"):
        return say("DeepGEMM is no entrant: deep_gemm is ferrogemm's own here")
    return library


def _driver_version() -> str:
    stated = Path("/proc/driver/nvidia/version")
    found = re.search(r"\b\d{3}(\.\d+)+", stated.read_text()) if stated.exists() else None
    return found[0] if found else "unknown"
