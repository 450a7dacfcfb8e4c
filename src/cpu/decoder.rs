//! Turns part of an operand's row into the values that it stands for.

use super::lanes::scale_blocks;
use super::repack::load_repacked;
use super::rows::{Place, load_row};
use crate::steps::operand::ScaledView;

pub(super) struct Decoder {
    operand: ScaledView,
    scales: Vec<f32>,
}

impl Decoder {
    pub fn new(operand: ScaledView) -> Self {
        Self { operand, scales: Vec::new() }
    }

    /// `scale_column` is the first value's place among the columns that the scales cover.
    ///
    /// # Safety
    /// As for [`load_row`].
    pub unsafe fn decode(&mut self, place: Place, scale_column: usize, values: &mut [f32]) {
        let (ScaledView { data, scales, block_rows, block_k, is_repacked, .. }, [batch, row, _]) =
            (&self.operand, place);
        // SAFETY: the caller's duty.
        unsafe { if *is_repacked { load_repacked(data, place, values) } else { load_row(data, place, values) } };
        if let Some(scales) = scales {
            let (block_k, scale_row) = (*block_k as usize, row / *block_rows as usize);
            let (first, lead) = (scale_column / block_k, scale_column % block_k);
            self.scales.resize((lead + values.len()).div_ceil(block_k), 0.0);
            // SAFETY: validation checked that the scales cover the data.
            unsafe { load_row(scales, [batch, scale_row, first], &mut self.scales) };
            scale_blocks(values, &self.scales, block_k, lead);
        }
    }
}
