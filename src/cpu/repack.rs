//! Repacks weights, and reads version 1 of the layout of repacked FP4, which `FG_PACKING_FP4_V1` describes.

use std::ptr;

use fearless_simd::prelude::*;
use fearless_simd::{mask8x16, u8x16};

use super::integers::code_of_row;
use super::lanes::{LANES, e2m1_values, vectorized};
use super::rows::{Place, stored};
use super::threads::for_each_task;
use crate::steps::cast::Repack;
use crate::steps::view::View;
use crate::types::Packing;

const VALUES: usize = 32;
const BYTES: usize = VALUES / 2;

/// The bits at which a value's magnitude and its sign lie, among those of its 32.
#[inline(always)]
fn places(value: usize) -> (usize, usize) {
    let (half, word, byte) = (value / 16, value / 4 % 4, value % 4);
    (32 * word + 16 * half + 4 * byte, 32 * word + 8 * byte + 7 - 4 * half)
}

unsafe fn read_codes(view: &View, batch: usize, row: usize, first_byte: usize) -> u128 {
    // SAFETY: the caller's duty; rows are contiguous.
    u128::from_le_bytes(unsafe {
        ptr::with_exposed_provenance::<[u8; BYTES]>(view.address_of(batch, row, first_byte)).read()
    })
}

/// As `load_row`, of whole runs of 32.
pub(super) unsafe fn load_repacked(view: &View, [batch, row, first]: Place, values: &mut [f32]) {
    // SAFETY: the caller's duty.
    let bytes = unsafe { stored::<u8>(view, [batch, row, first / 2], values.len() / 2) };
    vectorized!(simd => {
        for (bytes, values) in bytes.as_chunks().0.iter().zip(values.as_chunks_mut().0.as_chunks_mut::<2>().0) {
            let bytes = u8x16::load_array_ref(simd, bytes);
            for (half, values) in values.iter_mut().enumerate() {
                let pairs = bytes.swizzle_dyn(u8x16::from_fn(simd, |lane| (places(LANES * half + lane).0 / 8) as u8));
                let is_odd = mask8x16::from_bitmask(simd, 0xAAAA);
                let codes = is_odd.select(pairs >> 4, pairs) & 7 | bytes >> (4 - 4 * half as u32) & 8;
                e2m1_values(codes.bitcast()).store_array(values);
            }
        }
    })
}

pub(super) unsafe fn repack_fp4(step: &Repack, threads: usize) {
    let [batches, rows, bytes] = step.output.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; tasks write different rows.
    for_each_task(batches * rows, threads, |task| unsafe {
        for first in (0..bytes).step_by(BYTES) {
            let plain = read_codes(&step.input.data, task / rows, task % rows, first);
            let repacked = (0..VALUES).fold(0u128, |bits, value| {
                let (code, (magnitude, sign)) = (plain >> (4 * value), places(value));
                bits | (code & 7) << magnitude | (code >> 3 & 1) << sign
            });
            let to = step.output.address_of(task / rows, task % rows, first);
            ptr::with_exposed_provenance_mut::<[u8; BYTES]>(to).write(repacked.to_le_bytes());
        }
    });
}

pub(super) unsafe fn copy_rows(Repack { input, output, .. }: &Repack, threads: usize) {
    let ([batches, rows, elements], size) =
        (output.extents.map(|extent| extent as usize), output.dtype.bytes() as usize);
    // SAFETY: the caller's duty; tasks write different rows.
    for_each_task(batches * rows, threads, |task| unsafe {
        let (batch, row) = (task / rows, task % rows);
        for column in 0..elements {
            let to = ptr::with_exposed_provenance_mut::<u8>(output.address_of(batch, row, column));
            if input.packing == Packing::Awq {
                let code = |index: usize| {
                    code_of_row(&input.data, Packing::Awq, [batch, row, 8 * column + index]) << (4 * index)
                };
                to.cast::<u32>().write((0..8).map(code).sum());
            } else {
                to.copy_from(ptr::with_exposed_provenance(input.data.address_of(batch, row, column)), size);
            }
        }
    });
}
