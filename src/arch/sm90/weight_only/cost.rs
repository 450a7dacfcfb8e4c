//! Estimates a weight-only plan's time. The constants are fitted on an H100.

use super::kernels::Kernel;
use crate::arch::constants::{constants, slowest};
use crate::arch::plan::Plan;
use crate::arch::request::Request;
use crate::types::Gpu;

constants! {
    /// In microseconds.
    Constants {
        launch = 1.7,
        /// An SM's time for 64 rows of weights and 1024 of K: for each of the decoder's instructions, and for each token.
        per_instruction = 0.2,
        per_unscaled_instruction = 0.175,
        per_token = 0.0157,
        /// The share of the shorter of those two that the longer does not hide.
        exposed = 0.79,
        per_k_block = 0.21,
        memory_read = 1.1,
        per_tile = 0.6,
        per_kilo_outputs = 0.076,
        split_set_up = 0.68,
        split_per_kilo_outputs = 0.16,
        gated_tile = 0.6,
    }
}

pub(super) fn estimate(kernel: &Kernel, plan: &Plan, request: &Request, gpu: &Gpu, c: &Constants) -> f64 {
    let (shape, splits) = (&request.shape, plan.cluster.splits());
    let (row_tiles, [matrices, rows, n]) =
        (shape.row_tiles(kernel.rows), [shape.matrices(), shape.typical_rows(), shape.n].map(f64::from));
    let share = matrices * row_tiles * f64::from(plan.grid.1 * splits) / f64::from(plan.blocks);
    // The groups' sizes are a guess, and so is how full the last round is.
    let rounds = if shape.grouping.is_some() { (share + 0.4).max(1.0) } else { share.ceil() };
    let step = if kernel.rows < 64 { kernel.rows } else { kernel.rows / 4 };
    let width = f64::from(((rows / row_tiles).ceil() as u32).next_multiple_of(step).min(kernel.rows));
    let per_instruction = if kernel.scales_sums() { c.per_unscaled_instruction } else { c.per_instruction };
    let [decoding, math] =
        [per_instruction * f64::from(kernel.decoder().instructions), c.per_token * width * gpu.tensor_slowdown];
    let panels = f64::from(kernel.columns / 64 * plan.per_sm * shape.format.block_elements()) / 1024.0;
    let per_k_block = c.per_k_block + panels * (decoding.max(math) + c.exposed * decoding.min(math));
    let loop_time = f64::from(shape.k_blocks().div_ceil(splits)) * per_k_block;
    let kilo_outputs = width * f64::from(kernel.columns) / 1024.0;
    let store = c.per_tile + c.per_kilo_outputs * kilo_outputs + if kernel.has_gate() { c.gated_tile } else { 0.0 };
    let memory = c.memory_read * matrices * (n * shape.k_bytes() + 2.0 * rows * f64::from(shape.k)) / gpu.bandwidth;
    let mailbox = c.split_set_up + c.split_per_kilo_outputs * f64::from(kernel.rows * kernel.columns) / 1024.0;
    let store = store + if splits > 1 { mailbox } else { 0.0 };
    c.launch + slowest([rounds * (loop_time + store) - store, memory]) + store
}
