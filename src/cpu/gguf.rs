//! GGUF's blocks. In every type, a run of 16 weights is a scale times small integers, plus perhaps an offset. The order of the
//! multiplications is ggml's, so that the values have its bits.

use fearless_simd::prelude::*;
use fearless_simd::{f32x8, f32x16, i8x16, mask8x16, u8x16, u32x4, u64x2};
use half::f16;

use super::element::widen_ue8m0;
use super::lanes::{LANES, look_up, unrolled, vectorized, widen};
use crate::types::DType;

/// Adding it changes nothing, not even the sign of a zero.
const NO_OFFSET: f32 = -0.0;
const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// Twice an E2M1 value is an integer, which has no -0.
const DOUBLED_E2M1: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];
const IQ2_LEVELS: [u64; 3] = [8, 25, 43];
/// The points of IQ2_XXS's lattice: eight levels each, as the digits of a number in base 3 from the lowest.
const IQ2_POINTS: [u16; 256] = [
    0, 2, 4, 6, 8, 10, 12, 18, 20, 24, 26, 28, 30, 36, 42, 46, 48, 54, 56, 62, 74, 82, 84, 90, 94, 108, 138, 150, 162,
    164, 182, 218, 244, 246, 252, 262, 264, 270, 272, 276, 288, 298, 300, 306, 318, 324, 326, 330, 342, 356, 376, 378,
    388, 412, 414, 432, 462, 480, 486, 490, 492, 498, 510, 514, 516, 522, 524, 546, 570, 594, 650, 660, 730, 732, 738,
    748, 756, 774, 786, 792, 796, 810, 816, 828, 846, 854, 864, 912, 922, 972, 978, 990, 994, 1006, 1026, 1068, 1100,
    1134, 1148, 1216, 1218, 1224, 1242, 1270, 1296, 1300, 1368, 1414, 1458, 1460, 1466, 1488, 1504, 1512, 1514, 1564,
    1572, 1620, 1622, 1702, 1704, 1710, 1728, 1742, 1782, 1810, 1830, 1926, 1950, 1962, 2010, 2136, 2188, 2190, 2196,
    2202, 2206, 2208, 2214, 2220, 2228, 2232, 2242, 2244, 2250, 2268, 2286, 2314, 2322, 2326, 2350, 2358, 2382, 2390,
    2400, 2430, 2436, 2448, 2484, 2500, 2522, 2532, 2592, 2674, 2676, 2682, 2700, 2704, 2754, 2796, 2800, 2810, 2866,
    2898, 2916, 2922, 2926, 2932, 2934, 2970, 2976, 3000, 3026, 3072, 3142, 3222, 3224, 3248, 3322, 3360, 3402, 3412,
    3418, 3450, 3510, 3570, 3648, 3654, 3672, 3696, 3726, 3766, 3822, 3852, 3888, 3892, 3978, 3980, 4026, 4160, 4374,
    4376, 4382, 4402, 4430, 4458, 4470, 4482, 4546, 4618, 4620, 4626, 4630, 4644, 4662, 4698, 4730, 4764, 4786, 4806,
    4824, 4862, 4944, 5032, 5106, 5112, 5124, 5130, 5176, 5198, 5238, 5296, 5346, 5366, 5376, 5464, 5644, 5688, 5834,
    5868, 5890, 5920, 5994, 6090, 6354, 6402,
];
/// A byte for each level.
static IQ2_GRID: [u64; 256] = {
    let (mut grid, mut at) = ([0; 256], 0);
    while at < 256 * 8 {
        grid[at / 8] |= IQ2_LEVELS[IQ2_POINTS[at / 8] as usize / 3usize.pow(at as u32 % 8) % 3] << (at % 8 * 8);
        at += 1;
    }
    grid
};

/// Of whole blocks.
pub(super) fn decode(dtype: DType, bytes: &[u8], values: &mut [f32]) {
    macro_rules! with {
        ($decoder:ident) => {
            vectorized!(simd => {
                for (bytes, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0) {
                    $decoder(Block { simd, bytes }, values);
                }
            })
        };
    }
    match dtype {
        DType::GgufQ8_0 => with!(q8_0),
        DType::GgufQ4_0 => with!(q4_0),
        DType::GgufQ4_1 => with!(q4_1),
        DType::GgufQ5_0 => with!(q5_0),
        DType::GgufQ5_1 => with!(q5_1),
        DType::GgufQ2K => with!(q2_k),
        DType::GgufQ3K => with!(q3_k),
        DType::GgufQ4K => with!(q4_k),
        DType::GgufQ5K => with!(q5_k),
        DType::GgufQ6K => with!(q6_k),
        DType::GgufIq4Nl => with!(iq4_nl),
        DType::GgufIq4Xs => with!(iq4_xs),
        DType::GgufIq2Xxs => with!(iq2_xxs),
        DType::GgufMxfp4 => with!(mxfp4),
        other => unreachable!("{other} has no decoder"),
    }
}

#[derive(Clone, Copy)]
struct Block<'a, S, const BYTES: usize> {
    simd: S,
    bytes: &'a [u8; BYTES],
}

impl<S: Simd, const BYTES: usize> Block<'_, S, BYTES> {
    #[inline(always)]
    fn half(self, at: usize) -> f32 {
        f16::from_le_bytes([self.bytes[at], self.bytes[at + 1]]).to_f32_const()
    }

    #[inline(always)]
    fn word(self, at: usize) -> u32 {
        u32::from_le_bytes([self.bytes[at], self.bytes[at + 1], self.bytes[at + 2], self.bytes[at + 3]])
    }

    /// A run's codes, or some of their bits: `width` bits from bit `shift` of each of 16 bytes.
    #[inline(always)]
    fn plane(self, start: usize, shift: usize, width: u32) -> i8x16<S> {
        let bytes = u8x16::from_slice(self.simd, &self.bytes[start..][..LANES]);
        (bytes >> shift as u32 & u8::MAX >> (8 - width)).bitcast()
    }

    /// -1 for each of 16 bits that is set.
    #[inline(always)]
    fn flags(self, bits: u32) -> i8x16<S> {
        mask8x16::from_bitmask(self.simd, u64::from(bits as u16)).to_vector()
    }
}

#[inline(always)]
fn write_run<S: Simd>(values: &mut [f32], number: usize, codes: i8x16<S>, scale: f32, offset: f32) {
    let codes: f32x16<S> = widen(codes).to_float();
    (codes * scale + offset).store_slice(&mut values[LANES * number..][..LANES]);
}

#[inline(always)]
fn q8_0<S: Simd>(block: Block<S, 34>, values: &mut [f32; 32]) {
    let scale = block.half(0);
    for run in 0..2 {
        write_run(values, run, block.plane(2 + 16 * run, 0, 8), scale, NO_OFFSET);
    }
}

#[inline(always)]
fn q4_0<S: Simd>(block: Block<S, 18>, values: &mut [f32; 32]) {
    let scale = block.half(0);
    for run in 0..2 {
        write_run(values, run, block.plane(2, 4 * run, 4) - 8, scale, NO_OFFSET);
    }
}

#[inline(always)]
fn q4_1<S: Simd>(block: Block<S, 20>, values: &mut [f32; 32]) {
    let (scale, offset) = (block.half(0), block.half(2));
    for run in 0..2 {
        write_run(values, run, block.plane(4, 4 * run, 4), scale, offset);
    }
}

#[inline(always)]
fn q5_0<S: Simd>(block: Block<S, 22>, values: &mut [f32; 32]) {
    let scale = block.half(0);
    for run in 0..2 {
        let codes = block.plane(6, 4 * run, 4) | block.flags(block.word(2) >> (16 * run)) & 16;
        write_run(values, run, codes - 16, scale, NO_OFFSET);
    }
}

#[inline(always)]
fn q5_1<S: Simd>(block: Block<S, 24>, values: &mut [f32; 32]) {
    let (scale, offset) = (block.half(0), block.half(2));
    for run in 0..2 {
        let codes = block.plane(8, 4 * run, 4) | block.flags(block.word(4) >> (16 * run)) & 16;
        write_run(values, run, codes, scale, offset);
    }
}

#[inline(always)]
fn iq4_nl<S: Simd>(block: Block<S, 18>, values: &mut [f32; 32]) {
    let scale = block.half(0);
    for run in 0..2 {
        write_run(values, run, look_up(IQ4_LEVELS, block.plane(2, 4 * run, 4)), scale, NO_OFFSET);
    }
}

#[inline(always)]
fn mxfp4<S: Simd>(block: Block<S, 17>, values: &mut [f32; 32]) {
    let scale = 0.5 * widen_ue8m0(block.bytes[0]);
    for run in 0..2 {
        write_run(values, run, look_up(DOUBLED_E2M1, block.plane(1, 4 * run, 4)), scale, NO_OFFSET);
    }
}

#[inline(always)]
fn q2_k<S: Simd>(block: Block<S, 84>, values: &mut [f32; 256]) {
    let (unit, offset_unit) = (block.half(80), block.half(82));
    unrolled!(run {
        let both = block.bytes[run];
        let codes = block.plane(16 + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2);
        write_run(values, run, codes, unit * f32::from(both & 15), -(offset_unit * f32::from(both >> 4)));
    });
}

#[inline(always)]
fn q3_k<S: Simd>(block: Block<S, 110>, values: &mut [f32; 256]) {
    let (unit, bytes) = (block.half(108), block.bytes);
    unrolled!(run {
        let scale = bytes[96 + run % 8] >> (run / 8 * 4) & 15 | (bytes[104 + run % 4] >> (run / 4 * 2) & 3) << 4;
        let low = block.plane(32 + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2);
        let codes = low | block.plane(run % 2 * 16, run / 2, 1) << 2;
        write_run(values, run, codes - 4, unit * (f32::from(scale) - 32.0), NO_OFFSET);
    });
}

/// Q4_K and Q5_K have six bits of a scale and of an offset for every two runs. The eight scales come first.
#[inline(always)]
fn scales_and_offsets<S: Simd, const BYTES: usize>(block: Block<S, BYTES>) -> f32x16<S> {
    let (scales, offsets, rest) = (block.word(4), block.word(8), block.word(12));
    let last = |first: u32, low_bits: u32| low_bits & 0x0F0F_0F0F | first >> 2 & 0x3030_3030;
    let words = [scales & 0x3F3F_3F3F, last(scales, rest), offsets & 0x3F3F_3F3F, last(offsets, rest >> 4)];
    let counts: f32x16<S> = widen(u32x4::load_array(block.simd, words).bitcast()).to_float();
    counts * f32x8::splat(block.simd, block.half(0)).combine(-block.half(2))
}

#[inline(always)]
fn q4_k<S: Simd>(block: Block<S, 144>, values: &mut [f32; 256]) {
    let factors = scales_and_offsets(block);
    unrolled!(run {
        let codes = block.plane(16 + run / 4 * 32 + run % 2 * 16, run / 2 % 2 * 4, 4);
        write_run(values, run, codes, factors[run / 2], factors[8 + run / 2]);
    });
}

#[inline(always)]
fn q5_k<S: Simd>(block: Block<S, 176>, values: &mut [f32; 256]) {
    let factors = scales_and_offsets(block);
    unrolled!(run {
        let low = block.plane(48 + run / 4 * 32 + run % 2 * 16, run / 2 % 2 * 4, 4);
        write_run(values, run, low | block.plane(16 + run % 2 * 16, run / 2, 1) << 4, factors[run / 2], factors[8 + run / 2]);
    });
}

#[inline(always)]
fn q6_k<S: Simd>(block: Block<S, 210>, values: &mut [f32; 256]) {
    let unit = block.half(208);
    unrolled!(run {
        let low = block.plane(run / 8 * 64 + run % 4 * 16, run / 4 % 2 * 4, 4);
        let codes = low | block.plane(128 + run / 8 * 32 + run % 2 * 16, run / 2 % 4 * 2, 2) << 4;
        write_run(values, run, codes - 32, unit * f32::from(block.bytes[192 + run] as i8), NO_OFFSET);
    });
}

#[inline(always)]
fn iq4_xs<S: Simd>(block: Block<S, 136>, values: &mut [f32; 256]) {
    let (unit, high_bits, low_bits) = (block.half(0), block.word(0) >> 16, block.word(4));
    for pair in 0..8 {
        let scale = unit * ((low_bits >> (4 * pair) & 15 | (high_bits >> (2 * pair) & 3) << 4) as f32 - 32.0);
        for run in 0..2 {
            write_run(
                values,
                2 * pair + run,
                look_up(IQ4_LEVELS, block.plane(8 + 16 * pair, 4 * run, 4)),
                scale,
                NO_OFFSET,
            );
        }
    }
}

/// Two runs have four points of the lattice, and a word with seven signs for each and a scale.
#[inline(always)]
fn iq2_xxs<S: Simd>(block: Block<S, 66>, values: &mut [f32; 256]) {
    let unit = block.half(0);
    unrolled!(run {
        let (word, points) = (block.word(6 + run / 2 * 8), &block.bytes[2 + run / 2 * 8 + run % 2 * 2..]);
        let levels = u64x2::load_array(block.simd, [IQ2_GRID[usize::from(points[0])], IQ2_GRID[usize::from(points[1])]]);
        // The eighth sign makes their count even.
        let eight = |seven: u32| seven & 127 | ((seven & 127).count_ones() & 1) << 7;
        let signs = block.flags(eight(word >> (run % 2 * 14)) | eight(word >> (run % 2 * 14 + 7)) << 8);
        let codes = (levels.bitcast::<i8x16<S>>() ^ signs) - signs;
        write_run(values, run, codes, unit * (0.5 + (word >> 28) as f32) * 0.25, NO_OFFSET);
    });
}
