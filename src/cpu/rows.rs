//! Reads and writes parts of rows, many values at a time. Each function needs them to lie in live host memory.

use std::{ptr, slice};

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i8x16, i16x16};
use half::slice::HalfFloatSliceExt;
use half::{bf16, f16};

use super::element::{convert, load, store, widen_ue8m0};
use super::gguf;
use super::lanes::{LANES, e2m1_values, e4m3_values, f16_values, vectorized};
use crate::spec::formats::Block;
use crate::steps::view::View;
use crate::types::DType;

/// A batch, a row and a column.
pub(super) type Place = [usize; 3];

pub(super) unsafe fn stored<'a, T>(view: &View, [batch, row, column]: Place, count: usize) -> &'a [T] {
    // SAFETY: the caller's duty; validation checked the alignment.
    unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(view.address_of(batch, row, column)), count) }
}

pub(super) unsafe fn stored_mut<'a, T>(view: &View, [batch, row, column]: Place, count: usize) -> &'a mut [T] {
    // SAFETY: the caller's duty; validation checked the alignment.
    unsafe { slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(view.address_of(batch, row, column)), count) }
}

/// At least one value, without any scale that is stored apart. For a type with blocks they are whole blocks, and the column
/// counts values.
pub(super) unsafe fn load_row(view: &View, place: Place, values: &mut [f32]) {
    let ([batch, row, first], count) = (place, values.len());
    // SAFETY: the caller's duty.
    unsafe {
        match (view.dtype, view.dtype.row().block, view.rows_are_contiguous()) {
            (DType::E2M1, ..) | (DType::E4M3, _, true) => load_scaled(view, place, values, &[1.0], count),
            (dtype, Some(Block { values: in_block, bytes }), _) => {
                let [first, count] = [first, count].map(|values| values / in_block as usize * bytes as usize);
                gguf::decode(dtype, stored(view, [batch, row, first], count), values);
            }
            (DType::F32, _, true) => values.copy_from_slice(stored(view, place, count)),
            (DType::F16, _, true) => widen_f16(stored(view, place, count), values),
            (DType::BF16, _, true) => {
                let widen = |bits: u16| f32::from_bits(u32::from(bits) << 16);
                vectorized!(_ => convert(stored(view, place, count), values, widen));
            }
            (DType::I8, _, true) => vectorized!(_ => convert(stored::<i8>(view, place, count), values, f32::from)),
            (DType::UE8M0, _, true) => vectorized!(_ => convert(stored(view, place, count), values, widen_ue8m0)),
            _ => values.iter_mut().zip(first..).for_each(|(value, column)| *value = load(view, batch, row, column)),
        }
    }
}

/// At least one value, in one of the three floating-point types.
pub(super) unsafe fn store_row(view: &View, place: Place, values: &[f32]) {
    let ([batch, row, first], count) = (place, values.len());
    // SAFETY: the caller's duty.
    unsafe {
        match (view.dtype, view.rows_are_contiguous()) {
            (DType::F32, true) => stored_mut(view, place, count).copy_from_slice(values),
            (DType::F16, true) => stored_mut::<f16>(view, place, count).convert_from_f32_slice(values),
            (DType::BF16, true) => vectorized!(_ => convert(values, stored_mut(view, place, count), bf16::from_f32)),
            _ => values.iter().zip(first..).for_each(|(&value, column)| store(view, batch, row, column, value)),
        }
    }
}

fn widen_f16(halves: &[f16], values: &mut [f32]) {
    let ((whole, odd), (vectors, odd_values)) = (halves.as_chunks::<LANES>(), values.as_chunks_mut());
    vectorized!(simd => for (halves, values) in whole.iter().zip(vectors) {
        f16_values(i16x16::from_fn(simd, #[inline(always)] |lane| halves[lane].to_bits() as i16)).store_array(values);
    });
    odd.convert_to_f32_slice(odd_values);
}

/// As `load_row`, of contiguous E4M3 or E2M1, with a scale for each `block` of values, which starts on a byte.
pub(super) unsafe fn load_scaled(
    view: &View,
    [batch, row, first]: Place,
    values: &mut [f32],
    scales: &[f32],
    block: usize,
) {
    let in_byte = 8 / view.dtype.bits() as usize;
    // SAFETY: the caller's duty.
    let bytes = unsafe { stored(view, [batch, row, first / in_byte], values.len() / in_byte) };
    if view.dtype == DType::E4M3 {
        let blocks = bytes.chunks(block).zip(values.chunks_mut(block)).zip(scales);
        return vectorized!(simd => for ((bytes, values), &scale) in blocks {
            by_vectors(simd, bytes, values, #[inline(always)] |codes| [e4m3_values(codes) * scale]);
        });
    }
    vectorized!(simd => if block == 2 * LANES && values.len().is_multiple_of(block) {
        // MXFP4's blocks are one vector of bytes, and a loop within each would take as long as the work.
        let blocks = bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0.as_chunks_mut().0).zip(scales);
        for ((pairs, [low, high]), &scale) in blocks {
            let [first, second] = scaled_e2m1(i8x16::load_array_ref(simd, pairs), scale);
            first.store_array(low);
            second.store_array(high);
        }
    } else {
        for ((bytes, values), &scale) in bytes.chunks(block / 2).zip(values.chunks_mut(block)).zip(scales) {
            by_vectors(simd, bytes, values, #[inline(always)] |pairs| scaled_e2m1(pairs, scale));
        }
    })
}

#[inline(always)]
fn scaled_e2m1<S: Simd>(pairs: i8x16<S>, scale: f32) -> [f32x16<S>; 2] {
    let (first, second) = (pairs & 15).interleave(pairs >> 4 & 15);
    [e2m1_values(first) * scale, e2m1_values(second) * scale]
}

/// Each byte stands for `N` values.
#[inline(always)]
pub(super) fn by_vectors<S: Simd, const N: usize>(
    simd: S,
    bytes: &[i8],
    values: &mut [f32],
    widen: impl Fn(i8x16<S>) -> [f32x16<S>; N],
) {
    let ((whole, odd), (values, odd_values)) =
        (bytes.as_chunks(), values.split_at_mut(bytes.len() / LANES * LANES * N));
    for (bytes, values) in whole.iter().zip(values.as_chunks_mut().0.as_chunks_mut::<N>().0) {
        let vectors = widen(i8x16::load_array_ref(simd, bytes));
        (0..N).for_each(
            #[inline(always)]
            |part| vectors[part].store_array(&mut values[part]),
        );
    }
    if !odd.is_empty() {
        let last = widen(i8x16::from_fn(simd, |lane| odd.get(lane).copied().unwrap_or(0))).map(SimdBase::to_array);
        odd_values.copy_from_slice(&last.as_flattened()[..odd_values.len()]);
    }
}
