//! Turns part of an operand's row into the values that it stands for.

use super::element::load;
use super::integers::{load_codes, load_zero_points};
use super::lanes::by_blocks;
use super::repack::load_repacked;
use super::rows::{Place, load_row, load_scaled};
use crate::steps::operand::ScaledView;
use crate::types::DType;

/// A power of two that no code passes.
const LARGEST_CODE: f32 = 512.0;

pub(super) struct Decoder {
    operand: ScaledView,
    /// For each block of the part.
    scales: Vec<f32>,
    zero_points: Vec<f32>,
}

impl Decoder {
    pub fn new(operand: ScaledView) -> Self {
        Self { operand, scales: Vec::new(), zero_points: Vec::new() }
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
        let (Self { operand, scales, zero_points }, [batch, row, _]) = (self, place);
        let (data, block_k) = (&operand.data, operand.block_k as usize);
        // SAFETY: the caller's duty.
        unsafe {
            let Some(stored_scales) = &operand.scales else {
                load_row(data, place, values);
                return 1.0;
            };
            let (first, lead) = (scale_column / block_k, scale_column % block_k);
            scales.resize((lead + values.len()).div_ceil(block_k), 0.0);
            load_row(stored_scales, [batch, row / operand.block_rows as usize, first], scales);
            if let Some(factor) = operand.global_scales.map(|factors| load(&factors, batch, 0, row)) {
                scales.iter_mut().for_each(|scale| *scale *= factor);
            }
            let is_huge = scales.iter().fold(false, |is_huge, scale| is_huge | (scale.abs() > largest_scale));
            if is_huge {
                scales.iter_mut().for_each(|scale| *scale /= LARGEST_CODE);
            }
            let factor = if is_huge { LARGEST_CODE } else { 1.0 };

            match data.dtype {
                _ if operand.is_repacked() => load_repacked(data, place, values),
                DType::E4M3 | DType::E2M1 if lead == 0 && block_k.is_multiple_of(32) && data.rows_are_contiguous() => {
                    load_scaled(data, place, values, scales, block_k);
                    return factor;
                }
                DType::U4X8 | DType::U8X4 => load_codes(operand, place, values),
                _ => load_row(data, place, values),
            }
            if let Some(stored) = &operand.zero_points {
                zero_points.resize(scales.len(), 0.0);
                load_zero_points(stored, operand.packing, [batch, row, first], zero_points);
                by_blocks::<true>(values, zero_points, block_k, lead);
            }
            by_blocks::<false>(values, scales, block_k, lead);
            factor
        }
    }
}
