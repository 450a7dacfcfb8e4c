//! What the kernels assume of a plan, for the planner's tests.

use super::kernels::{CONTROL_BYTES, Family, Kernel, MAX_STAGES};
use super::launch::early_blocks;
use crate::arch::plan::Plan;
use crate::arch::request::Request;
use crate::spec::params::product::Boxes;

pub fn assert_followed(kernel: &Kernel, plan: &Plan, request: &Request) {
    let (tiling, shared) = (plan.tiling(&request.shape), plan.shared);
    assert!((2..=MAX_STAGES).contains(&plan.stages));
    assert!(early_blocks(plan, request) <= if request.constant_weights { plan.stages } else { 0 });

    let ring_end = shared.ring_offset + plan.stages * kernel.stage_bytes();
    assert!(CONTROL_BYTES + plan.stages * kernel.scale_bytes() <= shared.ring_offset);
    assert!(shared.ring_offset.is_multiple_of(1024) && shared.scratch_offset.is_multiple_of(1024));
    assert!(ring_end.max(shared.scratch_offset + kernel.scratch_bytes(tiling.splits)) <= shared.bytes);
    assert!(
        shared.scratch_offset >= ring_end
            || (tiling.splits > 1 && matches!(kernel.family, Family::Wide | Family::Mixed))
    );

    for Boxes { rows, short_rows, transposed, .. } in kernel.boxes(plan, &request.shape) {
        assert!(rows <= 256 && rows.is_multiple_of(if transposed == 1 { 64 } else { 8 }) && short_rows < rows);
    }
    if tiling.splits > 1 {
        assert!(!request.batch_invariant);
        if kernel.family == Family::Gated {
            assert!(tiling.splits.is_power_of_two() && kernel.rows <= 32);
        } else {
            assert!(request.shape.grouping.is_none() && plan.blocks == tiling.work * tiling.splits);
        }
        assert!(tiling.split_blocks >= if kernel.family == Family::Wide { 2 } else { 1 });
    }
}
