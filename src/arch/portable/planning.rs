//! The portable kernels as the planner sees them.

use super::cost::{self, Constants};
use super::kernels::{Kernel, MOST_ROUNDED_ROWS, THREADS};
use crate::arch::forced::Settings;
use crate::arch::kernel::{ProductKernel, Refusal};
use crate::arch::launch::{Grid, Launch, words_of};
use crate::arch::plan::{Cluster, Plan, SharedLayout, Spread, shared_room};
use crate::arch::request::Request;
use crate::spec::formats::BLOCK_BYTES;
use crate::spec::params::product::Portable;
use crate::spec::params::weight_only::WeightOnlyParams;
use crate::spec::program::Tile;
use crate::steps::product::{KLayout, Product};
use crate::steps::shape::{Fusion, Shape};
use crate::types::{DType, Gpu, Path};

/// Of weights, while the prior kernel ends.
const EARLY_STAGES: u32 = 4;
/// In bytes a microsecond for each SM.
const FAST_MEMORY: f64 = 2e4;

impl ProductKernel for Kernel {
    fn tile(&self) -> Tile {
        self.0
    }

    fn tuned_for(&self) -> Option<Path> {
        None
    }

    fn is_gated(&self) -> bool {
        false
    }

    fn refusal(&self, Request { shape, may_split_k, .. }: &Request) -> Option<Refusal> {
        let does_the_job = match shape.fusion {
            Fusion::None => !self.rounds_tokens(),
            Fusion::Quantizer { from } => {
                self.rounds_tokens() && from == DType::F32 && shape.m <= MOST_ROUNDED_ROWS && shape.obstacle.is_none()
            }
            Fusion::QuantizedOutput { .. } | Fusion::Gating { .. } => false,
        };
        // A kernel that shares K among its warps rounds differently, and needs K in one piece.
        let may_share_k = *may_split_k && shape.runs.is_none();
        let is_allowed =
            (self.k_warps() == 1 || may_share_k) && (!shape.output.signals || self.rows.is_multiple_of(64));
        (!does_the_job).then_some(Refusal::Job).or((!is_allowed).then_some(Refusal::Options))
    }

    fn is_worth_trying(&self, _: &Shape) -> bool {
        true
    }

    fn for_each_plan(&self, request: &Request, gpu: &Gpu, forced: &Settings, visit: &mut dyn FnMut(Plan)) {
        let spreads = Spread::all(self.0, Cluster::Alone, request, gpu);
        for Spread { cluster, grid, per_sm, work, capacity } in
            spreads.filter(|spread| forced.allows(spread.cluster) && forced.allows_spread(spread))
        {
            // As many as fit. Two blocks on an SM do best with three each.
            let is_wanted = |&stages: &u32| forced.stages.map_or(per_sm == 1 || stages <= 3, |forced| forced == stages);
            let layouts = (2..=self.most_stages())
                .filter(is_wanted)
                .map(|stages| (stages, self.shared_layout(&request.shape, stages)));
            let Some((stages, shared)) = layouts.rev().find(|(_, shared)| shared.bytes <= shared_room(gpu, per_sm))
            else {
                continue;
            };
            // Groups get the whole card, whatever is expected of them.
            let blocks = if request.shape.grouping.is_some() { capacity } else { capacity.min(work) };
            // A square of tiles reads least from memory. But a high raster group keeps the quick tiles of the last column for
            // the last round.
            let raster_group = if gpu.bandwidth / f64::from(gpu.sms) > FAST_MEMORY {
                4096 / self.rows.max(64)
            } else {
                gpu.sms.isqrt()
            };
            let (early, late_trigger) = self.head_start(request, per_sm, forced.early);
            visit(Plan { cluster, grid, per_sm, blocks, stages, shared, raster_group, early, late_trigger });
        }
    }

    fn estimate(&self, plan: &Plan, request: &Request, gpu: &Gpu, mut constants: Option<&[f64]>) -> f64 {
        cost::estimate(self, plan, request, gpu, &Constants::FITTED.or_next(&mut constants))
    }

    #[cfg(feature = "tuning")]
    fn cost_model(&self, _: &Shape) -> (&'static str, Vec<(&'static str, f64)>) {
        ("portable/cost.rs", Constants::FITTED.named_values())
    }

    fn launch(&self, plan: &Plan, request: &Request, product: &Product) -> Launch {
        let (mut params, Product { a, b, .. }) = (plan.params(product, &request.shape), product);
        [params.pipeline.a.transposed, params.pipeline.b.transposed] = request.shape.transposed.map(u32::from);
        params.portable = Portable {
            stage_bytes: plan.shared.stage_bytes,
            token_parts: BLOCK_BYTES / a.block_k,
            simple_scales: (a.block_k == BLOCK_BYTES && a.has_fp32_scales() && b.has_fp32_scales()).into(),
        };
        // Without tensor maps, it finds each restaged group's blocks by a batch stride.
        if let KLayout::Groups { scales: Some(_), .. } = product.k {
            (params.a.batch_stride, params.b.batch_stride) = (BLOCK_BYTES.into(), BLOCK_BYTES.into());
        }
        let (shared_bytes, dependent) = (plan.shared.bytes, request.dependent_launch);
        let grid = Grid { blocks: plan.blocks, threads: THREADS, cluster: 1, shared_bytes, dependent };
        let params = match self.decodes_any() {
            true => words_of(&WeightOnlyParams { product: params, weights: [b.stored(); 2], ..Default::default() }),
            false => words_of(&params),
        };
        Launch { program: self.compiled_as().to_string(), grid, params, maps: Default::default() }
    }

    fn remark(&self, _: &Plan, _: &Shape) -> Option<String> {
        (self.k_warps() > 1).then(|| format!("Its warps split K {} ways, and add up in shared memory.", self.k_warps()))
    }
}

impl Kernel {
    /// Where K is shared, a stage ends after the tokens that exist. The math still reads past them, also in the last stage.
    fn shared_layout(&self, shape: &Shape, stages: u32) -> SharedLayout {
        let rows = if self.k_warps() > 1 && !shape.transposed[0] { shape.m.min(self.rows) } else { self.rows };
        let stage_bytes = self.stage_bytes(rows);
        let bytes = (stages - 1) * stage_bytes + self.stage_bytes(self.rows);
        SharedLayout { stage_bytes, bytes, ..SharedLayout::default() }
    }

    /// The stages of weights to ask for while the prior kernel runs, and whether the next kernel waits for the last load.
    fn head_start(&self, request: &Request, per_sm: u32, forced: Option<u32>) -> (u32, bool) {
        let shape = &request.shape;
        // The kernel takes the first tile's rows of weights to be runs of bytes.
        if shape.grouping.is_some() || shape.runs.is_some() || shape.transposed[1] || shape.misalignment.is_some() {
            return (0, false);
        }
        let streams = request.dependent_launch && shape.m <= self.rows && self.k_warps() > 1;
        (forced.unwrap_or(if streams && per_sm == 1 && !self.is_gguf() { EARLY_STAGES } else { 0 }), streams)
    }
}
