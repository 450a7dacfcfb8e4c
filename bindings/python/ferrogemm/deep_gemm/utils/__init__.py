"""DeepGEMM's helpers. They allocate their results, and import torch only when called."""

from . import dist, layout, math
from .dist import dist_print, init_dist, uneven_all_gather
from .layout import *  # noqa: F403
from .math import *  # noqa: F403

__all__ = ["dist", "dist_print", "init_dist", "layout", "math", "uneven_all_gather"]
__all__ += layout.__all__
__all__ += math.__all__
