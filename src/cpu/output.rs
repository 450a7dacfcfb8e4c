//! A product's output in E4M3, and stochastic rounding. The kernels follow the same rules bit for bit.

use std::sync::atomic::{AtomicU32, Ordering};

use super::cast::{block_scale, e4m3_code, store_scale};
use super::element::{add_and_release, store_byte};
use super::rows::load_row;
use super::threads::for_each_task;
use crate::steps::cast::QuantizeOutput;
use crate::steps::view::View;
use crate::types::DType;

const BLOCK: usize = 32;
const LEAST_NORMAL_E4M3: f32 = 1.0 / 64.0;

/// As kernels/formats/stochastic.cuh.
pub(crate) fn random_bits(value: u32, column: usize) -> u32 {
    let mixed = value.wrapping_add((column as u32).wrapping_mul(0x9E37_79B9)).wrapping_mul(0x85EB_CA6B);
    let mixed = (mixed ^ mixed >> 15).wrapping_mul(0xC2B2_AE35);
    (mixed ^ mixed >> 13).wrapping_mul(0x27D4_EB2F)
}

/// It keeps so many bits of the mantissa.
pub(super) fn rounded_stochastically<const KEPT: u32>(value: f32, column: usize) -> f32 {
    let sum = value.to_bits().wrapping_add(random_bits(value.to_bits(), column) >> (9 + KEPT));
    if value.is_nan() { value } else { f32::from_bits(sum >> (23 - KEPT) << (23 - KEPT)) }
}

/// E4M3's subnormals have the step of the binade above them.
fn stochastic_e4m3(value: f32, column: usize) -> f32 {
    let lift = if value.abs() < LEAST_NORMAL_E4M3 { LEAST_NORMAL_E4M3 } else { 0.0 };
    (rounded_stochastically::<3>(value.abs() + lift, column) - lift).copysign(value)
}

pub(super) unsafe fn quantize_output(step: &QuantizeOutput, threads: usize) {
    let (QuantizeOutput { cast, scales, bound, .. }, clamped) = (step, AtomicU32::new(0));
    let ([batches, rows, columns], Some(data)) = (cast.extents.map(|extent| extent as usize), cast.data) else {
        unreachable!("a quantiser has data")
    };
    // SAFETY: the caller's duty; every place is inside the extents, and tasks write different rows.
    for_each_task(batches * rows, threads, |task| unsafe {
        let (batch, row, mut sums) = (task / rows, task % rows, vec![0.0; columns]);
        load_row(&cast.values, [batch, row, 0], &mut sums);
        clamped.fetch_add(sums.iter().filter(|sum| sum.abs() > *bound).count() as u32, Ordering::Relaxed);
        sums.iter_mut().for_each(|sum| *sum = sum.clamp(-bound, *bound));
        let (scales, scale_row) =
            if scales.are_tiled { (row_of_tiles(scales.view, row), row / 128) } else { (scales.view, row) };
        for (block, values) in sums.chunks(BLOCK).enumerate() {
            let largest = values.iter().fold(0, |largest, value| value.abs().to_bits().max(largest));
            let scale = block_scale(f32::from_bits(largest), DType::E4M3, cast.kind);
            store_scale(&scales, [batch, scale_row, block], BLOCK * (block + 1) >= columns, scale);
            for (value, column) in values.iter().map(|value| value * (1.0 / scale)).zip(BLOCK * block..) {
                let value = if cast.values.dtype == DType::F32 { stochastic_e4m3(value, column) } else { value };
                store_byte(data.address_of(batch, row, column), e4m3_code(value));
            }
        }
    });
    if let Some(count) = &step.count {
        // SAFETY: the caller's duty.
        unsafe { add_and_release(count, 0, clamped.into_inner() as i32) };
    }
}

/// Its columns are the words of that row, in whichever row of tiles.
fn row_of_tiles(scales: View, row: usize) -> View {
    let [batch_stride, row_stride, column_stride] = scales.strides;
    let address = scales.address_of(0, 0, row % 32 * 4 + row % 128 / 32);
    View { address, strides: [batch_stride, row_stride, 128 * column_stride], ..scales }
}
