"""DeepGEMM's process-wide settings. They become the options of each call, and setting them starts no driver."""

import dataclasses
import functools
import sys
from typing import Any

from .._context import device_info
from .._errors import InvalidArgumentError, NoDeviceError
from .._options import Options

options = Options()
_alignment = 128


def _change(**changes: Any) -> None:
    global options  # noqa: PLW0603
    options = dataclasses.replace(options, **changes)


def set_pdl(enabled: bool) -> None:
    """Turns dependent launch on or off. It starts off."""
    _change(dependent_launch=bool(enabled))


def get_pdl() -> bool:
    return options.dependent_launch


def set_num_sms(num_sms: int) -> None:
    """Limits the SMs that a call occupies. Any count works, odd ones too; 0 lifts the limit."""
    _change(sm_budget=num_sms)


def get_num_sms() -> int:
    """The SMs of torch's current GPU, within the limit. With no GPU it is the limit, or 1."""
    torch = sys.modules.get("torch")
    try:
        sms = _sm_count(torch.cuda.current_device() if torch and torch.cuda.is_initialized() else 0)
    except NoDeviceError:
        return options.sm_budget or 1
    return min(options.sm_budget, sms) or sms


@functools.cache
def _sm_count(device: int) -> int:
    return device_info(device).sm_count


def set_constant_weights(constant: bool) -> None:
    """Not in DeepGEMM. Promises that no running kernel writes B, so that with `set_pdl` it is read early."""
    _change(constant_weights=bool(constant))


def get_mk_alignment_for_contiguous_layout() -> int:
    return _alignment


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """The multiple at which each group of a contiguous product starts. It is 128 at first."""
    global _alignment  # noqa: PLW0603
    if not isinstance(new_value, int) or new_value <= 0:
        raise InvalidArgumentError(f"the alignment is {new_value!r}, but must be a positive integer")
    _alignment = new_value


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The smallest alignment that runs well. A tile starts wherever its group does, so the sizes do not matter."""
    return 16
