//! Version 1 of the layout of repacked FP4 weights, which `FG_PACKING_FP4_V1` describes.

use std::ptr;

use super::element::widen_e2m1;
use super::threads::for_each_task;
use crate::steps::cast::Repack;
use crate::steps::view::View;

const VALUES: usize = 32;
const BYTES: usize = VALUES / 2;

/// The bits at which a value's magnitude and its sign lie, among those of its 32.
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

/// The value must lie in live host memory.
pub(super) unsafe fn load_repacked(view: &View, batch: usize, row: usize, column: usize) -> f32 {
    // SAFETY: the caller's duty.
    let (bits, (magnitude, sign)) =
        (unsafe { read_codes(view, batch, row, column / VALUES * BYTES) }, places(column % VALUES));
    widen_e2m1((bits >> magnitude & 7 | (bits >> sign & 1) << 3) as u8)
}

pub(super) unsafe fn repack_fp4(step: &Repack, threads: usize) {
    let [batches, rows, bytes] = step.output.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; tasks write different rows.
    for_each_task(batches * rows, threads, |task| unsafe {
        for first in (0..bytes).step_by(BYTES) {
            let plain = read_codes(&step.input, task / rows, task % rows, first);
            let repacked = (0..VALUES).fold(0u128, |bits, value| {
                let (code, (magnitude, sign)) = (plain >> (4 * value), places(value));
                bits | (code & 7) << magnitude | (code >> 3 & 1) << sign
            });
            let to = step.output.address_of(task / rows, task % rows, first);
            ptr::with_exposed_provenance_mut::<[u8; BYTES]>(to).write(repacked.to_le_bytes());
        }
    });
}
