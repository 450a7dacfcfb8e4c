//! Estimates a plan's time from what it asks of the tensor cores, each SM's link to L2, and memory.

use super::{Plan, Request};
use crate::catalog::kernel::Family;
use crate::types::Gpu;

pub(super) struct Constants;
pub(super) const FITTED: Constants = Constants;

pub(super) fn estimate(_: &Constants, plan: &Plan, request: &Request, gpu: &Gpu) -> f64 {
    let (kernel, shape) = (plan.kernel(), &request.shape);
    let f = f64::from;
    let work = f(shape.batches) * f(plan.grid.0) * f(plan.grid.1);
    let rounds = (work / f(plan.blocks / plan.cluster.size())).ceil();
    let steps = rounds * f(shape.k_blocks().div_ceil(plan.cluster.splits()));
    let width = f(kernel.mma_width());
    let mma = (2.0 * width).max(64.0 + width) * f(kernel.pieces()) / 1650.0;
    let tensor = mma * f(kernel.warpgroups() * plan.per_sm) * 1.1;
    let serial = mma + f(kernel.pieces()) * (0.07 + width * if kernel.family == Family::Wide { 0.0004 } else { 0.0008 });
    let ingest = f(kernel.stage_bytes() * plan.per_sm) / if plan.cluster.size() > plan.cluster.splits() { 90e3 } else { 80e3 };
    let latency = 0.9 / (f(plan.stages) - 0.5).max(1.0);
    let bytes = f(shape.batches) * (f(shape.k) * f(shape.m + shape.n) + 2.0 * f(shape.m) * f(shape.n));
    let memory = bytes / (0.88 * gpu.bandwidth);
    let busy = steps * tensor.max(serial).max(ingest).max(latency);
    let tile = f(kernel.rows * kernel.columns);
    let split = if plan.cluster.splits() > 1 { 0.3 + tile * 4.0 / 40e3 } else { 0.0 };
    2.0 + (busy.powi(4) + memory.powi(4)).sqrt().sqrt() + split + tile / 30e3 + rounds * 0.05
}
