//! Weights that are words of unsigned codes, as compressed-tensors, GPTQ and AWQ store them.

use fearless_simd::prelude::*;

use super::lanes::{vectorized, widen};
use super::rows::{Place, by_vectors, stored};
use crate::steps::operand::ScaledView;
use crate::steps::view::View;
use crate::types::{DType, Packing};

/// The place of each of eight rows in a word.
const AWQ_PLACES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

fn code_bits(view: &View) -> usize {
    32 / view.dtype.codes_in_word().expect("it has words of codes") as usize
}

unsafe fn code_at(view: &View, word: Place, place_in_word: usize) -> u32 {
    let bits = code_bits(view);
    // SAFETY: the caller's duty.
    (unsafe { stored::<u32>(view, word, 1)[0] } >> (bits * place_in_word)) & ((1 << bits) - 1)
}

/// Of words that hold neighbouring rows.
pub(super) unsafe fn code_of_row(view: &View, packing: Packing, [batch, row, column]: Place) -> u32 {
    let codes = 32 / code_bits(view);
    let place = if matches!(packing, Packing::Awq | Packing::AwqV1) { AWQ_PLACES[row % codes] } else { row % codes };
    // SAFETY: the caller's duty.
    unsafe { code_at(view, [batch, row / codes, column], place) }
}

/// As `load_row`, from the start of a word. It takes off the default zero point, unless the operand has its own.
pub(super) unsafe fn load_codes(operand: &ScaledView, [batch, row, first]: Place, values: &mut [f32]) {
    let (data, codes) = (&operand.data, 32 / code_bits(&operand.data));
    let middle = if operand.zero_points.is_some() { 0 } else { 1 << (code_bits(data) - 1) };
    // SAFETY: the caller's duty.
    unsafe {
        if data.dtype == DType::U4X8 && operand.packing != Packing::Awq && data.rows_are_contiguous() {
            let bytes = stored(data, [batch, row, first / codes], values.len() / 2);
            return vectorized!(simd => by_vectors(simd, bytes, values, #[inline(always)] |pairs| {
                let (first, second) = (pairs & 15).interleave(pairs >> 4 & 15);
                [(widen(first) - middle).to_float(), (widen(second) - middle).to_float()]
            }));
        }
        for (value, column) in values.iter_mut().zip(first..) {
            let code = match operand.packing {
                Packing::Awq => code_of_row(data, Packing::Awq, [batch, row, column]),
                _ => code_at(data, [batch, row, column / codes], column % codes),
            };
            *value = (code as i32 - middle) as f32;
        }
    }
}

/// Of a row's blocks, from the one at `first`.
pub(super) unsafe fn load_zero_points(view: &View, packing: Packing, [batch, row, first]: Place, points: &mut [f32]) {
    for (point, block) in points.iter_mut().zip(first..) {
        // SAFETY: the caller's duty.
        let code = unsafe { code_of_row(view, packing, [batch, row, block]) };
        *point = ((code + u32::from(packing == Packing::Gptq)) % (1 << code_bits(view))) as f32;
    }
}
