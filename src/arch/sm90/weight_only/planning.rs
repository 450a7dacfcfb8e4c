//! The weight-only kernels as the planner sees them.

use super::cost::{self, Constants};
use super::kernels::{Kernel, MOST_STAGES};
use super::launch;
use crate::arch::forced::Settings;
use crate::arch::kernel::{ProductKernel, Refusal};
use crate::arch::launch::Launch;
use crate::arch::plan::{Cluster, Plan, SharedLayout, Spread, shared_room};
use crate::arch::request::Request;
use crate::spec::program::Tile;
use crate::steps::product::Product;
use crate::steps::shape::{Fusion, Shape};
use crate::types::{Gpu, MAX_CLUSTER, Path};

/// The most tokens that a kernel rounds itself.
const MOST_ROUNDED_ROWS: u32 = 16;
/// Token rows whose tiles run together, so that they find each other's weights in L2.
const RASTER_ROWS: u32 = 1024;
/// A larger mailbox lies over the rings, for the price of a wait for the whole cluster.
const MOST_SCRATCH_BYTES: u32 = 12 << 10;

impl ProductKernel for Kernel {
    fn tile(&self) -> Tile {
        self.0
    }

    fn tuned_for(&self) -> Option<Path> {
        Some(Path::Hopper)
    }

    fn is_gated(&self) -> bool {
        self.has_gate()
    }

    fn refusal(&self, Request { shape, may_split_k, .. }: &Request) -> Option<Refusal> {
        let does_the_job = match shape.fusion {
            Fusion::None => !self.has_gate(),
            Fusion::Quantizer { .. } => {
                !self.has_gate() && self.rows.max(shape.m) <= MOST_ROUNDED_ROWS && shape.k.is_multiple_of(16)
            }
            Fusion::QuantizedOutput { .. } => false,
            Fusion::Gating { quantizes, .. } => self.has_gate() && !quantizes,
        };
        let obstacle = shape.obstacle.or(shape.mixed_obstacle.filter(|_| self.has_gate()));
        (!does_the_job)
            .then_some(Refusal::Job)
            .or(obstacle.map(Refusal::Obstacle))
            .or((self.scales_sums() && !may_split_k).then_some(Refusal::Options))
    }

    fn is_worth_trying(&self, _: &Shape) -> bool {
        true
    }

    fn for_each_plan(&self, request: &Request, gpu: &Gpu, forced: &Settings, visit: &mut dyn FnMut(Plan)) {
        let splits = (2..=MAX_CLUSTER).filter(|&splits| self.can_split(splits, request)).map(Cluster::Split);
        for cluster in std::iter::once(Cluster::Alone).chain(splits).filter(|&cluster| forced.allows(cluster)) {
            // The mailbox of a split is used once, except in a gated kernel.
            let may_repeat = cluster.splits() == 1 || self.has_gate();
            Spread::all(self.0, cluster, request, gpu)
                .filter(|spread| forced.allows_spread(spread) && (may_repeat || spread.work <= spread.capacity))
                .filter_map(|spread| self.plan(spread, request, gpu, forced))
                .for_each(&mut *visit);
        }
    }

    fn estimate(&self, plan: &Plan, request: &Request, gpu: &Gpu, mut constants: Option<&[f64]>) -> f64 {
        cost::estimate(self, plan, request, gpu, &Constants::FITTED.or_next(&mut constants))
    }

    #[cfg(feature = "tuning")]
    fn cost_model(&self, _: &Shape) -> (&'static str, Vec<(&'static str, f64)>) {
        ("sm90/weight_only/cost.rs", Constants::FITTED.named_values())
    }

    fn launch(&self, plan: &Plan, request: &Request, product: &Product) -> Launch {
        launch::of(self, plan, request, product)
    }

    fn remark(&self, _: &Plan, _: &Shape) -> Option<String> {
        (!self.scales_sums()).then(|| "It rounds the weights to BF16 in registers.".to_owned())
    }
}

impl Kernel {
    fn can_split(&self, splits: u32, request: &Request) -> bool {
        let suits = if self.has_gate() {
            splits.is_power_of_two() && self.rows <= 16
        } else {
            request.shape.grouping.is_none()
        };
        suits && request.may_split_k && splits <= request.largest_cluster.min(request.shape.k_blocks())
    }

    fn plan(&self, spread: Spread, request: &Request, gpu: &Gpu, forced: &Settings) -> Option<Plan> {
        let (Spread { cluster, grid, per_sm, work, capacity }, shape) = (spread, &request.shape);
        let rounds = work.div_ceil(capacity);
        // Groups get the whole card, whatever is expected of them.
        let blocks = cluster.size() * if shape.grouping.is_some() { capacity } else { work.div_ceil(rounds) };
        let layout = |stages| self.shared_layout(stages, cluster.splits(), shared_room(gpu, per_sm));
        // A high tile takes so long over a panel that its tokens need the room more.
        let useful = match self.rows {
            ..=32 => {
                if self.k_ways() > 1 {
                    6
                } else {
                    4
                }
            }
            33..=128 => 3,
            _ => 2,
        };
        let (stages, shared) = match forced.stages {
            Some(stages) => (stages, layout(stages).filter(|_| stages <= MOST_STAGES)?),
            None => (2..=useful).rev().find_map(|stages| Some((stages, layout(stages)?)))?,
        };
        // Given room for more, the card may put two blocks on one SM and none on another.
        let shared = SharedLayout { bytes: shared.bytes.max(shared_room(gpu, per_sm + 1) + 16), ..shared };
        let streams = request.dependent_launch && grid.0 == 1 && shape.grouping.is_none();
        let early = forced.early.unwrap_or(if shape.is_written_early { stages } else { u32::from(streams) });
        let raster_group = RASTER_ROWS / self.rows.max(64);
        Some(Plan {
            cluster,
            grid,
            per_sm,
            blocks,
            stages,
            shared,
            raster_group,
            early,
            late_trigger: streams || self.has_gate(),
        })
    }

    /// Tokens get what the panels leave, up to as much of K. `stage_bytes` are those of all their stages.
    fn shared_layout(&self, stages: u32, splits: u32, room: u32) -> Option<SharedLayout> {
        let (scratch, panels) = (self.scratch_bytes(splits), stages * self.panel_bytes());
        let is_over_rings = !self.has_gate() && scratch > MOST_SCRATCH_BYTES;
        let left = room.checked_sub(self.ring_offset() + panels + if is_over_rings { 0 } else { scratch })?;
        let token_stages = (left / self.token_stage_bytes()).min(stages * self.stages_in_block()).min(MOST_STAGES);
        let stage_bytes = token_stages * self.token_stage_bytes();
        let rings_end = self.ring_offset() + stage_bytes + panels;
        let scratch_offset = if is_over_rings { self.ring_offset() } else { rings_end };
        let bytes = rings_end.max(scratch_offset + scratch);
        // Shorter stages need to be more, to last as long as a load takes.
        let is_deep_enough = token_stages >= if self.stages_in_block() > 1 && stages > 2 { 4 } else { stages.min(3) };
        let takes_turns = self.k_ways() == 1 || (token_stages == stages && stages.is_multiple_of(self.k_ways()));
        (is_deep_enough && takes_turns && bytes <= room).then_some(SharedLayout {
            ring_offset: self.ring_offset(),
            scratch_offset,
            slab_bytes: 0,
            stage_bytes,
            bytes,
        })
    }
}
