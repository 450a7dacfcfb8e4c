"""DeepGEMM's process-wide settings. They become the options of each call, and setting them starts no driver."""

import dataclasses
import functools
import numbers
import sys
from typing import Any

from .._context import device_info
from .._errors import InvalidArgumentError, NoDeviceError
from .._options import Options

# DeepGEMM's FP8 products never split K, and engines' batch-invariant modes count on that without saying so.
options = unsplit_options = Options(unsplit_k=True)
splitting_options = Options()
_alignment = 128
_tensor_core_share = 100


def _change(**changes: Any) -> None:
    global options, unsplit_options, splitting_options  # noqa: PLW0603
    options = dataclasses.replace(options, **changes)
    unsplit_options, splitting_options = (dataclasses.replace(options, unsplit_k=each) for each in (True, False))


def set_pdl(new_enable_pdl: bool) -> None:
    """Turns dependent launch on or off. It starts off."""
    _change(dependent_launch=bool(new_enable_pdl))


def get_pdl() -> bool:
    return options.dependent_launch


def set_num_sms(new_num_sms: int) -> None:
    """Limits the SMs that a call occupies. Any count works, odd ones too; 0 lifts the limit."""
    _change(sm_budget=new_num_sms)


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
    """True makes a row's bits independent of the batch. False allows K to be split, which is quicker for few rows.

    Until the first call, K is not split. The same call gives the same bits in any case.
    """
    _change(batch_invariant=bool(enabled), unsplit_k=bool(enabled))


def get_deterministic_algorithms() -> bool:
    return options.batch_invariant


def set_tc_util(new_tc_util: int) -> None:
    """Only remembered. DeepGEMM throttles tensor cores by it on Blackwell alone."""
    global _tensor_core_share  # noqa: PLW0603
    _tensor_core_share = new_tc_util or 100


def get_tc_util() -> int:
    return _tensor_core_share


def set_ignore_compile_dims(new_value: bool) -> None:
    """Changes nothing: no size is compiled into a kernel."""


def set_block_size_multiple_of(value: int | tuple[int, int]) -> None:
    """Changes nothing: it limits how many kernels DeepGEMM compiles, and ours are compiled already."""


def shutdown() -> None:
    """There is nothing to release."""


def get_mk_alignment_for_contiguous_layout() -> int:
    return _alignment


def set_mk_alignment_for_contiguous_layout(value: int) -> None:
    """The multiple at which each group of a contiguous product starts. It is 128 at first."""
    global _alignment  # noqa: PLW0603
    if not isinstance(value, numbers.Integral) or value <= 0:
        raise InvalidArgumentError(f"the alignment is {value!r}, but must be a positive integer")
    _alignment = int(value)


def get_theoretical_mk_alignment_for_contiguous_layout(
    expected_m: int | None = None, num_groups: int | None = None
) -> int:
    """DeepGEMM's answer on Hopper. Ours run well from 16 on, but engines' own kernels count on this one."""
    return 128
