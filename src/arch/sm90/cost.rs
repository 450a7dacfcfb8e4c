//! Estimates a plan's time in a chain of dependent launches. It is the slowest of what the plan asks of each SM, of L2
//! and of memory, plus the serial work at both ends. group_cost.rs has most products with groups, but not a layer's.

use super::constants::Constants;
use super::kernels::{Family, Kernel, Variant};
use super::memory::streams_groups;
use super::mixed_cost::{FOR_MIXED, MixedConstants, MixedLoad};
use crate::arch::constants::slowest;
use crate::arch::plan::{BLOCK_OVERHEAD, Cluster, Plan};
use crate::arch::request::Request;
use crate::spec::formats::Format;
use crate::spec::params::product::StoreKind;
use crate::steps::shape::{Fusion, Runs, Shape};
use crate::types::Gpu;

pub(super) fn estimate(kernel: &Kernel, plan: &Plan, request: &Request, gpu: &Gpu, mut values: Option<&[f64]>) -> f64 {
    let (shape, c) =
        (&request.shape, if kernel.is_mixed() { FOR_MIXED } else { Constants::FITTED }.or_next(&mut values));
    let mixed = kernel.is_mixed().then(|| MixedLoad {
        tensor_slowdown: gpu.tensor_slowdown,
        kernel,
        plan,
        shape,
        constants: MixedConstants::FITTED.or_next(&mut values),
    });
    let load = Load::new(kernel, plan, request, gpu, mixed);
    load.microseconds(&c) + if shape.grouping.is_some() { c.group_power_per_mb * load.l2_mb() } else { 0.0 }
}

/// What a plan asks of a card.
struct Load<'a> {
    plan: &'a Plan,
    kernel: &'a Kernel,
    mixed: Option<MixedLoad<'a>>,
    request: &'a Request,
    gpu: &'a Gpu,
    /// Tiles, or shares of tiles: in all, and for the busiest block.
    tiles: f64,
    rounds: f64,
    k_blocks: f64,
}

impl<'a> Load<'a> {
    fn new(
        kernel: &'a Kernel,
        plan: &'a Plan,
        request: &'a Request,
        gpu: &'a Gpu,
        mixed: Option<MixedLoad<'a>>,
    ) -> Self {
        let height = kernel.rows * plan.cluster.tiles().0;
        let row_tiles = request.shape.row_tiles(height);
        let tiles = f64::from(request.shape.matrices())
            * row_tiles
            * f64::from(plan.grid.1 * plan.cluster.tiles().0 * plan.cluster.tiles().1 * plan.cluster.splits());
        let share = tiles / f64::from(plan.blocks);
        let rounds = match request.shape.grouping.map(|_| request.shape.most_row_tiles(height)) {
            None => share.ceil(),
            // The groups' sizes are a guess, and so is how full the last round is. But with few tiles in a group, their
            // number is nearly sure.
            Some(most @ ..=3.0) => (share + 0.4).min((share * most / row_tiles).ceil()).max(1.0),
            Some(_) => (share + 0.4).max(1.0),
        };
        let k_blocks = f64::from(request.shape.k_blocks().div_ceil(plan.cluster.splits()));
        Self { plan, kernel, mixed, request, gpu, tiles, rounds, k_blocks }
    }

    fn microseconds(&self, c: &Constants) -> f64 {
        let (shape, is_wide) = (&self.request.shape, self.kernel.is_wide());
        let ([batches, m, n], k) = ([shape.matrices(), shape.typical_rows(), shape.n].map(f64::from), shape.k_bytes());
        let output = m * n * shape.output.dtype.bytes() as f64;
        let weights = n * k * if self.rereads_weights() { 1.0 + c.reread } else { 1.0 };
        let memory = batches * (c.memory_read * (m * k + weights) + c.memory_write * output) / self.gpu.bandwidth
            * (1.0 + c.idle_memory * self.idle_share());
        let memory = memory + self.summed_rereads(c);
        let (change, per_kb) = if is_wide {
            (c.wide_tile_change, c.wide_tile_per_kb)
        } else {
            (c.narrow_tile_change, c.narrow_tile_per_kb)
        };
        let per_tile =
            change + 2.0 * self.tile_kilo_outputs() * store_effort(self.kernel, self.plan, shape, c) * per_kb;
        let busy_with = |per_sm: u32| {
            let sm = (self.k_blocks * self.step(c, per_sm) + self.rounds * per_tile) * self.live_share(c);
            let after_memory = self.ragged_end(c) + self.stragglers(c, per_sm);
            slowest([sm, c.l2_per_mb * self.l2_mb(), memory + after_memory])
        };
        let mut busy = busy_with(self.plan.per_sm);
        if self.may_oversubscribe() {
            busy += self.oversubscription_chance(c) * (busy_with(self.plan.per_sm + 1) - busy);
        }
        busy + self.ends(c)
            + self
                .mixed
                .as_ref()
                .map_or(0.0, |mixed| mixed.extras(self.rounds, self.k_blocks, self.may_oversubscribe()))
    }

    /// Blocks finish their groups' tiles at different times, and the last few cannot keep memory busy.
    fn ragged_end(&self, c: &Constants) -> f64 {
        let last_tile = c.ingest_per_kb * self.k_blocks * f64::from(self.kernel.columns) / 8.0;
        let spread = (last_tile + 4.0 * c.load_latency) / f64::from(self.plan.per_sm);
        if streams_groups(&self.request.shape) { spread } else { 0.0 }
    }

    /// The tiles of a partial sum drift apart, so some of what they share comes from memory again, most of all in pairs.
    fn summed_rereads(&self, c: &Constants) -> f64 {
        let loads = self.tiles * self.k_blocks * f64::from(self.plan.cluster.sharing_blocks());
        if self.is_summed() {
            c.summed_reread * loads * f64::from(self.kernel.stage_bytes()) / self.gpu.bandwidth
        } else {
            0.0
        }
    }

    /// Busy memory serves all SMs alike, so the one with most to load has the rest left when the others end.
    fn stragglers(&self, c: &Constants, per_sm: u32) -> f64 {
        let mean = self.tiles / f64::from(self.plan.blocks.min(self.gpu.sms));
        let most = self.rounds * f64::from(per_sm);
        let is_even = self.request.shape.grouping.is_some() || self.rereads_weights();
        if is_even { 0.0 } else { c.straggler_per_kb * (most - mean).max(0.0) * self.k_blocks * self.stage_kb() }
    }

    /// One K block of all the busiest SM's tiles.
    fn step(&self, c: &Constants, per_sm: u32) -> f64 {
        let [tensor, serial] = self.mixed.as_ref().map_or_else(
            || math(self.kernel, self.live_warpgroups(), self.plan.per_sm, self.gpu, c),
            |mixed| mixed.step(),
        );
        let (own, multicast) = self.fetched_kb();
        let ingest = c.ingest_per_kb * (own + c.multicast_ingest * multicast);
        let (stages, steps) = (f64::from(self.plan.stages.max(1)), self.rounds * self.k_blocks);
        let latency = if self.plan.grid.0 > 2 { c.shared_load_latency } else { c.load_latency };
        let refills = latency * (1.0 / stages - 1.0 / steps.max(stages));
        let [shared, own] = [self.rounds * f64::from(per_sm), self.rounds];
        slowest([shared * tensor, shared * ingest, own * serial, own * (refills + serial / stages)])
    }

    /// What no other work hides: the launch, the first loads, and the sum of a split.
    fn ends(&self, c: &Constants) -> f64 {
        let (plan, kernel) = (self.plan, self.kernel);
        let (is_wide, cost_if) = (kernel.is_wide(), |applies, cost| if applies { cost } else { 0.0 });
        let launch = if is_wide { c.wide_launch } else { c.narrow_launch }
            + c.launch_per_warp * f64::from(kernel.threads() / 32 * plan.per_sm);
        let set_up = cost_if(self.blocks_that_fit() <= plan.per_sm && !self.is_summed(), c.exposed_set_up)
            + cost_if(self.rounds * self.k_blocks > f64::from(plan.stages), c.first_refill);
        let early = f64::from(plan.early).min(self.k_blocks) * f64::from(plan.blocks * kernel.columns) * 128.0
            / self.gpu.bandwidth;
        let start = c.fill_per_kb * self.stage_kb() * f64::from(plan.per_sm) - c.head_start * early.min(1.0);
        let sm_outputs = self.tile_kilo_outputs() * f64::from(plan.per_sm);
        let cluster = match plan.cluster {
            Cluster::Alone => 0.0,
            Cluster::ShareWeights | Cluster::ShareTokens | Cluster::ShareEither => c.multicast_set_up,
            Cluster::Split(_) => {
                c.split_set_up
                    + c.split_per_kb * 4.0 * sm_outputs
                    + cost_if(!kernel.has(Variant::SplitDense), c.general_split)
                    + cost_if(plan.shared.scratch_offset == plan.shared.ring_offset, c.mailbox_overlay)
            }
        };
        launch + set_up + start + cluster
    }

    /// A group's last tile has dead rows, and takes less time.
    fn live_share(&self, c: &Constants) -> f64 {
        let (shape, rows) = (&self.request.shape, self.kernel.rows);
        if shape.grouping.is_none() || !self.kernel.is_wide() {
            return 1.0;
        }
        let dead = 1.0 - shape.row_tiles(64) / (shape.row_tiles(rows) * self.live_warpgroups());
        let saving = match (self.kernel.warpgroups(), self.kernel.columns) {
            (3, _) => c.third_warpgroup_saving,
            (2, 256) => 1.0, // the tile is halved
            _ => 0.0,        // a warpgroup takes as long alone
        };
        c.grouped_step * (1.0 - dead * saving)
    }

    /// In the busiest tile.
    fn live_warpgroups(&self) -> f64 {
        let all = f64::from(self.kernel.warpgroups());
        let skips_dead_rows = self.kernel.is_wide() && self.plan.cluster.splits() == 1;
        if skips_dead_rows { all.min(self.request.shape.row_tiles(64)) } else { all }
    }

    /// Of one stage: what a block fetches for itself alone, and what it gets by multicast.
    fn fetched_kb(&self) -> (f64, f64) {
        let tokens = f64::from(self.kernel.rows.min(
            self.request.shape.typical_rows().max(self.kernel.boxes(self.plan, &self.request.shape)[0].short_rows),
        )) / 8.0
            * f64::from(
                self.kernel.format.token_blocks()
                    << u32::from(matches!(self.request.shape.fusion, Fusion::Quantizer { .. })),
            );
        let weights = f64::from(self.kernel.columns.min(self.request.shape.n)) / 8.0;
        match self.plan.cluster {
            Cluster::ShareWeights => (tokens, weights),
            Cluster::ShareEither => {
                let stacked = (self.request.shape.row_tiles(self.kernel.rows) - 1.0).min(1.0);
                let shared = stacked * weights + (1.0 - stacked) * tokens;
                (tokens + weights - shared, shared)
            }
            Cluster::ShareTokens => (weights, tokens),
            _ => (tokens + weights, 0.0),
        }
    }

    fn l2_mb(&self) -> f64 {
        let (own, multicast) = self.fetched_kb();
        self.tiles * self.k_blocks * (own + multicast / 2.0) / 1e3
    }

    /// Whether blocks of different clusters stream the same weights.
    fn rereads_weights(&self) -> bool {
        self.request.shape.grouping.is_none() && self.plan.grid.0 > 1
    }

    fn oversubscription_chance(&self, c: &Constants) -> f64 {
        let (plan, size) = (self.plan, self.plan.cluster.size());
        // Blocks that find no room at first go to whichever SMs finish soonest.
        let leaves_too_little = 2 * plan.blocks > self.blocks_that_fit() * self.gpu.sms;
        let is_crowded = plan.per_sm > 1 && (self.rounds > 1.0 || !plan.late_trigger || leaves_too_little);
        let of_clusters = match size {
            ..=2 => 0.0,
            _ if size.is_multiple_of(2) => c.cluster_oversubscription,
            _ => c.odd_cluster_factor * c.cluster_oversubscription,
        };
        let of_rounds = if self.rounds > 1.0 { c.repeated_oversubscription } else { 0.0 };
        let chance =
            c.oversubscription + of_clusters + of_rounds + if is_crowded { c.crowded_oversubscription } else { 0.0 };
        chance.min(1.0)
    }

    /// Then the kernel after it is small, and needs no room to set up.
    fn is_summed(&self) -> bool {
        matches!(self.request.shape.runs, Some(Runs::Summed { .. }))
    }

    fn idle_share(&self) -> f64 {
        1.0 - f64::from(self.plan.blocks.min(self.gpu.sms)) / f64::from(self.gpu.sms)
    }

    fn may_oversubscribe(&self) -> bool {
        self.blocks_that_fit() > self.plan.per_sm && self.plan.blocks > self.gpu.sms / 2
    }

    fn blocks_that_fit(&self) -> u32 {
        ((self.gpu.shared_bytes + BLOCK_OVERHEAD) / (self.plan.shared.bytes + BLOCK_OVERHEAD)).min(self.kernel.resident)
    }

    fn stage_kb(&self) -> f64 {
        f64::from(self.kernel.stage_bytes()) / 1024.0
    }

    fn tile_kilo_outputs(&self) -> f64 {
        f64::from(self.kernel.rows * self.kernel.columns) / 1024.0
    }
}

/// Against the stores of plain output.
pub(super) fn store_effort(kernel: &Kernel, plan: &Plan, shape: &Shape, c: &Constants) -> f64 {
    let output = &shape.output;
    let bytes = output.dtype.bytes() as u32;
    match kernel.store_kind(plan, shape) {
        _ if kernel.family == Family::WideGated => c.gated_store,
        StoreKind::Overlapped if kernel.format == Format::SixteenBit => c.sixteen_bit_store,
        StoreKind::Overlapped if kernel.pieces() > 1 => c.second_piece_store,
        StoreKind::Overlapped => 1.0,
        StoreKind::Staged => {
            let unstaged = 1.0 - f64::from(plan.shared.slab_bytes) / f64::from(16 * kernel.columns * bytes);
            let alone = if kernel.warpgroups() * plan.per_sm == 1 { c.lone_warpgroup } else { 1.0 };
            f64::from(bytes) * (c.staged_store + c.cramped_store * unstaged.max(0.0)) * alone
        }
        StoreKind::ByQuads if output.is_plain() || kernel.adds_early(plan, shape) => 1.0,
        StoreKind::ByQuads => 8.0 / f64::from(plan.cluster.splits()),
    }
}

/// What one K block of a tile takes of the tensor cores, and of a warpgroup's time.
pub(super) fn math(kernel: &Kernel, live_warpgroups: f64, per_sm: u32, gpu: &Gpu, c: &Constants) -> [f64; 2] {
    let parts = f64::from(kernel.format.parts());
    let pieces = if parts == 0.0 { 1.0 } else { f64::from(kernel.pieces()) };
    let width = f64::from(kernel.mma_width() * kernel.pieces()) / pieces;
    // Narrow wgmmas wait for shared memory, not for the tensor cores.
    let mma = c.tensor_clock * (2.0 * width * gpu.tensor_slowdown).max(64.0 + width) / 1e3;
    let scaling = match kernel.format.weight_rows() {
        1 if kernel.mma_width() > 128 => parts * (c.late_row_scaling * mma + c.scale_run),
        1 => parts * (c.row_scaling * mma + c.scale_run),
        _ => parts * c.scale_run * f64::from(kernel.scale_runs()) / pieces,
    };
    let runs = live_warpgroups * pieces;
    let is_lone = parts > 0.0 && kernel.warpgroups() * per_sm == 1;
    let tensor = runs * (mma + scaling) * if is_lone { c.lone_warpgroup } else { 1.0 };
    let (latency, promotion) = match kernel.family {
        _ if parts == 0.0 => (c.sixteen_bit_latency, 0.0),
        Family::Wide | Family::WideGated => (c.wide_latency, c.wide_promotion),
        _ => (c.narrow_latency, c.narrow_promotion),
    };
    let waits = if kernel.is_wide() { parts.max(1.0) } else { 1.0 };
    [tensor, pieces * (mma + waits * latency + parts * promotion * width)]
}
