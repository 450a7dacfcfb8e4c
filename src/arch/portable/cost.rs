//! The portable kernels' cost model. Its constants come from times on an H100, and only rank the forms on other cards.

use super::kernels::Kernel;
use crate::arch::constants::{constants, slowest};
use crate::arch::plan::Plan;
use crate::arch::request::Request;
use crate::types::Gpu;

constants! {
    /// In microseconds.
    Constants {
        /// An SM's time for a million multiplications, and for each KB that it loads and expands.
        per_million = 0.46,
        per_kb = 0.016,
        /// What a stage takes of a block's time, though another block can use the SM meanwhile.
        stage_latency = 0.4,
        per_tile = 0.7,
        per_kilo_outputs = 0.075,
    }
}

pub(super) fn estimate(kernel: &Kernel, plan: &Plan, request: &Request, gpu: &Gpu, c: &Constants) -> f64 {
    let shape = &request.shape;
    let [matrices, rows, n] = [shape.matrices(), shape.typical_rows(), shape.n].map(f64::from);
    let share = matrices * shape.row_tiles(kernel.rows) * f64::from(plan.grid.1) / f64::from(request.sms);
    // The groups' sizes are a guess, and so is how full the last round is.
    let tiles = if shape.grouping.is_some() { (share + 0.4).max(1.0) } else { share.ceil() };
    let (outputs, elements) = (f64::from(kernel.rows * kernel.columns), kernel.stage_elements());
    let steps = f64::from(shape.k.div_ceil(elements).max(1));
    let kilobytes = f64::from(kernel.stage_bytes(kernel.rows.min(shape.typical_rows()))) / 1024.0;
    let step = c.per_million * outputs * f64::from(elements) / 1e6 + c.per_kb * kilobytes;
    let waits =
        (steps * c.stage_latency * (1.0 + 1.0 / f64::from(plan.stages - 1)) + c.per_tile) / f64::from(plan.per_sm);
    let memory = matrices * (rows + n) * shape.k_bytes() / gpu.bandwidth;
    slowest([tiles * (steps * step + c.per_tile + c.per_kilo_outputs * outputs / 1024.0), tiles * waits, memory])
}
