"""Decorators for test functions."""

import functools
import os
from collections.abc import Callable
from typing import Any

from ..utils._torch import torch

Test = Callable[..., Any]

#: DeepGEMM has a mode that only compiles. Here nothing is compiled, so results are always real.
JIT_DRY_RUN = False


def get_arch_major() -> int:
    return int(torch.cuda.get_device_capability()[0])


def test_filter(condition: Callable[[], object]) -> Callable[[Test], Test]:
    """The test runs only if `condition()` holds, and otherwise says that it was left out."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def run_or_skip(*arguments: Any, **keywords: Any) -> Any:
            return test(*arguments, **keywords) if condition() else print(f"{test.__name__}: left out on this GPU\n")

        return run_or_skip

    return decorate


# Or pytest collects it wherever it is imported.
test_filter.__test__ = False  # type: ignore[attr-defined]


def ignore_env(name: str, condition: Callable[[], object]) -> Callable[[Test], Test]:
    """If `condition()` holds, the test does not see this environment variable."""

    def decorate(test: Test) -> Test:
        @functools.wraps(test)
        def run_without(*arguments: Any, **keywords: Any) -> Any:
            hidden = {name: os.environ.pop(name)} if name in os.environ and condition() else {}
            try:
                return test(*arguments, **keywords)
            finally:
                os.environ.update(hidden)

        return run_without

    return decorate
