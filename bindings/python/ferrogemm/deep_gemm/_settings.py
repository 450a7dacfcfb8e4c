"""DeepGEMM's process-wide settings. They become the options of each call, and setting them starts no driver."""

import dataclasses
import functools
import numbers
import sys
from typing import Any

from .._context import device_info
from .._errors import InvalidArgumentError, NoDeviceError
from .._options import Options

options = Options()
unsplit_options = Options(batch_invariant=True)
_alignment = 128
_tensor_core_share = 100


def _change(**changes: Any) -> None:
    global options, unsplit_options  # noqa: PLW0603
    options = dataclasses.replace(options, **changes)
    unsplit_options = dataclasses.replace(options, batch_invariant=True)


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


def use_deterministic_algorithms(enabled: bool = True) -> None:
    """Makes a row's bits independent of the batch. The same call gives the same bits in any case."""
    _change(batch_invariant=bool(enabled))


def get_deterministic_algorithms() -> bool:
    return options.batch_invariant


def set_tc_util(tc_util: int) -> None:
    """Only remembered. DeepGEMM throttles tensor cores by it on Blackwell alone."""
    global _tensor_core_share  # noqa: PLW0603
    _tensor_core_share = tc_util or 100


def get_tc_util() -> int:
    return _tensor_core_share


def set_ignore_compile_dims(value: bool) -> None:
    """Changes nothing: no size is compiled into a kernel."""


def set_block_size_multiple_of(value: int | tuple[int, int]) -> None:
    """Changes nothing: it limits how many kernels DeepGEMM compiles, and ours are compiled already."""


def shutdown() -> None:
    """There is nothing to release."""


def get_mk_alignment_for_contiguous_layout() -> int:
    return _alignment


def set_mk_alignment_for_contiguous_layout(new_value: int) -> None:
    """The multiple at which each group of a contiguous product starts. It is 128 at first."""
    global _alignment  # noqa: PLW0603
    if not isinstance(new_value, numbers.Integral) or new_value <= 0:
        raise InvalidArgumentError(f"the alignment is {new_value!r}, but must be a positive integer")
    _alignment = int(new_value)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """The smallest alignment that runs well. A tile starts wherever its group does, so the sizes do not matter."""
    return 16
