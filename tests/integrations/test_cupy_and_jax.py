"""CuPy's and JAX's arrays. Their inputs are written late, so that a call on the wrong stream reads them too soon."""

import importlib.util
import textwrap

import numpy as np
import pytest
from support import cuda
from support.processes import run_python
from support.products import Product

import ferrogemm
from ferrogemm import CPU, DType, Tensor

SIZE = (33, 264, 384)


@pytest.fixture
def cupy(gpu):
    return pytest.importorskip("cupy")


class OnCupy:
    def __init__(self, cupy):
        self.product, self.d = Product(CPU, *SIZE, types={"d": DType.F16}), cupy.zeros(SIZE[:2], np.float16)
        self.data = [cupy.asarray(self.product.placed[side].bits()) for side in "ab"]
        self.scales = [cupy.asarray(self.product.values[f"{side}_scales"], np.float32) for side in "ab"]
        cuda.synchronize()

    def operands(self):
        return [(Tensor.of(data, DType.E4M3), scales) for data, scales in zip(self.data, self.scales, strict=True)]

    def verify(self):
        cuda.synchronize()
        assert np.array_equal(self.d.get(), self.product.expected())


def test_cupy_captures_a_call_on_its_current_stream(cupy):
    arrays = OnCupy(cupy)
    with cupy.cuda.Stream(non_blocking=True) as stream:
        stream.begin_capture()
        ferrogemm.gemm(*arrays.operands(), arrays.d)
        graph = stream.end_capture()
        assert not arrays.d.get().any()
        graph.launch()
    arrays.verify()


@pytest.mark.parametrize("on_another_stream", [False, True])
@pytest.mark.parametrize("late", ["data", "scales"])
def test_a_call_waits_for_the_work_on_cupys_current_stream(cupy, on_another_stream, late):
    arrays, other = OnCupy(cupy), cupy.cuda.Stream(non_blocking=True)
    operands, target = arrays.operands(), getattr(arrays, late)[0]
    ferrogemm.gemm(*operands, arrays.d)  # loading a kernel could wait too
    source = target.copy()
    target.fill(0), arrays.d.fill(0), cuda.synchronize()
    with cupy.cuda.Stream(non_blocking=True) as stream:
        cuda.late_copy(stream.ptr, target.data.ptr, source.data.ptr, target.nbytes, milliseconds=30)
        ferrogemm.gemm(*operands, arrays.d, stream=other if on_another_stream else None)
    arrays.verify()


# JAX takes over threads and memory, so each of its tests has a process.
JAX = """
import os
os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
import jax, jax.numpy as jnp, numpy as np, pytest
import ferrogemm, ferrogemm.jax
from ferrogemm.jax import call
from jax import ShapeDtypeStruct as Output

random = np.random.default_rng(0)
x, w = random.integers(-3, 4, (40, 256)), random.integers(-3, 4, (136, 256))
weights = jnp.asarray(w, jnp.float8_e4m3fn), jnp.full((2, 2), 0.5)

@jax.jit
def late(array):
    size = 8 if jax.default_backend() == "cpu" else 4096
    start = jnp.full((size, size), array[0, 0], jnp.float32)
    busy = jax.lax.fori_loop(0, 60, lambda _, each: jnp.sin(each @ each), start)
    return jnp.where(busy[0, 0] > 2, 0, array)
"""


@pytest.fixture
def run_jax(device):
    if not importlib.util.find_spec("jax"):
        pytest.skip("no JAX")
    return lambda code: run_python(JAX + textwrap.dedent(code), JAX_PLATFORMS="cpu" if device == CPU else "cuda")


def test_jax_gets_outputs_and_workspace_from_xla(run_jax):
    assert "ok" in run_jax("""
        def step(tokens):
            tokens = late(tokens)
            product = call(ferrogemm.gemm, tokens, jnp.asarray(w, jnp.bfloat16), Output((40, 136), jnp.float32))
            pair = Output(x.shape, jnp.float8_e4m3fn), Output((40, 2), jnp.float32)
            pair = call(ferrogemm.quantize, tokens, pair, power_of_two_scales=True)
            apart = call(ferrogemm.gemm, pair, weights, d=Output((40, 136), jnp.float32), c=product)
            fused = call(ferrogemm.linear, tokens, weights, Output((40, 136), jnp.float32), power_of_two_scales=True)
            return product + 1, apart, fused

        for function in (step, jax.jit(step)):
            for sign in (1, -1):
                exact = sign * x @ w.T
                found = function(jnp.asarray(sign * x, jnp.bfloat16))
                assert all(map(np.array_equal, found, (exact + 1, 1.5 * exact, exact / 2)))
        def layer(tokens, weights):
            return call(ferrogemm.linear, tokens, weights, Output((20, 136), jnp.float32), power_of_two_scales=True)

        halves, operand = jnp.asarray(x.reshape(2, 20, -1), jnp.bfloat16), ferrogemm.Operand(*weights, 128, 128)
        assert np.array_equal(jax.jit(jax.vmap(layer, (0, None)))(halves, operand).reshape(40, -1), x @ w.T / 2)
        with pytest.raises(ValueError, match="ferrogemm.jax.call"):
            ferrogemm.linear(jnp.asarray(x, jnp.bfloat16), weights, jnp.zeros((40, 136)))
        with pytest.raises(ValueError, match="d has shape"):
            call(ferrogemm.linear, jnp.asarray(x, jnp.bfloat16), weights, Output((40, 8), jnp.float32))
        print("ok")
    """)


def test_a_call_on_any_stream_waits_for_jaxs_arrays(run_jax, device):
    if device != CPU:
        pytest.importorskip("cupy")
    assert "ok" in run_jax(f"""
        import contextlib
        library = np if {device == CPU} else __import__("cupy")
        with contextlib.nullcontext() if library is np else library.cuda.Stream(non_blocking=True):
            for sign in (1, -1, 2):
                d = library.zeros((40, 136), np.float32)
                tokens = jnp.asarray(sign * x, jnp.float8_e4m3fn), late(jnp.full((40, 2), 2.0))
                ferrogemm.gemm(tokens, weights, d)
                assert d.tolist() == (sign * x @ w.T).tolist()
        print("ok")
    """)
