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
    narrow_launch = 0.427,
    wide_launch = 0.302,
    /// Added when the next kernel cannot set up beside this one.
    exposed_set_up = 0.502,
    /// The share of an SM's time that is lost when the next kernel's blocks can pile up on idle SMs.
    uneven_placement = 0.0623,
    /// The same after a late trigger, when some SMs are free already.
    uneven_late_placement = 0.0055,
    /// Saved for each microsecond of weights that are asked for early.
    head_start = 0.342,
    tensor_clock = 0.548,
    tensor_bubble = 0.000636,
    scale_run = 0.00369,
    narrow_latency = 0.073,
    narrow_promotion = 0.00135,
    wide_latency = 0.104,
    wide_promotion = 6.41e-6,
    shared_memory_per_kb = 0.00391,
    ingest_per_kb = 0.00871,
    /// The cost to an SM of a byte that it gets by multicast, against a plain one.
    multicast_ingest = 1.09,
    load_latency = 1.68,
    l2_per_mb = 0.0548,
    /// Time over that at nominal bandwidth.
    memory_read = 1.19,
    memory_write = 0.25,
    /// Loads beyond what keeps memory busy only queue up before the first ones.
    queueing_per_mb = 7.81e-5,
    fill_per_kb = 0.0577,
    tile_change = 0.43,
    narrow_tile_per_kb = 0.00908,
    wide_tile_per_kb = 0.0137,
    last_store_per_kb = 0.00248,
    multicast_set_up = 0.204,
    split_set_up = 0.265,
    split_per_block = 0.000311,
    split_per_kb = 0.048,
    mailbox_overlay = 0.0321,
    /// The share of idle warpgroups' time that other tiles of the same block win back.
    idle_recovered = 0.0733,
}

/// At the power limit, which long runs of any product reach and the fitted bursts do not, traffic from L2 costs clock
/// rate: this many microseconds for each MB.
const POWER_PER_MB: f64 = 0.008;

/// The constants were fitted to E4M3, and miss what it costs when two rows of tiles stream the same 16-bit weights.
const SECOND_READ_PER_MB: f64 = 0.08;

/// What a scale for each column adds to the tensor cores' time.
const ROW_SCALING: f64 = 0.15;

/// The time that the planner goes by.
pub(super) fn sustained(plan: &Plan, request: &Request, gpu: &Gpu) -> f64 {
    let load = Load::new(plan, request, gpu);
    // A group's tiles drift apart, so more of what they share comes from memory again.
    let traffic = load.l2_mb() * if request.shape.grouping.is_some() { 2.0 } else { 1.0 };
    load.microseconds(&FITTED) + POWER_PER_MB * traffic + SECOND_READ_PER_MB * load.halves_read_twice_mb()
}

/// What a plan asks of a card.
pub(super) struct Load<'a> {
    plan: &'a Plan,
    kernel: &'static Kernel,
    request: &'a Request,
    gpu: &'a Gpu,
    /// Tiles, or shares of tiles: in all, for the busiest block, and for the busiest SM.
    tiles: f64,
    rounds: f64,
    sm_tiles: f64,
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
        Self {
            plan,
            kernel: plan.kernel(),
            request,
            gpu,
            tiles,
            rounds,
            sm_tiles: rounds * f64::from(plan.per_sm),
            k_blocks,
        }
    }

    pub fn microseconds(&self, c: &Constants) -> f64 {
        let (shape, is_wide) = (&self.request.shape, self.kernel.family == Family::Wide);
        let ([batches, m, n], k) = ([shape.matrices(), shape.typical_rows(), shape.n].map(f64::from), shape.k_bytes());
        let output = m * n * shape.output.dtype.bytes() as f64;
        let memory = batches * (c.memory_read * (m + n) * k + c.memory_write * output) / self.gpu.bandwidth;
        let per_tile = c.tile_change
            + 2.0
                * self.tile_kilo_outputs()
                * self.store_effort()
                * if is_wide { c.wide_tile_per_kb } else { c.narrow_tile_per_kb };
        let sm = self.k_blocks * self.step(c) + self.rounds * per_tile;
        let busy =
            slowest([sm * (1.0 + self.pile_up_loss(c)), c.l2_per_mb * self.l2_mb(), memory + self.ragged_end(c)]);
        busy + self.ends(c) + self.fed().map_or(0.0, |fed| fed.extras(self.rounds, self.k_blocks, self.may_pile_up()))
    }

    fn fed(&self) -> Option<FedLoad<'_>> {
        self.kernel.is_fed().then_some(FedLoad { plan: self.plan, shape: &self.request.shape })
    }

    /// Against the stores that were fitted, which are those of plain output.
    fn store_effort(&self) -> f64 {
        let output = &self.request.shape.output;
        match self.plan.store_kind(&self.request.shape) {
            StoreKind::Overlapped => 1.0,
            StoreKind::Staged => output.dtype.bytes() as f64,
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

    /// One K block of all the busiest SM's tiles.
    fn step(&self, c: &Constants) -> f64 {
        let [tensor, shared_memory, serial] = self.fed().map_or_else(|| self.math(c), |fed| fed.step());
        let (own, multicast) = self.fetched_kb();
        let ingest = c.ingest_per_kb * (own + c.multicast_ingest * multicast);
        let (stages, steps) = (f64::from(self.plan.stages.max(1)), self.rounds * self.k_blocks);
        let refills = c.load_latency * (1.0 / stages - 1.0 / steps.max(stages));
        let [shared, own] = [self.sm_tiles, self.rounds];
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
            1 => parts * (ROW_SCALING * mma + c.scale_run),
            _ => parts * c.scale_run * f64::from(kernel.scale_runs()) / pieces,
        };
        let runs = self.live_warpgroups(c) * pieces;
        let tensor = runs * (mma + c.tensor_bubble + scaling);
        let shared_memory = c.shared_memory_per_kb * (runs * (64.0 + width) / 8.0 + self.stage_kb());
        let (latency, promotion) = match kernel.family {
            Family::Wide => (c.wide_latency, c.wide_promotion),
            _ => (c.narrow_latency, c.narrow_promotion),
        };
        let waits = if kernel.family == Family::Wide { parts.max(0.5) } else { 1.0 };
        [tensor, shared_memory, pieces * (mma + waits * latency + parts * promotion * width)]
    }

    /// What no other work hides: the launch, the first loads, the sum of a split and the last stores.
    fn ends(&self, c: &Constants) -> f64 {
        let (plan, kernel) = (self.plan, self.kernel);
        let launch = if kernel.family == Family::Wide { c.wide_launch } else { c.narrow_launch };
        let set_up = if self.blocks_that_fit() > plan.per_sm { 0.0 } else { c.exposed_set_up };
        let early = f64::from(plan.early).min(self.k_blocks) * f64::from(plan.blocks * kernel.columns) * 128.0
            / self.gpu.bandwidth;
        let in_flight_mb = f64::from(plan.stages * plan.blocks) * self.stage_kb() / 1e3;
        let start = c.fill_per_kb * self.stage_kb() * f64::from(plan.per_sm) + c.queueing_per_mb * in_flight_mb
            - c.head_start * early.min(0.7);
        let sm_outputs = self.tile_kilo_outputs() * f64::from(plan.per_sm);
        let store = c.last_store_per_kb * 2.0 * sm_outputs / f64::from(plan.cluster.splits() * kernel.pieces());
        let cluster = match plan.cluster {
            Cluster::Alone => 0.0,
            Cluster::ShareWeights | Cluster::ShareTokens | Cluster::ShareEither => c.multicast_set_up,
            Cluster::Split(splits) => {
                let overlay =
                    if plan.shared.scratch_offset == plan.shared.ring_offset { c.mailbox_overlay } else { 0.0 };
                c.split_set_up + c.split_per_block * f64::from(splits) + c.split_per_kb * 4.0 * sm_outputs + overlay
            }
        };
        launch + set_up + start + store + cluster
    }

    fn live_warpgroups(&self, c: &Constants) -> f64 {
        let (all, slabs) = (f64::from(self.kernel.warpgroups()), self.request.shape.row_tiles(64));
        if self.kernel.family != Family::Wide || self.plan.cluster.splits() > 1 {
            return all;
        }
        let (down, _) = self.plan.cluster.tiles();
        let (most, mean) =
            (all.min(slabs), slabs / f64::from(down) / self.request.shape.row_tiles(self.kernel.rows * down));
        most - (most - mean).max(0.0) * c.idle_recovered.min(1.0) * (1.0 - 1.0 / self.rounds)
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

    fn halves_read_twice_mb(&self) -> f64 {
        let shape = &self.request.shape;
        let is_dense = shape.grouping.is_none() && shape.runs.is_none() && shape.batches == 1;
        let reads_twice = shape.format == Format::Halves && is_dense && shape.m <= 128 && shape.m > self.kernel.rows;
        if reads_twice && self.plan.cluster != Cluster::ShareWeights {
            f64::from(shape.n) * shape.k_bytes() / 1e6
        } else {
            0.0
        }
    }

    fn pile_up_loss(&self, c: &Constants) -> f64 {
        let loss = if self.plan.late_trigger { c.uneven_late_placement } else { c.uneven_placement };
        if self.may_pile_up() { loss / f64::from(self.plan.per_sm) } else { 0.0 }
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
