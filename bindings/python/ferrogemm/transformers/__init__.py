"""Runs the quantised linear layers and experts of transformers 5.17 on ferrogemm."""

from ._dispatch import disable, enable
from ._quantize import quantize

__all__ = ["disable", "enable", "quantize"]
