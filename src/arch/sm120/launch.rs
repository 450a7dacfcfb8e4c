//! A product and its plan as the parameters and the tensor maps of a kernel for sm_120.

use super::kernels::{Kernel, Scales};
use crate::arch::launch::{Grid, Launch, words_of};
use crate::arch::plan::Plan;
use crate::arch::request::Request;
use crate::arch::sm90::launch::{early_blocks, operand_maps};
use crate::spec::params::product::{Boxes, Params, Pipeline};
use crate::spec::params::view::{ElementType, View};
use crate::spec::program::{EVICT_FIRST, EVICT_NORMAL};
use crate::steps::operand::ScaledView;
use crate::steps::product::Product;

pub(super) fn of(
    kernel @ Kernel(tile): &Kernel,
    scales: Scales,
    plan: &Plan,
    request: &Request,
    product: &Product,
) -> Launch {
    let (shape, common) = (&request.shape, plan.params(product, &request.shape));
    let boxes = |operand: &ScaledView, rows, short_rows| Boxes {
        rows,
        short_rows,
        transposed: 0,
        batched: (operand.data.strides[0] != 0).into(),
    };
    // A group's last rows are not known here.
    let tail = if shape.grouping.is_some() && shape.m >= tile.rows { tile.rows / 2 } else { shape.m % tile.rows };
    let (a, b) = (boxes(&product.a, tile.rows, tail), boxes(&product.b, tile.columns, shape.n % tile.columns));
    let pipeline = Pipeline {
        token_policy: EVICT_NORMAL,
        weight_policy: if shape.grouping.is_none() && plan.grid.0 == 1 { EVICT_FIRST } else { EVICT_NORMAL },
        ring_offset: plan.shared.ring_offset,
        scratch_offset: plan.shared.scratch_offset,
        early_blocks: early_blocks(plan, request),
        a,
        b,
        ..common.pipeline
    };
    let a_scales = staged(common.a_scales, scales == Scales::Packed);
    let params =
        Params { pipeline, a_scales, b_scales: staged(common.b_scales, kernel.packs_weights(scales)), ..common };
    let [[a_full, a_short], [b_full, b_short]] = [(product.a.data, a), (product.b.data, b)]
        .map(|(data, boxes)| operand_maps(data, boxes, false, false).map(Some));
    let (blocks, threads, cluster) = (plan.blocks, kernel.threads(), plan.cluster.size());
    Launch {
        program: kernel.program(scales),
        grid: Grid { blocks, threads, cluster, shared_bytes: plan.shared.bytes, dependent: request.dependent_launch },
        params: words_of(&params),
        maps: [a_full, a_short, b_full, b_short, None],
    }
}

/// The loading warp copies a scale for each row, though rows share them, and copies packed words as it does FP32.
fn staged(scales: View, are_packed: bool) -> View {
    let scales = View { stride_of_32_rows: scales.row_stride * (32 >> scales.row_shift), ..scales };
    match scales.dtype {
        _ if !are_packed => scales,
        ElementType::Ue8m0 => View { dtype: ElementType::Fp32, column_stride: 4, ..scales },
        _ => View { dtype: ElementType::Fp32, ..scales },
    }
}
