//! Arithmetic on 16 values at a time. The results are the same on every CPU.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x16, i16x16, i32x16, u16x16};

pub(super) const LANES: usize = 16;
/// The two high bytes of each E2M1 code's value in FP32.
const E2M1_TOP_BYTES: [i8; 16] = [0, 63, 63, 63, 64, 64, 64, 64, -128, -65, -65, -65, -64, -64, -64, -64];
const E2M1_NEXT_BYTES: [i8; 16] = [0, 0, -128, -64, 0, 64, -128, -64, 0, 0, -128, -64, 0, 64, -128, -64];

/// Compiles a block for each instruction set, and takes the best that the CPU has. What it calls must be inlined.
macro_rules! vectorized {
    ($simd:pat => $body:expr) => {
        fearless_simd::dispatch!(fearless_simd::Level::new(), $simd => $body)
    };
}

/// A loop over constants, by default those below 16.
macro_rules! unrolled {
    ($index:ident $body:block) => { unrolled!($index in [0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15] $body) };
    ($index:ident in [$($value:literal)*] $body:block) => { $({ let $index: usize = $value; $body })* };
}
pub(super) use {unrolled, vectorized};

#[inline(always)]
pub(super) fn widen<S: Simd>(codes: i8x16<S>) -> i32x16<S> {
    i32x16::from_fn(
        codes.simd,
        #[inline(always)]
        |lane| codes[lane].into(),
    )
}

/// The indices are below 16.
#[inline(always)]
pub(super) fn look_up<S: Simd>(table: [i8; 16], indices: i8x16<S>) -> i8x16<S> {
    i8x16::load_array(indices.simd, table).swizzle_dyn(indices.to_bytes())
}

/// Of a narrower type's sign, exponent and mantissa, which lie where FP32 has them. `is_plain` says that all are normal.
#[inline(always)]
fn rebiased<S: Simd>(fields: i32x16<S>, least_normal: f32, is_plain: bool) -> i32x16<S> {
    let as_normal = fields + (0.5 * least_normal).to_bits() as i32;
    if is_plain {
        return as_normal;
    }
    // Read as if it were normal, a subnormal is half its value plus half the least normal.
    let magnitude: f32x16<S> = (as_normal & i32::MAX).bitcast();
    magnitude.min(magnitude.mul_add(2.0, -least_normal)).bitcast::<i32x16<S>>() | fields & i32::MIN
}

#[inline(always)]
pub(super) fn e4m3_values<S: Simd>(codes: i8x16<S>) -> f32x16<S> {
    let (fields, is_plain) = (widen(codes) << 20 & (i32::MIN | 127 << 20), ((codes + 1) & 127).simd_gt(8).all_true());
    let values = rebiased(fields, 1.0 / 64.0, is_plain);
    if is_plain { values } else { values | (fields & i32::MAX).simd_eq(127 << 20).to_vector() }.bitcast()
}

#[inline(always)]
pub(super) fn f16_values<S: Simd>(codes: i16x16<S>) -> f32x16<S> {
    let ((first, second), is_plain) = (codes.widen(), ((codes + 0x400) & 0x7FFF).simd_ge(0x800).all_true());
    let fields = first.combine(second) << 13 & (i32::MIN | 0x7FFF << 13);
    let values = rebiased(fields, 1.0 / 16384.0, is_plain);
    if is_plain { values } else { values | (fields & i32::MAX).simd_ge(0x7C00 << 13).to_vector() & 255 << 23 }.bitcast()
}

/// The codes are below 16.
#[inline(always)]
pub(super) fn e2m1_values<S: Simd>(codes: i8x16<S>) -> f32x16<S> {
    let (first, second) = look_up(E2M1_NEXT_BYTES, codes).interleave(look_up(E2M1_TOP_BYTES, codes));
    let halves: u16x16<S> = first.combine(second).bitcast();
    let (first, second) = halves.widen();
    (first.combine(second) << 16).bitcast()
}

pub(super) fn dot(first: &[f32], second: &[f32]) -> f32 {
    // Four sums hide the latency of an addition.
    let ((first, first_rest), (second, second_rest)) = (first.as_chunks::<64>(), second.as_chunks::<64>());
    let whole = vectorized!(simd => {
        let mut sums = [f32x16::splat(simd, 0.0); 4];
        for (x, y) in first.iter().zip(second) {
            unrolled!(part in [0 1 2 3] {
                let (x, y) = (&x[LANES * part..][..LANES], &y[LANES * part..][..LANES]);
                sums[part] += f32x16::from_slice(simd, x) * f32x16::from_slice(simd, y);
            });
        }
        (sums[0] + sums[1] + (sums[2] + sums[3])).reduce_sum()
    });
    whole + first_rest.iter().zip(second_rest).map(|(x, y)| x * y).sum::<f32>()
}

/// Multiplies each block by its number, or takes that off. The first block lacks its first `lead` values.
pub(super) fn by_blocks<const SUBTRACTS: bool>(values: &mut [f32], numbers: &[f32], block: usize, lead: usize) {
    vectorized!(simd => {
        let (mut rest, mut length) = (values, block - lead);
        for &number in numbers {
            let (values, later) = rest.split_at_mut(length.min(rest.len()));
            let (vectors, odd) = values.as_chunks_mut();
            for vector in vectors {
                let given = f32x16::load_array_ref(simd, vector);
                if SUBTRACTS { given - number } else { given * number }.store_array(vector);
            }
            odd.iter_mut().for_each(|value| *value = if SUBTRACTS { *value - number } else { *value * number });
            (rest, length) = (later, block);
        }
    })
}
