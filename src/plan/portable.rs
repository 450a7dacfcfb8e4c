//! What the planner needs to know of the portable kernels. Times are in microseconds. The constants are set by hand
//! from times on an H100, and only rank the forms on other cards.

use super::candidates::shared_room;
use super::cost::slowest;
use super::{Plan, Request};
use crate::catalog::kernel::Kernel;
use crate::catalog::memory::SharedLayout;
use crate::problem::GemmShape;
use crate::types::Gpu;

/// An SM's time for a million multiplications, and for each KB that it loads and expands.
const PER_MILLION: f64 = 0.46;
const PER_KB: f64 = 0.016;
/// What a stage takes of a block's time, though another block can use the SM meanwhile.
const STAGE_LATENCY: f64 = 0.4;
const PER_TILE: f64 = 0.7;
const PER_KILO_OUTPUTS: f64 = 0.075;
/// Of weights, while the prior kernel ends.
const EARLY_STAGES: u32 = 4;
/// In bytes a microsecond for each SM.
const FAST_MEMORY: f64 = 2e4;

/// A kernel that shares K among its warps rounds differently, and needs K in one piece.
pub(super) fn can_run(kernel: &Kernel, request: &Request) -> bool {
    let may_share_k = request.may_split_k && request.shape.runs.is_none();
    (kernel.k_warps() == 1 || may_share_k) && (!request.shape.output.signals || kernel.rows.is_multiple_of(64))
}

/// Where K is shared, a stage ends after the tokens that exist. The math still reads past them, also in the last stage.
pub(super) fn shared_layout(kernel: &Kernel, shape: &GemmShape, stages: u32) -> SharedLayout {
    let rows = if kernel.k_warps() > 1 && !shape.transposed[0] { shape.m.min(kernel.rows) } else { kernel.rows };
    let stage_bytes = kernel.portable_stage_bytes(rows);
    let bytes = (stages - 1) * stage_bytes + kernel.portable_stage_bytes(kernel.rows);
    SharedLayout { stage_bytes, bytes, ..SharedLayout::default() }
}

/// As many as fit, or `forced`. Two blocks on an SM do best with three each.
pub(super) fn stages(kernel: &Kernel, shape: &GemmShape, gpu: &Gpu, per_sm: u32, forced: Option<u32>) -> Option<u32> {
    let room = shared_room(gpu, per_sm);
    let is_wanted = |&stages: &u32| forced.map_or(per_sm == 1 || stages <= 3, |forced| forced == stages);
    (2..=kernel.most_portable_stages())
        .filter(is_wanted)
        .rfind(|&stages| shared_layout(kernel, shape, stages).bytes <= room)
}

/// The stages of weights to ask for while the prior kernel runs, and whether the next kernel waits for the last load.
pub(super) fn head_start(kernel: &Kernel, request: &Request, per_sm: u32, forced: Option<u32>) -> (u32, bool) {
    let shape = &request.shape;
    // The kernel takes the first tile's rows of weights to be runs of bytes.
    if shape.grouping.is_some() || shape.runs.is_some() || shape.transposed[1] || shape.misalignment.is_some() {
        return (0, false);
    }
    let streams = request.dependent_launch && shape.m <= kernel.rows && kernel.k_warps() > 1;
    (forced.unwrap_or(if streams && per_sm == 1 && !shape.format.is_gguf() { EARLY_STAGES } else { 0 }), streams)
}

/// A square of tiles reads least from memory. But a high raster group keeps the quick tiles of the last column for the last round.
pub(super) fn raster_group(kernel: &Kernel, gpu: &Gpu) -> u32 {
    if gpu.bandwidth / f64::from(gpu.sms) > FAST_MEMORY { 4096 / kernel.rows.max(64) } else { gpu.sms.isqrt() }
}

pub(super) fn estimate(plan: &Plan, request: &Request, gpu: &Gpu) -> f64 {
    let (kernel, shape) = (plan.kernel(), &request.shape);
    let [matrices, rows, n] = [shape.matrices(), shape.typical_rows(), shape.n].map(f64::from);
    let share = matrices * shape.row_tiles(kernel.rows) * f64::from(plan.grid.1) / f64::from(request.sms);
    // The groups' sizes are a guess, and so is how full the last round is.
    let tiles = if shape.grouping.is_some() { (share + 0.4).max(1.0) } else { share.ceil() };
    let (outputs, elements) = (f64::from(kernel.rows * kernel.columns), kernel.stage_elements());
    let steps = f64::from(shape.k.div_ceil(elements).max(1));
    let kilobytes = f64::from(kernel.portable_stage_bytes(kernel.rows.min(shape.typical_rows()))) / 1024.0;
    let step = PER_MILLION * outputs * f64::from(elements) / 1e6 + PER_KB * kilobytes;
    let waits = (steps * STAGE_LATENCY * (1.0 + 1.0 / f64::from(plan.stages - 1)) + PER_TILE) / f64::from(plan.per_sm);
    let memory = matrices * (rows + n) * shape.k_bytes() / gpu.bandwidth;
    slowest([tiles * (steps * step + PER_TILE + PER_KILO_OUTPUTS * outputs / 1024.0), tiles * waits, memory])
}
