//! A product and its plan as the parameters and the tensor maps of a weight-only kernel.

use super::kernels::Kernel;
use crate::arch::launch::{Grid, Launch, MapSpec, words_of};
use crate::arch::plan::{Plan, SharedLayout};
use crate::arch::request::Request;
use crate::arch::sm90::launch::{early_blocks, fusion, operand_maps};
use crate::spec::formats::BLOCK_BYTES;
use crate::spec::params::product::{Boxes, Params, Pipeline};
use crate::spec::params::weight_only::WeightOnlyParams;
use crate::spec::program::{EVICT_FIRST, EVICT_NORMAL};
use crate::steps::operand::ScaledView;
use crate::steps::product::{Fused, Product};

pub(super) fn of(kernel: &Kernel, plan: &Plan, request: &Request, product: &Product) -> Launch {
    let (shape, common, rows) = (&request.shape, plan.params(product, &request.shape), kernel.rows);
    let SharedLayout { ring_offset, scratch_offset, stage_bytes, bytes: shared_bytes, .. } = plan.shared;
    // A group's last rows are not known here.
    let short_rows = if shape.grouping.is_some() && shape.m >= rows { rows / 2 } else { shape.m % rows };
    let a = Boxes { rows, short_rows, transposed: 0, batched: (product.a.data.strides[0] != 0).into() };
    // Real routing is uneven, so popular experts take several tiles.
    let reads_once = if shape.grouping.is_some() { 3 * shape.typical_rows() <= rows } else { plan.grid.0 == 1 };
    let pipeline = Pipeline {
        token_policy: EVICT_NORMAL,
        weight_policy: if reads_once { EVICT_FIRST } else { EVICT_NORMAL },
        ring_offset,
        scratch_offset,
        early_blocks: early_blocks(plan, request),
        a,
        ..common.pipeline
    };
    let (mixed, activation) = fusion(product);
    let up = if let Fused::Gating { up: Some(up), .. } = product.fused { up } else { product.b };
    let params = WeightOnlyParams {
        product: Params { pipeline, mixed, activation, ..common },
        token_stages: stage_bytes / kernel.token_stage_bytes(),
        panel_offset: ring_offset + stage_bytes,
        weights: [product.b.stored(), up.stored()],
    };
    let [full, short] = operand_maps(product.a.data, a, false, rows > 64)
        .map(|map| matches!(product.fused, Fused::Nothing).then_some(map));
    let (blocks, threads, cluster) = (plan.blocks, kernel.threads(), plan.cluster.size());
    Launch {
        program: kernel.to_string(),
        grid: Grid { blocks, threads, cluster, shared_bytes, dependent: request.dependent_launch },
        params: words_of(&params),
        maps: [full, short, weight_map(kernel, &product.b), weight_map(kernel, &up), None],
    }
}

/// For rows that TMA can address. Each loading warp has half of a tile's.
fn weight_map(kernel: &Kernel, weights: &ScaledView) -> Option<MapSpec> {
    let size = [kernel.columns / 2, kernel.row_bytes()];
    (kernel.format.row_alignment() == 16).then(|| MapSpec::new(weights.bytes(), size, size[1] == BLOCK_BYTES))
}
