//! Turns part of an operand's row into the values that it stands for.

use super::element::load;
use super::integers::{load_codes, load_zero_points};
use super::lanes::by_blocks;
use super::repack::load_repacked;
use super::rows::{Place, load_row};
use crate::steps::operand::ScaledView;

/// A power of two that no code passes.
const LARGEST_CODE: f32 = 512.0;

pub(super) struct Decoder {
    operand: ScaledView,
    /// For each block of the part.
    numbers: Vec<f32>,
}

impl Decoder {
    pub fn new(operand: ScaledView) -> Self {
        Self { operand, numbers: Vec::new() }
    }

    /// `scale_column` is the first value's place among the columns that the scales cover.
    ///
    /// # Safety
    /// As for [`load_row`]. Validation has checked that all else covers the data.
    pub unsafe fn decode(&mut self, place: Place, scale_column: usize, values: &mut [f32]) {
        // SAFETY: the caller's duty.
        unsafe { self.decode_below(f32::INFINITY, place, scale_column, values) };
    }

    /// The same, but it shrinks values that could pass FP32's range, since their products need not. It returns the factor
    /// that undoes that.
    pub unsafe fn decode_in_range(&mut self, place: Place, scale_column: usize, values: &mut [f32]) -> f32 {
        // SAFETY: the caller's duty.
        unsafe { self.decode_below(f32::MAX / LARGEST_CODE, place, scale_column, values) }
    }

    unsafe fn decode_below(
        &mut self,
        largest_scale: f32,
        place: Place,
        scale_column: usize,
        values: &mut [f32],
    ) -> f32 {
        let (Self { operand, numbers }, [batch, row, _]) = (self, place);
        // SAFETY: the caller's duty.
        unsafe {
            match operand.data.dtype.codes_in_word() {
                Some(_) => load_codes(operand, place, values),
                None if operand.is_repacked() => load_repacked(&operand.data, place, values),
                None => load_row(&operand.data, place, values),
            }
            let (Some(scales), block_k) = (&operand.scales, operand.block_k as usize) else { return 1.0 };
            let (first, lead) = (scale_column / block_k, scale_column % block_k);
            numbers.resize((lead + values.len()).div_ceil(block_k), 0.0);
            if let Some(zero_points) = &operand.zero_points {
                load_zero_points(zero_points, operand.packing, [batch, row, first], numbers);
                by_blocks::<true>(values, numbers, block_k, lead);
            }
            load_row(scales, [batch, row / operand.block_rows as usize, first], numbers);
            if let Some(factor) = operand.global_scales.map(|factors| load(&factors, batch, 0, row)) {
                numbers.iter_mut().for_each(|scale| *scale *= factor);
            }
            let is_huge = numbers.iter().fold(false, |is_huge, scale| is_huge | (scale.abs() > largest_scale));
            if is_huge {
                numbers.iter_mut().for_each(|scale| *scale /= LARGEST_CODE);
            }
            by_blocks::<false>(values, numbers, block_k, lead);
            if is_huge { LARGEST_CODE } else { 1.0 }
        }
    }
}
