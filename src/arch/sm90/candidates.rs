//! Every way to launch a product on one of Hopper's kernels.

use super::kernels::{Family, Kernel, MAX_STAGES};
use super::memory::weights_stay_in_l2;
use crate::arch::forced::Settings;
use crate::arch::kernel::ProductKernel;
use crate::arch::plan::{Cluster, Plan, SharedLayout, Spread, shared_room};
use crate::arch::request::Request;
use crate::steps::shape::Fusion;
use crate::steps::shape::Shape;
use crate::types::{Gpu, MAX_CLUSTER};

/// Token rows whose tiles run together, so that they find each other's weights in L2.
const RASTER_ROWS: u32 = 2048;

pub(super) fn for_each(kernel: &Kernel, request: &Request, gpu: &Gpu, forced: &Settings, visit: &mut dyn FnMut(Plan)) {
    let shared = [Cluster::Alone, Cluster::ShareWeights, Cluster::ShareTokens, Cluster::ShareEither];
    for cluster in shared.into_iter().chain((2..=MAX_CLUSTER).map(Cluster::Split)) {
        if forced.allows(cluster)
            && can_cooperate(kernel, cluster, request)
            && can_load(kernel, cluster, &request.shape)
        {
            // The mailbox of a split is used once, except in a gated kernel.
            let may_repeat = cluster.splits() == 1 || kernel.family == Family::Gated;
            Spread::all(kernel.tile, cluster, request, gpu)
                .filter(|spread| forced.allows_spread(spread) && (may_repeat || spread.work <= spread.capacity))
                .for_each(|spread| Arrangement { kernel, spread, request, gpu, forced }.for_each_depth(visit));
        }
    }
}

/// By TMA, a transposed operand comes in chunks of 64 rows.
fn can_load(kernel: &Kernel, cluster: Cluster, shape: &Shape) -> bool {
    kernel
        .box_rows(cluster)
        .into_iter()
        .zip(shape.transposed)
        .all(|(rows, transposed)| !transposed || rows.is_multiple_of(64))
}

fn can_cooperate(kernel: &Kernel, cluster: Cluster, request: &Request) -> bool {
    match cluster {
        Cluster::Alone => true,
        _ if cluster.size() > request.largest_cluster => false,
        Cluster::ShareWeights | Cluster::ShareTokens | Cluster::ShareEither => {
            let can_share = kernel.family == Family::Wide || (kernel.is_wide() && cluster != Cluster::ShareTokens);
            can_share && (cluster == Cluster::ShareEither) == request.shape.grouping.is_some()
        }
        Cluster::Split(splits) => {
            let least_k_blocks = if kernel.family == Family::Wide { 2 * splits } else { splits };
            let can_split = match kernel.family {
                _ if !kernel.may_split() || matches!(request.shape.fusion, Fusion::QuantizedOutput { .. }) => false,
                Family::Gated => splits.is_power_of_two() && kernel.rows <= 32,
                _ => request.shape.grouping.is_none() && request.shape.runs.is_none(),
            };
            can_split && request.may_split_k && request.shape.k_blocks() >= least_k_blocks
        }
    }
}

/// The candidates that differ only in the depth of their ring.
struct Arrangement<'a> {
    kernel: &'a Kernel,
    spread: Spread,
    request: &'a Request,
    gpu: &'a Gpu,
    forced: &'a Settings,
}

impl Arrangement<'_> {
    fn for_each_depth(&self, visit: &mut dyn FnMut(Plan)) {
        let (kernel, Spread { cluster, per_sm, work, capacity, .. }) = (self.kernel, self.spread);
        let (splits, rounds) = (cluster.splits(), work.div_ceil(capacity));
        // Equal shares finish together, and leave spare SMs to the next kernel. Groups get the whole card, whatever is
        // expected of them.
        let blocks =
            cluster.size() * if self.request.shape.grouping.is_some() { capacity } else { work.div_ceil(rounds) };
        let room = |blocks_per_sm| shared_room(self.gpu, blocks_per_sm);
        let steps = self.request.shape.k_blocks().div_ceil(splits).saturating_mul(rounds);
        let mut previous = None;
        // A shallower pipeline leaves room for the next kernel's blocks to set up meanwhile. But then two of
        // them can land on one SM, which costs a long kernel more than the set-up would.
        let most_resident = if per_sm == 1 && steps > 40 { 1 } else { kernel.resident };
        let is_fp32 = self.request.shape.output.dtype.bytes() == 4;
        let layout = |stages, blocks_per_sm| kernel.shared_layout(stages, splits, is_fp32.then(|| room(blocks_per_sm)));
        let fits_in = |stages, blocks_per_sm| layout(stages, blocks_per_sm).bytes <= room(blocks_per_sm);
        for blocks_per_sm in per_sm..=most_resident {
            let fits = |stages: &u32| fits_in(*stages, blocks_per_sm);
            let depth_for = |blocks_per_sm| room(blocks_per_sm) / kernel.stage_bytes();
            let keeps_another_out = if blocks_per_sm < kernel.resident && !kernel.is_mixed() {
                depth_for(blocks_per_sm + 1) + 1
            } else {
                0
            };
            let useful = steps.clamp(2, self.most_useful_stages(steps).max(keeps_another_out).min(MAX_STAGES));
            let deepest = || (2..=useful.min(depth_for(blocks_per_sm))).rev().find(fits);
            let stages = self.forced.stages.or_else(deepest).filter(fits);
            if let Some(depth) = stages.filter(|_| stages != previous) {
                // FP32 staging takes what is left, without keeping out a block that would fit.
                let sharing = (blocks_per_sm..=most_resident).rfind(|&count| fits_in(depth, count));
                visit(self.plan(blocks, depth, layout(depth, sharing.unwrap_or(blocks_per_sm))));
            }
            previous = stages;
        }
    }

    /// The loads of a deeper ring only queue up in front of others: those of other SMs, or of a long stream's producers.
    fn most_useful_stages(&self, steps: u32) -> u32 {
        match self.kernel.family {
            Family::Wide | Family::WideGated => 8,
            Family::Narrow => 10,
            _ if steps > 40 => 8,
            _ => MAX_STAGES,
        }
    }

    /// Memory idles for a microsecond between two kernels. Weights asked for early fill that gap, but any more only
    /// slow the prior kernel down, since L2 is hardly quicker than memory.
    fn head_start(&self, blocks: u32, stages: u32) -> (u32, bool) {
        let (request, shape, per_sm) = (self.request, &self.request.shape, self.spread.per_sm);
        let microseconds = |rows: f64, k_bytes: f64| rows * k_bytes / self.gpu.bandwidth;
        let all_weights = microseconds(f64::from(shape.batches) * f64::from(shape.n), shape.k_bytes());
        let one_k_block = microseconds(f64::from(blocks * self.kernel.columns), 128.0);
        let is_short = all_weights < 4.0;
        if shape.is_written_early && self.spread.cluster == Cluster::Alone {
            (stages, false)
        } else if !request.dependent_launch
            || self.spread.grid.0 > 2
            || shape.grouping.is_some()
            || shape.runs.is_some()
        {
            (0, false)
        } else if all_weights < 1.3 {
            // More prefetches would hold up the real loads where there is no prior kernel to wait for.
            (if request.constant_weights { stages } else { 3 }, false)
        } else if per_sm > 1 && is_short && request.constant_weights {
            (stages, false)
        } else if self.spread.grid.0 == 1 && (per_sm == 1 || is_short) {
            let gap = if self.kernel.family == Family::Narrow && self.kernel.columns == 64 { 1.05 } else { 0.7 };
            (((gap / one_k_block) as u32).min(MAX_STAGES), true)
        } else {
            (0, false)
        }
    }

    fn plan(&self, blocks: u32, stages: u32, shared: SharedLayout) -> Plan {
        let (shape, Spread { cluster, grid, per_sm, .. }) = (&self.request.shape, self.spread);
        let (early, late_trigger) = self.head_start(blocks, stages);
        let early = self.forced.early.filter(|_| shape.grouping.is_none()).unwrap_or(early);
        // After a gated kernel, the second product asks for its weights as these run out.
        let late_trigger = late_trigger || self.kernel.is_gated();
        let raster_group =
            if weights_stay_in_l2(shape) { 1 } else { RASTER_ROWS / (self.kernel.rows.max(64) * cluster.tiles().0) };
        Plan { cluster, grid, blocks, per_sm, stages, shared, raster_group, early, late_trigger }
    }
}
