"""Garbles the argument structs of the sweep's valid calls. It needs the stand-in driver, which touches no memory.

usage: fuzz_entry_points.py ROUNDS
"""

import collections
import contextlib
import ctypes
import random
import struct
import sys
import time

from sweep import SHARES
from sweep.draw import Draw

import ferrogemm
from ferrogemm import CPU, Context, DType, Tensor
from ferrogemm._abi import OPERATIONS
from ferrogemm._library import library

FG_DRIVER_ERROR, FG_INTERNAL_ERROR = 4, 5
LONGEST_STRUCT, FLAGS_AT, KERNEL_AT, WORKSPACE_AT, TRUST_POINTERS = 4096, 8, 16, 24, 8
MOST_SECONDS = 1
HEAD_BYTES, FIELD_BYTES = 72, {"tensor": 80, "indices": 80, "operand": 192, "heads": 12, "swiglu": 32, "router": 464}
EDGES = [
    sign * ((1 << bits) + step)
    for bits in (0, 2, 4, 7, 14, 16, 30, 31, 32, 40, 62, 63)
    for step in (-1, 0, 1)
    for sign in (1, 1, -1)
]
SETTINGS = ["split", "stages", "share", "early", "late_trigger", "", "=", "\xff"]


@contextlib.contextmanager
def recorded(names, calls):
    """Notes each call of these functions in place of making it."""
    real = {name: getattr(library, name) for name in names}
    for name in names:
        setattr(library, name, lambda _context, args, _stream, name=name: calls[name].append(args))
    yield
    for name, function in real.items():
        setattr(library, name, function)


def valid_calls():
    names = [name for name, each in vars(library).items() if name.startswith("fg_") and len(each.argtypes) == 3]
    names, calls = [name for name in names if not name.endswith("_query")], collections.defaultdict(list)
    with recorded(names, calls):
        for problem in SHARES:
            for seed in range(8):
                with contextlib.suppress(AssertionError):  # nothing was computed
                    problem(Draw(seed, CPU))
        codes, scales = Tensor(1 << 20, DType.E2M1, (8, 64)), Tensor(1 << 21, DType.UE8M0, (8, 2))
        ferrogemm.repack_fp4((codes, scales), codes)
        ferrogemm.repack((codes, scales), codes, weight_only=True)
        ferrogemm.dequantize((codes, scales), Tensor(1 << 22, DType.F32, (8, 64)))
    assert set(calls) == set(names)
    return calls


def extensions_of(name):
    at = HEAD_BYTES
    for _, kind, _ in OPERATIONS[name]:
        at += FIELD_BYTES.get(kind, 4)
        if kind == "operand":
            yield at - 8


def garble(draw, name, valid):
    args = bytearray(valid.ljust(LONGEST_STRUCT, b"\0"))
    args[FLAGS_AT] |= TRUST_POINTERS
    struct.pack_into("QQ", args, WORKSPACE_AT, 1 << 62, 1 << 60)
    for _ in range(draw.choice([1, 1, 2, 3, 8])):
        kind = draw.choice("QQI")
        size = struct.calcsize(kind)
        words = memoryview(args)[: len(valid)].cast(kind)
        chosen = draw.choice([index for index, word in enumerate(words) if word or draw.random() < 0.05])
        old = words[chosen]
        new = draw.choice(
            [
                draw.choice(EDGES),
                draw.choice(EDGES),
                draw.randrange(13),
                old + 1,
                old << draw.randrange(32),
                draw.getrandbits(64),
            ]
        )
        # An extent stands in several tensors, and gets past validation only if it changes in all of them.
        for index in (
            [index for index, word in enumerate(words) if word == old] if old and draw.random() < 0.6 else [chosen]
        ):
            words[index] = new % (1 << 8 * size)
    # The library must trust that an extension lies where its pointer says.
    for at in extensions_of(name):
        args[at : at + 8] = bytes(8)
    return args


def forced_kernel(draw, kernels):
    settings = (
        f",{draw.choice(SETTINGS)}={draw.choice([*EDGES, 'tokens', 'weights', ''])}" for _ in range(draw.randrange(3))
    )
    return ctypes.create_string_buffer((draw.choice(kernels) + "".join(settings)).encode("latin-1"))


def main(rounds):
    gpus = [Context.cuda(path=path) for path in ("hopper", "portable16")]
    assert gpus[0].info().name == "Stand-in"
    others = [Context.cpu(), Context.model("rtx5090"), Context.model("h100", path="sm120")]
    calls, kernels, draw, statuses = (
        valid_calls(),
        ferrogemm.kernel_names(),
        random.Random(rounds),
        collections.Counter(),
    )
    info = ctypes.create_string_buffer(struct.pack("Q", LONGEST_STRUCT), LONGEST_STRUCT)
    for name in draw.choices(list(calls), k=rounds):
        args, kernel = garble(draw, name, draw.choice(calls[name])), forced_kernel(draw, kernels)
        struct.pack_into("P", args, KERNEL_AT, ctypes.addressof(kernel) * (draw.random() < 0.1))
        attempts = [(name, draw.choice(gpus), None)]
        if hasattr(library, f"{name}_query"):
            attempts.append((f"{name}_query", draw.choice(gpus + others), info))
        for function, context, last in attempts:
            start = time.process_time()
            status = getattr(library, function)(context._handle, bytes(args), last)
            if status in (FG_DRIVER_ERROR, FG_INTERNAL_ERROR) or time.process_time() - start > MOST_SECONDS:
                sys.exit(f"{function}, {status}, {library.fg_last_error()}: {args.rstrip(bytes(1)).hex()}")
            statuses[status] += 1
    print(f"accepted={statuses[0]} refused={statuses.total() - statuses[0]}")


main(int(sys.argv[1]))
