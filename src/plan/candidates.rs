//! Every way to launch a product that fits the card.

use super::spec::Spec;
use super::{Cluster, Plan, Request, portable};
use crate::catalog::format::FP4_128;
use crate::catalog::kernel::{Family, KERNELS, Kernel, MOST_QUANTISED_ROWS};
use crate::catalog::memory::{MAX_STAGES, SharedLayout};
use crate::problem::{Fusion, GemmShape, Obstacle};
use crate::types::{Gpu, MAX_CLUSTER};

/// The shared memory that the system takes for each block.
pub(super) const BLOCK_OVERHEAD: u32 = 1024;
/// Token rows whose tiles run together, so that they find each other's weights in L2.
const RASTER_ROWS: u32 = 2048;
/// What one operand can count on keeping in L2, whose two halves each hold a copy of what all SMs read.
pub(super) const L2_SHARE_BYTES: u64 = 16 << 20;

/// For each of that many blocks on one SM.
pub(super) fn shared_room(gpu: &Gpu, blocks_per_sm: u32) -> u32 {
    (gpu.shared_bytes + BLOCK_OVERHEAD) / blocks_per_sm - BLOCK_OVERHEAD
}

/// Then it is better to walk whole rows of tiles, and so read each token once.
pub(super) fn weights_stay_in_l2(shape: &GemmShape) -> bool {
    shape.grouping.is_none() && shape.m > shape.n && f64::from(shape.n) * shape.k_bytes() <= L2_SHARE_BYTES as f64
}

pub(super) fn for_each(request: &Request, gpu: &Gpu, spec: &Spec, mut visit: impl FnMut(Plan)) {
    let shape = &request.shape;
    let shared = [Cluster::Alone, Cluster::ShareWeights, Cluster::ShareTokens, Cluster::ShareEither];
    for (kernel_index, kernel) in KERNELS.iter().enumerate() {
        let eligible = spec.kernel.map_or_else(|| is_worth_trying(kernel, shape, gpu), |forced| forced == kernel_index);
        if eligible && can_run(kernel, request, gpu) {
            for cluster in shared.into_iter().chain((2..=MAX_CLUSTER).map(Cluster::Split)) {
                if spec.allows(cluster) && can_cooperate(kernel, cluster, request) && can_load(kernel, cluster, shape) {
                    Arrangement::new(kernel_index, cluster, request, gpu, spec).for_each(&mut visit);
                }
            }
        }
    }
}

pub(super) fn can_run(kernel: &Kernel, request: &Request, gpu: &Gpu) -> bool {
    let shape = &request.shape;
    if kernel.format != shape.format || !does_the_job(kernel, shape) {
        return false;
    }
    if kernel.family == Family::Portable {
        return portable::can_run(kernel, request);
    }
    gpu.is_hopper()
        && (!request.batch_invariant || has_the_usual_bits(kernel))
        && obstacle(kernel, shape).is_none()
        && !(shape.output.signals && kernel.family == Family::Narrow)
}

pub(super) fn does_the_job(kernel: &Kernel, shape: &GemmShape) -> bool {
    match shape.fusion {
        Fusion::None => kernel.family != Family::Gated && !kernel.rounds_tokens(),
        Fusion::Quantiser => {
            kernel.rounds_tokens() || (kernel.family == Family::Mixed && kernel.rows <= MOST_QUANTISED_ROWS)
        }
        Fusion::Gating { quantises, .. } => kernel.family == Family::Gated && (!quantises || kernel.rows <= 32),
    }
}

pub(super) fn obstacle(kernel: &Kernel, shape: &GemmShape) -> Option<Obstacle> {
    shape.obstacle.filter(|_| kernel.family != Family::Portable).or(shape.mixed_obstacle.filter(|_| kernel.is_mixed()))
}

/// With FP4, the order within a block shows in the bits, and so does which rows take the exact route together.
fn has_the_usual_bits(kernel: &Kernel) -> bool {
    kernel.format != FP4_128 || (!kernel.reorders() && (kernel.family != Family::Mixed || kernel.columns == 128))
}

fn is_worth_trying(kernel: &Kernel, shape: &GemmShape, gpu: &Gpu) -> bool {
    if kernel.family == Family::Portable {
        return !gpu.is_hopper() || shape.obstacle.is_some() || shape.format.is_gguf();
    }
    let needs_mixed = shape.format.is_fp4() || shape.fusion != Fusion::None;
    // The lowest tile is slower than the next as soon as it takes two rows of them.
    let is_too_low = kernel.family == Family::Narrow && kernel.rows == 8 && shape.m > 8;
    kernel.is_mixed() == needs_mixed && !is_too_low && suits_the_groups(kernel, shape)
}

/// Groups of so few rows only stream their weights, which many small blocks do best.
pub(super) fn streams_groups(shape: &GemmShape) -> bool {
    shape.grouping.is_some() && shape.typical_rows() <= 32 && !shape.output.signals && !shape.transposed[0]
}

/// One group with far more rows than expected would read its weights too often in a very low tile.
fn suits_the_groups(kernel: &Kernel, shape: &GemmShape) -> bool {
    let is_high_enough = shape.grouping.is_none() || kernel.rows >= shape.m.min(32);
    is_high_enough && !(streams_groups(shape) && kernel.family == Family::Wide)
}

/// By TMA, a transposed operand comes in chunks of 64 rows.
fn can_load(kernel: &Kernel, cluster: Cluster, shape: &GemmShape) -> bool {
    cluster
        .box_rows(kernel)
        .into_iter()
        .zip(shape.transposed)
        .all(|(rows, transposed)| !transposed || kernel.family == Family::Portable || rows.is_multiple_of(64))
}

fn can_cooperate(kernel: &Kernel, cluster: Cluster, request: &Request) -> bool {
    match cluster {
        Cluster::Alone => true,
        _ if cluster.size() > request.largest_cluster => false,
        Cluster::ShareWeights | Cluster::ShareTokens | Cluster::ShareEither => {
            kernel.family == Family::Wide && (cluster == Cluster::ShareEither) == request.shape.grouping.is_some()
        }
        Cluster::Split(splits) => {
            let least_k_blocks = if kernel.family == Family::Wide { 2 * splits } else { splits };
            let can_split = match kernel.family {
                _ if !kernel.may_split() => false,
                Family::Gated => splits.is_power_of_two() && kernel.rows <= 32,
                _ => request.shape.grouping.is_none() && request.shape.runs.is_none(),
            };
            can_split && request.may_split_k && request.shape.k_blocks() >= least_k_blocks
        }
    }
}

/// The candidates with one kernel and one kind of cluster. They differ in how they share an SM.
struct Arrangement<'a> {
    kernel_index: usize,
    cluster: Cluster,
    grid: (u32, u32),
    request: &'a Request,
    gpu: &'a Gpu,
    spec: &'a Spec,
}

impl<'a> Arrangement<'a> {
    fn new(kernel_index: usize, cluster: Cluster, request: &'a Request, gpu: &'a Gpu, spec: &'a Spec) -> Self {
        let (kernel, (down, across)) = (&KERNELS[kernel_index], cluster.tiles());
        let grid = (
            request.shape.row_tiles(kernel.rows * down).round() as u32,
            request.shape.n.div_ceil(kernel.columns * across),
        );
        Self { kernel_index, cluster, grid, request, gpu, spec }
    }

    fn kernel(&self) -> &'static Kernel {
        &KERNELS[self.kernel_index]
    }

    fn for_each(&self, visit: &mut impl FnMut(Plan)) {
        let shape = &self.request.shape;
        // With groups, every one may end in a tile of its own, and a raster group may be higher than the group.
        let spare_rows = shape.grouping.map_or(0, |grouping| 2 * u64::from(grouping.groups) + 64);
        let least_height = if shape.grouping.is_some() { self.kernel().rows.min(64) } else { self.kernel().rows };
        let rows = u64::from(shape.m.div_ceil(least_height * self.cluster.tiles().0));
        let most_work = (u64::from(shape.batches) * rows + spare_rows).saturating_mul(self.grid.1.into());
        let work = u64::from(shape.matrices()) * u64::from(self.grid.0) * u64::from(self.grid.1);
        let work = if self.cluster == Cluster::ShareEither { work.div_ceil(2) } else { work };
        let (Ok(_), Ok(work)) = (i32::try_from(most_work), i32::try_from(work).map(i32::cast_unsigned)) else { return };
        let size = self.cluster.size();
        let side_by_side = self.gpu.clusters[size as usize].min(self.request.sms / size);
        // More blocks than the budget would spread over SMs outside it.
        let most_per_sm = if self.request.sms < self.gpu.sms { 1 } else { self.kernel().resident };
        for per_sm in 1..=most_per_sm {
            let capacity = side_by_side * per_sm;
            let is_needed = work > capacity - side_by_side;
            // The mailbox of a split is used once, except in a gated kernel.
            let may_repeat = self.cluster.splits() == 1 || self.kernel().family == Family::Gated;
            let fits = capacity > 0 && (may_repeat || work <= capacity);
            if fits && is_needed && self.spec.per_sm.is_none_or(|wanted| wanted == per_sm) {
                // Equal shares finish together, and leave spare SMs to the next kernel.
                let rounds = work.div_ceil(capacity);
                // Groups get the whole card, whatever is expected of them. A portable kernel's tiles are not equal.
                let clusters = match (shape.grouping, self.kernel().family) {
                    (Some(_), _) => capacity,
                    (None, Family::Portable) => capacity.min(work),
                    (None, _) => work.div_ceil(rounds),
                };
                self.for_each_depth(clusters * size, per_sm, rounds, visit);
            }
        }
    }

    fn for_each_depth(&self, blocks: u32, per_sm: u32, rounds: u32, visit: &mut impl FnMut(Plan)) {
        let (kernel, splits) = (self.kernel(), self.cluster.splits());
        if kernel.family == Family::Portable {
            if let Some(stages) = portable::stages(kernel, &self.request.shape, self.gpu, per_sm, self.spec.stages) {
                visit(self.plan(blocks, per_sm, stages, portable::shared_layout(kernel, &self.request.shape, stages)));
            }
            return;
        }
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
            let stages = self.spec.stages.or_else(deepest).filter(fits);
            if let Some(depth) = stages.filter(|_| stages != previous) {
                // FP32 staging takes what is left, without keeping out a block that would fit.
                let sharing = (blocks_per_sm..=most_resident).rfind(|&count| fits_in(depth, count));
                visit(self.plan(blocks, per_sm, depth, layout(depth, sharing.unwrap_or(blocks_per_sm))));
            }
            previous = stages;
        }
    }

    /// The loads of a deeper ring only queue up in front of others: those of other SMs, or of a long stream's producers.
    fn most_useful_stages(&self, steps: u32) -> u32 {
        match self.kernel().family {
            Family::Wide => 8,
            Family::Narrow => 10,
            _ if steps > 40 => 8,
            _ => MAX_STAGES,
        }
    }

    /// Memory idles for a microsecond between two kernels. Weights asked for early fill that gap, but any more only
    /// slow the prior kernel down, since L2 is hardly quicker than memory.
    fn head_start(&self, blocks: u32, per_sm: u32, stages: u32) -> (u32, bool) {
        let (request, shape) = (self.request, &self.request.shape);
        let microseconds = |rows: f64, k_bytes: f64| rows * k_bytes / self.gpu.bandwidth;
        let all_weights = microseconds(f64::from(shape.batches) * f64::from(shape.n), shape.k_bytes());
        let one_k_block = microseconds(f64::from(blocks * self.kernel().columns), 128.0);
        let is_short = all_weights < 4.0;
        if shape.is_written_early && self.cluster == Cluster::Alone {
            (stages, false)
        } else if self.kernel().family == Family::Gated {
            // The second product then asks for its weights as these run out.
            (0, true)
        } else if !request.dependent_launch || self.grid.0 > 2 || shape.grouping.is_some() || shape.runs.is_some() {
            (0, false)
        } else if all_weights < 1.3 {
            // More prefetches would hold up the real loads where there is no prior kernel to wait for.
            (if request.constant_weights { stages } else { 3 }, false)
        } else if per_sm > 1 && is_short && request.constant_weights {
            (stages, false)
        } else if self.grid.0 == 1 && (per_sm == 1 || is_short) {
            let gap = if self.kernel().family == Family::Narrow && self.kernel().columns == 64 { 1.05 } else { 0.7 };
            (((gap / one_k_block) as u32).min(MAX_STAGES), true)
        } else {
            (0, false)
        }
    }

    fn plan(&self, blocks: u32, per_sm: u32, stages: u32, shared: SharedLayout) -> Plan {
        let (kernel, shape) = (self.kernel(), &self.request.shape);
        let (raster_group, (early, late_trigger)) = if kernel.family == Family::Portable {
            (
                portable::raster_group(kernel, self.gpu),
                portable::head_start(kernel, self.request, per_sm, self.spec.early),
            )
        } else {
            let (early, late_trigger) = self.head_start(blocks, per_sm, stages);
            let early = self.spec.early.filter(|_| shape.grouping.is_none()).unwrap_or(early);
            let rows = kernel.rows.max(64) * self.cluster.tiles().0;
            (if weights_stay_in_l2(shape) { 1 } else { RASTER_ROWS / rows }, (early, late_trigger))
        };
        let raster_group = self.spec.raster_group.unwrap_or(raster_group);
        Plan {
            kernel_index: self.kernel_index,
            cluster: self.cluster,
            grid: self.grid,
            blocks,
            per_sm,
            stages,
            shared,
            raster_group: if self.request.shape.grouping.is_some() {
                raster_group.next_multiple_of(self.cluster.sharing_blocks())
            } else {
                raster_group.min(self.grid.0)
            },
            early,
            late_trigger: self.spec.late_trigger.map_or(late_trigger, |late| late == 1),
            microseconds: 0.0,
        }
    }
}
