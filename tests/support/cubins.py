"""Reads the compiled kernels that the build leaves beside the command."""

import shutil
import struct
from pathlib import Path

import pytest


def newest_cubin(kernel, target):
    command = shutil.which("ferrogemm") or pytest.skip("the ferrogemm command is not on PATH")
    built = list(Path(command).parent.glob(f"build/ferrogemm-*/out/{kernel}.{target}.cubin"))
    return max(built or pytest.skip("no build folder"), key=lambda cubin: cubin.stat().st_mtime)


def instructions_in(cubin):
    """The low and the high word of each, from the executable sections of the ELF file."""
    data = cubin.read_bytes()
    table, size, count = struct.unpack_from("<40xQ10xHH", data)
    for flags, start, length in (struct.unpack_from("<8xQ8xQQ", data, table + size * index) for index in range(count)):
        if flags & 4:
            yield from struct.iter_unpack("<QQ", data[start : start + length])
