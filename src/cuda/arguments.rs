//! A problem and its plan as a kernel's parameters.

use crate::catalog::params::{self, Activation, Divisor, ElementType, Epilogue, Mixed, Params, Portable, StoreKind};
use crate::plan::{Plan, Request};
use crate::problem::{BLOCK_BYTES, GemmProblem, GroupScales, Groups, Listing, ScaledView, View};
use crate::types::DType;

pub(super) fn params_of(problem: &GemmProblem, plan: &Plan, request: &Request) -> Params {
    let operands = [&problem.a, &problem.b];
    let [a_scales, b_scales] = operands
        .map(|operand| params::View { row_shift: operand.block_rows.ilog2(), ..optional_view(&operand.scales) });
    let mut pipeline = plan.pipeline(request);
    [pipeline.a.batched, pipeline.b.batched] = operands.map(|operand| (operand.data.strides[0] != 0).into());
    pipeline.scale_quads = operands.into_iter().all(has_scale_quads).into();
    pipeline.prefetches_c = (problem.c.is_some() && problem.gaps.is_none() && problem.has_vector_epilogue()).into();
    let b = view_of(&problem.b.data);
    Params {
        tiling: plan.tiling(&problem.shape),
        pipeline,
        groups: params::Groups {
            written_early: request.shape.is_written_early.into(),
            ..groups_of(problem.m_groups())
        },
        k_groups: groups_of(problem.k_groups()),
        group_maps: 0,
        a: view_of(&problem.a.data),
        b: if problem.b.is_repacked { params::View { dtype: ElementType::RepackedE2m1, ..b } } else { b },
        a_scales,
        b_scales,
        mixed: Mixed { scale_unit: scale_unit(&problem.b), ..Mixed::default() },
        activation: Activation::default(),
        portable: Portable {
            stage_bytes: plan.shared.stage_bytes,
            token_parts: BLOCK_BYTES / problem.a.block_k,
            simple_scales: (problem.a.block_k == BLOCK_BYTES && operands.into_iter().all(has_fp32_scales)).into(),
        },
        epilogue: Epilogue {
            applied_early: plan.adds_early(&problem.shape).into(),
            ..epilogue_of(problem, plan.store_kind(&problem.shape), request)
        },
    }
}

fn has_fp32_scales(operand: &ScaledView) -> bool {
    operand.scales.is_some_and(|scales| scales.dtype == DType::F32)
}

fn scale_unit(weights: &ScaledView) -> u32 {
    let Some(scales) = weights.scales.filter(|_| weights.is_fp4()) else { return 0 };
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

fn groups_of(groups: Option<&Groups>) -> params::Groups {
    groups.map_or_else(Default::default, |groups| params::Groups {
        layout: groups.layout.address,
        stride: groups.layout.strides[2],
        kind: groups.kind,
        count: groups.count,
        zero_padding: groups.padding,
        alignment: Divisor::new(groups.alignment),
        listing: groups.listing,
        listed: match groups.listing {
            Listing::Unlisted => 0,
            Listing::Segments => groups.layout.extents[2] as u32 / 4,
            Listing::Choices => groups.layout.extents[2] as u32,
        },
        written_early: 0,
        is_long: (groups.layout.dtype == DType::I64).into(),
    })
}

pub(super) fn k_groups_of(groups: Option<&Groups>, k: i64, scales: Option<GroupScales>) -> params::KGroups {
    let (scale_columns, scale_layout) = scales.map_or_else(Default::default, |scales| (scales.columns, scales.layout));
    params::KGroups { groups: groups_of(groups), k: k as u32, scale_columns, scale_layout }
}

pub(super) fn epilogue_of(problem: &GemmProblem, store: StoreKind, request: &Request) -> Epilogue {
    // TMA's addition may flush subnormals, which the other epilogues keep.
    let may_reduce = store == StoreKind::Staged && problem.d.dtype == DType::F32 && !request.batch_invariant;
    let adds_to_d = may_reduce && problem.adds_to_d();
    Epilogue {
        plain: problem.shape.output.is_plain().into(),
        store,
        d: view_of(&problem.d),
        c: if adds_to_d { params::View::default() } else { optional_view(&problem.c) },
        bias: optional_view(&problem.bias),
        vector: problem.has_vector_epilogue().into(),
        applied_early: 0,
        is_identity: (!problem.shape.output.has_addends).into(),
        batch_mask: if problem.d.strides[0] == 0 { 0 } else { u32::MAX },
        adds_to_d: adds_to_d.into(),
        gaps: problem.gaps.map_or_else(Default::default, |gaps| params::Gaps {
            width: gaps.0.gap,
            right: gaps.0.right,
            period: Divisor::new(gaps.period()),
        }),
        signal: problem.signal.map_or(0, |signal| signal.address),
    }
}

pub(super) fn optional_view(view: &Option<View>) -> params::View {
    view.as_ref().map(view_of).unwrap_or_default()
}

pub(super) fn view_of(view: &View) -> params::View {
    let dtype = match view.dtype {
        DType::F32 => ElementType::Fp32,
        DType::BF16 => ElementType::Bf16,
        DType::F16 => ElementType::Fp16,
        // A kernel for GGUF is compiled for its blocks, and sees only bytes.
        DType::E4M3 | DType::GgufQ8_0 | DType::GgufMxfp4 => ElementType::E4m3,
        DType::E2M1 => ElementType::E2m1,
        DType::I32 => ElementType::Int32,
        DType::I64 => ElementType::Int64,
        DType::UE8M0 => ElementType::Ue8m0,
        DType::UE8M0X4 => ElementType::Ue8m0x4,
    };
    let [batch_stride, row_stride, column_stride] = view.strides;
    params::View {
        base: view.address,
        batch_stride,
        row_stride,
        column_stride,
        stride_of_32_rows: 32 * row_stride,
        dtype,
        row_shift: 0,
    }
}
