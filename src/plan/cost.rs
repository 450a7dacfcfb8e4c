//! Estimates a plan's time in a chain of dependent launches. It is the slowest of what the plan asks of each SM, of L2
//! and of memory, plus the serial work at both ends. tools/tune.rs fits the constants to measured times.

use super::candidates::{BLOCK_OVERHEAD, streams_groups};
use super::fed_cost::FedLoad;
use super::{Cluster, Plan, Request};
use crate::catalog::format::Format;
use crate::catalog::kernel::{Family, Kernel};
use crate::catalog::params::StoreKind;
use crate::problem::Fusion;
use crate::types::Gpu;

macro_rules! constants {
    ($($(#[$doc:meta])* $name:ident = $value:expr,)*) => {
        /// Times are in microseconds, sizes in KB, and tensor-core work in thousands of clocks.
        pub(super) struct Constants { $($(#[$doc])* $name: f64,)* }

        pub(super) const FITTED: Constants = Constants { $($name: $value,)* };

        #[cfg(feature = "tuning")]
        impl Constants {
            pub fn named_values(&self) -> Vec<(&'static str, f64)> {
                vec![$((stringify!($name), self.$name)),*]
            }

            pub fn from_values(values: &[f64]) -> Self {
                let mut values = values.iter().copied();
                Self { $($name: values.next().unwrap_or($value),)* }
            }
        }
    };
}

constants! {
    narrow_launch = 0.443,
    wide_launch = 0.481,
    launch_per_warp = 0.0114,
    /// Added when the next kernel cannot set up beside this one.
    exposed_set_up = 0.505,
    /// Where it can, the chance that its blocks land unevenly: after an early trigger, or a late one; more for each share of
    /// the places that are idle, in clusters, and with several blocks on each SM.
    pile_up = 0.0639,
    late_pile_up = 0.077,
    idle_pile_up = 0.198,
    cluster_pile_up = 0.0462,
    crowded_pile_up = 0.947,
    /// Saved for each microsecond of weights that are asked for early.
    head_start = 0.445,
    fill_per_kb = 0.0286,
    /// Added when the ring cannot hold all of a block's loads.
    first_refill = 0.129,
    tensor_clock = 0.516,
    /// The factor on that where an SM has no second warpgroup.
    lone_warpgroup = 1.52,
    scale_run = 0.00349,
    /// What a scale for each column adds to the tensor cores' time.
    row_scaling = 0.474,
    /// The same where the registers cannot hold its products with the tokens' scales.
    late_row_scaling = 0.753,
    narrow_latency = 0.0502,
    narrow_promotion = 0.00176,
    wide_latency = 0.0614,
    wide_promotion = 7.73e-5,
    halves_latency = 0.0739,
    shared_memory_per_kb = 0.00102,
    ingest_per_kb = 0.00906,
    /// The cost to an SM of a byte that it gets by multicast, against a plain one.
    multicast_ingest = 1.06,
    load_latency = 1.59,
    l2_per_mb = 0.0677,
    /// Time over that at nominal bandwidth.
    memory_read = 0.921,
    memory_write = 1.24,
    /// The share that this grows by for each share of idle SMs.
    idle_memory = 0.827,
    /// For each KB that the busiest SM loads beyond the mean.
    straggler_per_kb = 0.01,
    /// The share of the weights' reading that is added when several rows of tiles wait for them.
    reread = 0.773,
    tile_change = 0.296,
    narrow_tile_per_kb = 0.0716,
    wide_tile_per_kb = 0.0282,
    /// Against the stores of a wide E4M3 tile in one piece, with plain output.
    second_piece_store = 0.644,
    halves_store = 0.277,
    staged_store = 0.52,
    /// Added to the last for the share of a tile that its staging cannot hold.
    cramped_store = 0.692,
    multicast_set_up = 0.72,
    split_set_up = 0.177,
    split_per_kb = 0.0491,
    mailbox_overlay = 0.199,
}

/// The fed kernels compete only with each other, and the constants in fed_cost.rs are fitted beside these.
const FOR_FED: Constants = Constants {
    narrow_launch: 0.427,
    launch_per_warp: 0.0,
    exposed_set_up: 0.502,
    pile_up: 0.06,
    late_pile_up: 0.0,
    idle_pile_up: 0.0,
    cluster_pile_up: 0.0,
    crowded_pile_up: 0.0,
    head_start: 0.342,
    fill_per_kb: 0.0577,
    first_refill: 0.0,
    ingest_per_kb: 0.00871,
    load_latency: 1.68,
    l2_per_mb: 0.0548,
    memory_read: 1.19,
    memory_write: 0.25,
    idle_memory: 0.0,
    straggler_per_kb: 0.0,
    reread: 0.0,
    tile_change: 0.43,
    narrow_tile_per_kb: 0.00908,
    split_set_up: 0.265,
    split_per_kb: 0.048,
    mailbox_overlay: 0.0321,
    ..FITTED
};

/// At the power limit, which long runs of any product reach and the fitted bursts do not, traffic from L2 costs clock
/// rate: this many microseconds for each MB.
const POWER_PER_MB: f64 = 0.008;

/// The time that the planner goes by.
pub(super) fn sustained(plan: &Plan, request: &Request, gpu: &Gpu) -> f64 {
    let load = Load::new(plan, request, gpu);
    // A group's tiles drift apart, so more of what they share comes from memory again.
    let traffic = load.l2_mb() * if request.shape.grouping.is_some() { 2.0 } else { 1.0 };
    load.microseconds(if plan.kernel().is_fed() { &FOR_FED } else { &FITTED }) + POWER_PER_MB * traffic
}

/// What a plan asks of a card.
pub(super) struct Load<'a> {
    plan: &'a Plan,
    kernel: &'static Kernel,
    request: &'a Request,
    gpu: &'a Gpu,
    /// Tiles, or shares of tiles: in all, and for the busiest block.
    tiles: f64,
    rounds: f64,
    k_blocks: f64,
}

impl<'a> Load<'a> {
    pub fn new(plan: &'a Plan, request: &'a Request, gpu: &'a Gpu) -> Self {
        let height = plan.kernel().rows * plan.cluster.tiles().0;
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
        Self { plan, kernel: plan.kernel(), request, gpu, tiles, rounds, k_blocks }
    }

    pub fn microseconds(&self, c: &Constants) -> f64 {
        let (shape, is_wide) = (&self.request.shape, self.kernel.family == Family::Wide);
        let ([batches, m, n], k) = ([shape.matrices(), shape.typical_rows(), shape.n].map(f64::from), shape.k_bytes());
        let output = m * n * shape.output.dtype.bytes() as f64;
        let weights = n * k * if self.rereads_weights() { 1.0 + c.reread } else { 1.0 };
        let memory = batches * (c.memory_read * (m * k + weights) + c.memory_write * output) / self.gpu.bandwidth
            * (1.0 + c.idle_memory * self.idle_share());
        let per_tile = c.tile_change
            + 2.0
                * self.tile_kilo_outputs()
                * self.store_effort(c)
                * if is_wide { c.wide_tile_per_kb } else { c.narrow_tile_per_kb };
        let busy_with = |per_sm: u32| {
            let sm = self.k_blocks * self.step(c, per_sm) + self.rounds * per_tile;
            slowest([sm, c.l2_per_mb * self.l2_mb(), memory + self.ragged_end(c) + self.stragglers(c, per_sm)])
        };
        let mut busy = busy_with(self.plan.per_sm);
        if self.may_pile_up() {
            busy += self.pile_up_chance(c) * (busy_with(self.plan.per_sm + 1) - busy);
        }
        busy + self.ends(c) + self.fed().map_or(0.0, |fed| fed.extras(self.rounds, self.k_blocks, self.may_pile_up()))
    }

    fn fed(&self) -> Option<FedLoad<'_>> {
        self.kernel.is_fed().then_some(FedLoad { plan: self.plan, shape: &self.request.shape })
    }

    /// Against the stores that were fitted, which are those of plain output.
    fn store_effort(&self, c: &Constants) -> f64 {
        let (kernel, output) = (self.kernel, &self.request.shape.output);
        let bytes = output.dtype.bytes() as u32;
        match self.plan.store_kind(&self.request.shape) {
            StoreKind::Overlapped if kernel.format == Format::Halves => c.halves_store,
            StoreKind::Overlapped if kernel.pieces() > 1 => c.second_piece_store,
            StoreKind::Overlapped => 1.0,
            StoreKind::Staged => {
                let unstaged = 1.0 - f64::from(self.plan.shared.slab_bytes) / f64::from(16 * kernel.columns * bytes);
                f64::from(bytes) * (c.staged_store + c.cramped_store * unstaged.max(0.0))
            }
            StoreKind::ByQuads if output.is_plain() => 1.0,
            StoreKind::ByQuads => 8.0 / f64::from(self.plan.cluster.splits()),
        }
    }

    /// Blocks finish their groups' tiles at different times, and the last few cannot keep memory busy.
    fn ragged_end(&self, c: &Constants) -> f64 {
        let last_tile = c.ingest_per_kb * self.k_blocks * f64::from(self.kernel.columns) / 8.0;
        let spread = (last_tile + 4.0 * c.load_latency) / f64::from(self.plan.per_sm);
        if streams_groups(&self.request.shape) { spread } else { 0.0 }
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
        let [tensor, shared_memory, serial] = self.fed().map_or_else(|| self.math(c), |fed| fed.step());
        let (own, multicast) = self.fetched_kb();
        let ingest = c.ingest_per_kb * (own + c.multicast_ingest * multicast);
        let (stages, steps) = (f64::from(self.plan.stages.max(1)), self.rounds * self.k_blocks);
        let refills = c.load_latency * (1.0 / stages - 1.0 / steps.max(stages));
        let [shared, own] = [self.rounds * f64::from(per_sm), self.rounds];
        slowest([
            shared * tensor,
            shared * shared_memory,
            shared * ingest,
            own * serial,
            own * (refills + serial / stages),
        ])
    }

    /// What one K block of a tile takes of the tensor cores, of shared memory, and of a warpgroup's time.
    fn math(&self, c: &Constants) -> [f64; 3] {
        let kernel = self.kernel;
        let parts = f64::from(kernel.format.parts());
        let pieces = if parts == 0.0 { 1.0 } else { f64::from(kernel.pieces()) };
        let width = f64::from(kernel.mma_width() * kernel.pieces()) / pieces;
        // Narrow wgmmas wait for shared memory, not for the tensor cores.
        let mma = c.tensor_clock * (2.0 * width).max(64.0 + width) / 1e3;
        let scaling = match kernel.format.weight_rows() {
            1 if kernel.mma_width() > 128 => parts * (c.late_row_scaling * mma + c.scale_run),
            1 => parts * (c.row_scaling * mma + c.scale_run),
            _ => parts * c.scale_run * f64::from(kernel.scale_runs()) / pieces,
        };
        let runs = self.live_warpgroups() * pieces;
        let is_lone = parts > 0.0 && kernel.warpgroups() * self.plan.per_sm == 1;
        let tensor = runs * (mma + scaling) * if is_lone { c.lone_warpgroup } else { 1.0 };
        let shared_memory = c.shared_memory_per_kb * (runs * (64.0 + width) / 8.0 + self.stage_kb());
        let (latency, promotion) = match kernel.family {
            _ if parts == 0.0 => (c.halves_latency, 0.0),
            Family::Wide => (c.wide_latency, c.wide_promotion),
            _ => (c.narrow_latency, c.narrow_promotion),
        };
        let waits = if kernel.family == Family::Wide { parts.max(1.0) } else { 1.0 };
        [tensor, shared_memory, pieces * (mma + waits * latency + parts * promotion * width)]
    }

    /// What no other work hides: the launch, the first loads, and the sum of a split.
    fn ends(&self, c: &Constants) -> f64 {
        let (plan, kernel) = (self.plan, self.kernel);
        let (is_wide, cost_if) = (kernel.family == Family::Wide, |applies, cost| if applies { cost } else { 0.0 });
        let launch = if is_wide { c.wide_launch } else { c.narrow_launch }
            + c.launch_per_warp * f64::from(kernel.threads() / 32 * plan.per_sm);
        let set_up = cost_if(self.blocks_that_fit() <= plan.per_sm, c.exposed_set_up)
            + cost_if(self.rounds * self.k_blocks > f64::from(plan.stages), c.first_refill);
        let early = f64::from(plan.early).min(self.k_blocks) * f64::from(plan.blocks * kernel.columns) * 128.0
            / self.gpu.bandwidth;
        let start = c.fill_per_kb * self.stage_kb() * f64::from(plan.per_sm) - c.head_start * early.min(1.0);
        let sm_outputs = self.tile_kilo_outputs() * f64::from(plan.per_sm);
        let cluster = match plan.cluster {
            Cluster::Alone => 0.0,
            Cluster::ShareWeights | Cluster::ShareTokens | Cluster::ShareEither => c.multicast_set_up,
            Cluster::Split(_) => {
                let overlay =
                    if plan.shared.scratch_offset == plan.shared.ring_offset { c.mailbox_overlay } else { 0.0 };
                c.split_set_up + c.split_per_kb * 4.0 * sm_outputs + overlay
            }
        };
        launch + set_up + start + cluster
    }

    /// In the busiest tile.
    fn live_warpgroups(&self) -> f64 {
        let all = f64::from(self.kernel.warpgroups());
        let skips_dead_rows = self.kernel.family == Family::Wide && self.plan.cluster.splits() == 1;
        if skips_dead_rows { all.min(self.request.shape.row_tiles(64)) } else { all }
    }

    /// Of one stage: what a block fetches for itself alone, and what it gets by multicast.
    fn fetched_kb(&self) -> (f64, f64) {
        let tokens = f64::from(
            self.kernel
                .rows
                .min(self.request.shape.typical_rows().max(self.plan.boxes(&self.request.shape)[0].short_rows)),
        ) / 8.0
            * f64::from(self.kernel.format.token_blocks() << u32::from(self.request.shape.fusion == Fusion::Quantiser));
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

    fn pile_up_chance(&self, c: &Constants) -> f64 {
        let plan = self.plan;
        let idle_places = 1.0 - f64::from(plan.blocks) / f64::from(plan.per_sm * self.gpu.sms);
        let chance = if plan.late_trigger { c.late_pile_up } else { c.pile_up }
            + c.idle_pile_up * idle_places
            + c.cluster_pile_up * f64::from(u8::from(plan.cluster.size() > 2))
            + c.crowded_pile_up * f64::from(u8::from(plan.per_sm > 1));
        chance.min(1.0)
    }

    fn idle_share(&self) -> f64 {
        1.0 - f64::from(self.plan.blocks.min(self.gpu.sms)) / f64::from(self.gpu.sms)
    }

    fn may_pile_up(&self) -> bool {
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

/// A little more than the largest: limits that are close get in each other's way.
pub(super) fn slowest<const N: usize>(times: [f64; N]) -> f64 {
    times.iter().map(|time| time.powi(8)).sum::<f64>().sqrt().sqrt().sqrt()
}
