"""The `ferrogemm` command, which is part of the library."""

import ctypes
import os
import signal
import sys

from ._library import library


def main() -> int:
    # Python would act on an interrupt only once the library returns.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    arguments = [b"ferrogemm", *map(os.fsencode, sys.argv[1:]), None]
    return int(library.fg_run_command((ctypes.c_char_p * len(arguments))(*arguments)))


if __name__ == "__main__":
    sys.exit(main())
