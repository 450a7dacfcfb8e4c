"""One exception for each status of the C library."""

from . import _abi


class Error(Exception):
    """A failed call. Unless it is a DriverError, it launched and wrote nothing."""


class InvalidArgumentError(Error, ValueError):
    """The arguments break a rule, on any device."""


class WorkspaceError(Error, ValueError):
    """The workspace is missing, or smaller than the operation's `explain_` function says."""

    #: The workspace that the call needs, in all.
    needed_bytes = 0


class UnsupportedError(Error, NotImplementedError):
    """The arguments make sense, but this library or this device cannot run them."""


class NoDeviceError(Error, RuntimeError):
    """There is no usable NVIDIA driver, or no GPU."""


class DriverError(Error, RuntimeError):
    """The driver refused a call."""


class InternalError(Error, RuntimeError):
    """A bug in this library."""


BY_STATUS: dict[int, type[Error]] = {
    _abi.FG_INVALID: InvalidArgumentError,
    _abi.FG_UNSUPPORTED: UnsupportedError,
    _abi.FG_NO_DEVICE: NoDeviceError,
    _abi.FG_DRIVER_ERROR: DriverError,
    _abi.FG_NEEDS_WORKSPACE: WorkspaceError,
}
