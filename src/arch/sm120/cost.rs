//! The cost model for sm_120. No such card has been timed, so its constants follow from an RTX 5090's data sheet.

use super::kernels::Kernel;
use crate::arch::constants::{constants, slowest};
use crate::arch::plan::Plan;
use crate::arch::request::Request;
use crate::types::Gpu;

constants! {
    /// In microseconds.
    Constants {
        /// An SM's time for a million multiplications, and for each KB that it loads.
        per_million = 0.41,
        per_kb = 0.015,
        load_latency = 0.9,
        per_tile = 0.7,
        per_split = 0.15,
    }
}

pub(super) fn estimate(
    kernel @ Kernel(tile): &Kernel,
    plan: &Plan,
    request: &Request,
    gpu: &Gpu,
    c: &Constants,
) -> f64 {
    let (shape, splits) = (&request.shape, plan.cluster.splits());
    let [matrices, rows, n] = [shape.matrices(), shape.typical_rows(), shape.n].map(f64::from);
    let work = matrices * shape.row_tiles(tile.rows) * f64::from(plan.grid.1 * splits);
    let (tiles, steps) = ((work / f64::from(request.sms)).ceil(), f64::from(shape.k_blocks().div_ceil(splits)));
    let live_rows = shape.typical_rows().next_multiple_of(32).min(tile.rows);
    let multiplying = c.per_million * f64::from(live_rows * tile.columns * shape.format.block_elements()) / 1e6;
    let loading = c.per_kb * f64::from(kernel.stage_bytes()) / 1024.0;
    let waiting = c.load_latency / f64::from((plan.stages - 1) * plan.per_sm);
    let memory = matrices * (rows + n) * shape.k_bytes() / gpu.bandwidth;
    slowest([tiles * (steps * slowest([multiplying, loading, waiting]) + c.per_tile), memory])
        + c.per_split * f64::from(splits - 1)
}
