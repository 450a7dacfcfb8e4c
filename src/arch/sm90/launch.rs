//! A product and its plan as the parameters and the tensor maps of one of Hopper's kernels.

use super::kernels::{Family, Kernel, Variant};
use super::memory::{L2_SHARE_BYTES, weights_stay_in_l2};
use crate::arch::launch::{Grid, Launch, MapSpec, words_of};
use crate::arch::plan::Plan;
use crate::arch::request::Request;
use crate::spec::formats::BLOCK_BYTES;
use crate::spec::params::activation::Activation;
use crate::spec::params::groups::GroupKind;
use crate::spec::params::product::{Boxes, Epilogue, Mixed, Params, Pipeline, StoreKind};
use crate::spec::program::{EVICT_FIRST, EVICT_NORMAL};
use crate::steps::operand::ScaledView;
use crate::steps::product::{Fused, KLayout, Product};
use crate::steps::shape::Shape;
use crate::steps::view::{View, param};
use crate::types::DType;

/// The side of a transposed operand's box.
const CHUNK: u32 = 64;

pub(super) fn of(kernel: &Kernel, plan: &Plan, request: &Request, product: &Product) -> Launch {
    let (shape, common) = (&request.shape, plan.params(product, &request.shape));
    let (mixed, activation) = fusion(product);
    let params = Params {
        pipeline: pipeline(kernel, plan, request, product, common.pipeline),
        epilogue: epilogue(kernel, plan, request, product, common.epilogue),
        group_maps: if let KLayout::Groups { maps, .. } = product.k { maps } else { 0 },
        mixed,
        activation,
        output_scales: if let Fused::QuantizedOutput(scales) = product.fused {
            scales.param()
        } else {
            Default::default()
        },
        ..common
    };
    let maps_of = |operand: &ScaledView, boxes| {
        operand_maps(operand.data, boxes, product.k_groups().is_some(), fetches_ahead(kernel, shape, product)).map(Some)
    };
    let (sources, up) =
        if let Fused::Gating { sources, up, .. } = product.fused { (sources, up) } else { (None, None) };
    let reads_rows = kernel.family == Family::WideGated && sources.is_none();
    let [a_full, a_short] =
        if kernel.has_token_map() || reads_rows { maps_of(&product.a, params.pipeline.a) } else { [None; 2] };
    let [b_full, b_short] = maps_of(&product.b, params.pipeline.b);
    let b_short = up.map_or(b_short, |up| maps_of(&up, params.pipeline.b)[0]);
    let (is_fp32, d) = (shape.output.dtype == DType::F32, product.epilogue.d);
    let columns = if d.dtype == DType::E4M3 { kernel.mma_width() } else { kernel.store_box_columns(is_fp32) };
    let is_swizzled = is_fp32 || i64::from(columns) * d.dtype.bytes() == 128;
    let d = (params.epilogue.store != StoreKind::ByQuads).then(|| MapSpec::new(d, [16, columns], is_swizzled));
    let (blocks, threads, cluster) = (plan.blocks, kernel.threads(), plan.cluster.size());
    Launch {
        program: kernel.program(variant(kernel, plan, shape, product)),
        grid: Grid { blocks, threads, cluster, shared_bytes: plan.shared.bytes, dependent: request.dependent_launch },
        params: words_of(&params),
        maps: [a_full, a_short, b_full, b_short, d],
    }
}

/// The most specialised that assumes nothing false.
fn variant(kernel: &Kernel, plan: &Plan, shape: &Shape, product: &Product) -> Variant {
    if matches!(product.fused, Fused::QuantizedOutput(_)) {
        return Variant::Quantizing;
    }
    let stores_plainly = shape.output.is_plain() || kernel.adds_early(plan, shape);
    let has_usual_output = stores_plainly && !shape.output.signals && shape.output.dtype == DType::BF16;
    let specialized = match (shape.grouping, plan.cluster.splits()) {
        (Some(_), _) => Variant::Grouped,
        (_, 2..) => Variant::SplitDense,
        _ => Variant::UnsplitDense,
    };
    let fits = product.has_usual_operands() && has_usual_output && shape.runs.is_none() && kernel.has(specialized);
    if fits { specialized } else { Variant::General }
}

pub(in crate::arch) fn early_blocks(plan: &Plan, request: &Request) -> u32 {
    if request.constant_weights { plan.early.min(plan.stages) } else { 0 }
}

fn pipeline(kernel: &Kernel, plan: &Plan, request: &Request, product: &Product, common: Pipeline) -> Pipeline {
    let (shape, epilogue) = (&request.shape, &product.epilogue);
    let [a, b] = kernel.boxes(plan, shape);
    let b = if matches!(product.fused, Fused::Gating { up: Some(_), .. }) { Boxes { short_rows: 0, ..b } } else { b };
    let outputs = u64::from(shape.matrices()) * u64::from(shape.typical_rows()) * u64::from(shape.n);
    // What is used once, or cannot stay anyway, should not push the rest out of L2.
    let policy = |passes_through: bool| if passes_through { EVICT_FIRST } else { EVICT_NORMAL };
    // Real routing is uneven, so popular experts take several small tiles.
    let may_reread = is_routed(product) && !kernel.is_wide() && 3 * shape.typical_rows() > kernel.rows;
    Pipeline {
        token_policy: policy(plan.raster_group == 1 && shape.batches == 1 && weights_stay_in_l2(shape)),
        weight_policy: policy(plan.grid.0 == 1 && !may_reread),
        output_policy: policy(outputs * shape.output.dtype.bytes() as u64 > L2_SHARE_BYTES),
        ring_offset: plan.shared.ring_offset,
        scratch_offset: plan.shared.scratch_offset,
        slab_bytes: plan.shared.slab_bytes,
        early_blocks: early_blocks(plan, request),
        prefetches_c: (epilogue.c.is_some() && epilogue.gaps.is_none() && epilogue.has_quads(shape.n)).into(),
        a: Boxes { batched: (product.a.data.strides[0] != 0).into(), ..a },
        b: Boxes { batched: (product.b.data.strides[0] != 0).into(), ..b },
        scale_quads: (has_scale_quads(&product.a) && has_scale_quads(&product.b)).into(),
        ..common
    }
}

fn epilogue(kernel: &Kernel, plan: &Plan, request: &Request, product: &Product, common: Epilogue) -> Epilogue {
    let (output, store) = (request.shape.output, kernel.store_kind(plan, &request.shape));
    // TMA's addition may flush subnormals, which the other stores keep.
    let may_reduce = store == StoreKind::Staged && output.dtype == DType::F32 && !request.batch_invariant;
    let adds_to_d = may_reduce && product.epilogue.adds_to_d();
    let applied_early = kernel.adds_early(plan, &request.shape).into();
    let c = if adds_to_d { Default::default() } else { common.c };
    Epilogue { store, c, adds_to_d: adds_to_d.into(), applied_early, ..common }
}

pub(super) fn fusion(product: &Product) -> (Mixed, Activation) {
    let mixed = Mixed { scale_unit: scale_unit(&product.b), ..Mixed::default() };
    match &product.fused {
        Fused::Nothing | Fused::QuantizedOutput(_) => (mixed, Activation::default()),
        &Fused::Quantizer { power_of_two_scales } => {
            (Mixed { power_of_two: power_of_two_scales.into(), ..mixed }, Activation::default())
        }
        Fused::Gating { sources, up, activation, apart } => {
            let (sources, tokens) = (param(*sources), product.a.data.sizes()[1]);
            let scales_at = |weights: &ScaledView| weights.scales.map_or(0, |scales| scales.address as i64);
            let activation = Activation {
                apart: (*apart).into(),
                has_up_tensor: up.is_some().into(),
                up_scales_offset: up.map_or(0, |up| scales_at(&up).wrapping_sub(scales_at(&product.b))),
                ..activation.param()
            };
            (Mixed { sources, tokens, power_of_two: activation.power_of_two, ..mixed }, activation)
        }
    }
}

fn scale_unit(weights: &ScaledView) -> u32 {
    let Some(scales) = weights.scales.filter(|_| weights.data.dtype == DType::E2M1) else { return 0 };
    let side_by_side = match scales.dtype {
        DType::UE8M0 | DType::UE8M0X4 if scales.rows_are_contiguous() => 8,
        DType::UE8M0X4 => 4,
        _ => 0,
    };
    let count = (weights.k() as u32).div_ceil(weights.block_k);
    let fits = |&unit: &u32| unit <= side_by_side && count.is_multiple_of(unit) && scales.rows_are_aligned(unit.into());
    [8, 4, 2].into_iter().find(fits).unwrap_or(0)
}

/// Or has no scales for single rows.
fn has_scale_quads(operand: &ScaledView) -> bool {
    operand.scales.filter(|_| operand.block_rows == 1).is_none_or(
        |View { address, strides: [batch_stride, row_stride, k_stride], .. }| {
            row_stride == 4 && (address as i64 | batch_stride | k_stride) % 16 == 0
        },
    )
}

/// As the rows of a layer's experts are.
fn is_routed(product: &Product) -> bool {
    product.rows.is_some_and(|(groups, _)| groups.kind == GroupKind::Offsets)
}

/// Into L2. That hides latency from the shallow rings of large tiles, and helps the short rows of experts' second weights.
/// It slows other streams of weights; a gated kernel's only within a model, and not when the kernel is timed alone.
fn fetches_ahead(kernel: &Kernel, shape: &Shape, product: &Product) -> bool {
    let is_large = shape.typical_rows() > if shape.grouping.is_some() { 64 } else { 128 };
    is_large || (is_routed(product) && !kernel.is_wide() && kernel.family != Family::Gated)
}

/// With the full box, and with the short one.
pub(in crate::arch) fn operand_maps(view: View, boxes: Boxes, has_k_groups: bool, fetches_ahead: bool) -> [MapSpec; 2] {
    let map = |view, size| MapSpec { view, size, is_swizzled: true, fetches_ahead };
    if boxes.transposed != 0 {
        let mut across = view.transposed();
        if has_k_groups {
            // kernels/sm90/k_cursor.cuh slides this window along K.
            across.extents = [across.extents[1], CHUNK.into(), across.extents[2]];
            across.strides[0] = across.strides[1];
        }
        return [map(across, [CHUNK; 2]); 2];
    }
    // The kernel prefetches the full box's map even where it has no use for it.
    let heights = match (view.extents[1] < boxes.rows.into(), boxes.short_rows) {
        (_, 0) => [boxes.rows; 2],
        (true, short_rows) => [short_rows; 2],
        (false, short_rows) => [boxes.rows, short_rows],
    };
    heights.map(|rows| map(view, [rows, BLOCK_BYTES / view.dtype.bytes() as u32]))
}
