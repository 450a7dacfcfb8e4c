"""torch on first use, so that importing these names stays quick and needs no torch."""

import importlib
from typing import Any


class _Torch:
    def __getattr__(self, name: str) -> Any:
        value = getattr(importlib.import_module("torch"), name)
        setattr(self, name, value)
        return value


torch = _Torch()
