//! The kernels for sm_120 as the planner sees them.

use super::cost::{self, Constants};
use super::kernels::{Kernel, Scales};
use super::launch;
use crate::arch::forced::Settings;
use crate::arch::kernel::{ProductKernel, Refusal};
use crate::arch::launch::Launch;
use crate::arch::plan::{Cluster, Plan, SharedLayout, Spread, shared_room};
use crate::arch::request::Request;
use crate::arch::sm90::kernels::CONTROL_BYTES;
use crate::spec::program::Tile;
use crate::steps::product::Product;
use crate::steps::shape::{Fusion, Obstacle, Shape};
use crate::types::{Gpu, MAX_CLUSTER, Path};

const MOST_STAGES: u32 = 8;

impl ProductKernel for Kernel {
    fn tile(&self) -> Tile {
        self.0
    }

    fn tuned_for(&self) -> Option<Path> {
        Some(Path::Sm120)
    }

    fn is_gated(&self) -> bool {
        false
    }

    fn obstacle(&self, shape: &Shape) -> Option<Obstacle> {
        let lacks_words = self.packs_weights(self.scales_for(shape)) && !shape.packed_scales[1];
        let own = [
            (shape.runs.is_some(), Obstacle::KGroups),
            (shape.output.signals, Obstacle::Signals),
            (lacks_words, Obstacle::UnpackedScales),
        ];
        shape.obstacle.or(own.into_iter().find_map(|(applies, obstacle)| applies.then_some(obstacle)))
    }

    fn refusal(&self, Request { shape, .. }: &Request) -> Option<Refusal> {
        (shape.fusion != Fusion::None).then_some(Refusal::Job).or(self.obstacle(shape).map(Refusal::Obstacle))
    }

    fn is_worth_trying(&self, shape: &Shape) -> bool {
        // One group with far more rows than expected would read its weights too often in the lowest tile.
        self.0.rows > 16 || shape.typical_rows() <= 32
    }

    fn for_each_plan(&self, request: &Request, gpu: &Gpu, forced: &Settings, visit: &mut dyn FnMut(Plan)) {
        let (shape, scales) = (&request.shape, self.scales_for(&request.shape));
        let may_split = request.may_split_k && shape.grouping.is_none();
        let most_splits = if may_split { MAX_CLUSTER.min(request.largest_cluster).min(shape.k_blocks()) } else { 1 };
        let clusters = std::iter::once(Cluster::Alone).chain((2..=most_splits).map(Cluster::Split));
        let spreads = clusters
            .filter(|&cluster| forced.allows(cluster))
            .flat_map(|cluster| Spread::all(self.0, cluster, request, gpu));
        // The mailbox of a split is used once.
        let is_allowed = |spread: &Spread| {
            forced.allows_spread(spread) && (spread.cluster.splits() == 1 || spread.work <= spread.capacity)
        };
        for Spread { cluster, grid, per_sm, work, capacity } in spreads.filter(is_allowed) {
            let depths = forced.stages.map_or(2..=MOST_STAGES, |stages| stages..=stages);
            let mut layouts = depths.map(|stages| (stages, self.shared_layout(scales, stages, cluster.splits())));
            let Some((stages, shared)) = layouts.rfind(|(_, shared)| shared.bytes <= shared_room(gpu, per_sm)) else {
                continue;
            };
            // Groups get the whole card, whatever is expected of them.
            let blocks = cluster.size() * if shape.grouping.is_some() { capacity } else { capacity.min(work) };
            // A square of tiles reads least from memory.
            let (raster_group, early) =
                (gpu.sms.isqrt(), forced.early.filter(|_| shape.grouping.is_none()).unwrap_or(0));
            visit(Plan { cluster, grid, per_sm, blocks, stages, shared, raster_group, early, late_trigger: false });
        }
    }

    fn estimate(&self, plan: &Plan, request: &Request, gpu: &Gpu, mut constants: Option<&[f64]>) -> f64 {
        cost::estimate(self, plan, request, gpu, &Constants::FITTED.or_next(&mut constants))
    }

    #[cfg(feature = "tuning")]
    fn cost_model(&self, _: &Shape) -> (&'static str, Vec<(&'static str, f64)>) {
        ("sm120/cost.rs", Constants::FITTED.named_values())
    }

    fn launch(&self, plan: &Plan, request: &Request, product: &Product) -> Launch {
        launch::of(self, self.scales_for(&request.shape), plan, request, product)
    }

    fn remark(&self, _: &Plan, shape: &Shape) -> Option<String> {
        let whose = match self.scales_for(shape) {
            Scales::Packed => "both operands' scales",
            scales if self.packs_weights(scales) => "the weights' scales",
            _ => "scales of 1, and its sums are scaled in FP32",
        };
        Some(format!("The block-scaled instruction takes {whose}."))
    }
}

impl Kernel {
    fn scales_for(&self, shape: &Shape) -> Scales {
        self.scales(shape.packed_scales == [true; 2])
    }

    /// As kernels/sm90/pipeline.cuh has it. A split's mailbox reuses the ring.
    fn shared_layout(&self, scales: Scales, stages: u32, splits: u32) -> SharedLayout {
        let ring_offset = (CONTROL_BYTES + stages * self.scale_bytes(scales)).next_multiple_of(1024);
        let ring_end = ring_offset + stages * self.stage_bytes();
        let scratch_offset = if splits > 1 { ring_offset } else { ring_end };
        SharedLayout {
            ring_offset,
            scratch_offset,
            bytes: ring_end.max(scratch_offset + self.scratch_bytes(splits)),
            ..SharedLayout::default()
        }
    }
}
