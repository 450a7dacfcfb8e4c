"""Random calls of the quantisers and of scale conversion, bit for bit."""

import numpy as np
from support.layers import floats
from support.quantized import Quantized, random_values

import ferrogemm
from ferrogemm import DType, Options

from .draw import FLOATS, SCALES


def quantize(draw):
    codes = draw.choice([DType.E4M3, DType.E2M1])
    step = 2 if codes == DType.E2M1 else 1
    shape = *draw.choice([(), (2,)]), draw.size(200, least=1), draw.size(1500, 16 if draw.is_tidy else step, least=1)
    block = draw.choice(
        [(1, 128), (1, 128), (1, 32), (128, 128), (128, 1), (draw.randint(1, 9), draw.size(600, step, 1))]
    )
    formats = {"source": draw.choice(FLOATS), "codes": codes, "scale_type": draw.choice([DType.F32, *SCALES[-2:]])}
    problem = Quantized(
        draw.device,
        random_values(*shape),
        block,
        layout=draw.operand_layout(DType.F32),
        codes_layout=draw.operand_layout(codes),
        **formats,
    )
    problem.check(draw.chance(0.3), options=Options(**draw.options()))


def convert_scales(draw):
    source_type = draw.choice(SCALES)
    reach = 14 if source_type == DType.F16 else 100
    # Whole words, so that no spare bytes differ.
    scales, repeat = (
        2.0 ** draw.arrays.integers(-reach, reach, (2, draw.size(200), draw.size(60, 4))),
        draw.randint(1, 4),
    )
    repeated, output_type = np.repeat(scales, repeat, 1), draw.choice([DType.F32, *SCALES[-2:]])
    source = floats(draw.device, scales, source_type, draw.layout())
    output = floats(draw.device, repeated, output_type, draw.layout())
    expected = output.bits()
    output.poison()
    ferrogemm.convert_scales(source.tensor, output.tensor, repeat_rows=repeat, options=Options(**draw.options()))
    np.testing.assert_array_equal(output.bits(), expected)
