//! A problem and its plan as a kernel's parameters.

use crate::catalog::params::{self, Divisor, ElementType, Epilogue, Params};
use crate::plan::{Plan, Request};
use crate::problem::{GemmProblem, ScaledView, View};
use crate::types::DType;

pub(super) fn params_of(problem: &GemmProblem, plan: &Plan, request: &Request) -> Params {
    let scales =
        |operand: &ScaledView| params::View { row_shift: operand.block_rows.ilog2(), ..view_of(&operand.scales) };
    let mut staging = plan.staging(request);
    [staging.a.batched, staging.b.batched] =
        [&problem.a, &problem.b].map(|operand| (operand.data.strides[0] != 0).into());
    let View { address, strides: [batch_stride, row_stride, k_stride], .. } = problem.a.scales;
    staging.token_scale_quads = (row_stride == 4 && (address as i64 | batch_stride | k_stride) % 16 == 0).into();
    Params {
        tiling: plan.tiling(&problem.shape),
        staging,
        groups: problem.groups.map_or_else(Default::default, |groups| params::Groups {
            layout: groups.layout.address as u64,
            stride: groups.layout.strides[2],
            kind: groups.kind as u32,
            count: groups.count,
            zero_padding: groups.zero_padding.into(),
            alignment: Divisor::new(groups.alignment),
        }),
        a: view_of(&problem.a.data),
        b: view_of(&problem.b.data),
        a_scales: scales(&problem.a),
        b_scales: scales(&problem.b),
        epilogue: Epilogue {
            plain: problem.shape.plain_output.into(),
            tma_store: plan.stores_by_tma(&problem.shape).into(),
            d: view_of(&problem.d),
            c: problem.c.as_ref().map(view_of).unwrap_or_default(),
            bias: problem.bias.as_ref().map(view_of).unwrap_or_default(),
            vector: problem.has_vector_epilogue().into(),
        },
    }
}

pub(super) fn view_of(view: &View) -> params::View {
    let dtype = match view.dtype {
        DType::F32 => ElementType::Fp32,
        DType::BF16 => ElementType::Bf16,
        DType::F16 => ElementType::Fp16,
        DType::E4M3 => ElementType::E4m3,
        DType::E2M1 => ElementType::E2m1,
        DType::I32 => ElementType::Int32,
        DType::UE8M0 => ElementType::Ue8m0,
        DType::UE8M0X4 => ElementType::Ue8m0x4,
    };
    let [batch_stride, row_stride, column_stride] = view.strides;
    params::View {
        base: view.address as u64,
        batch_stride,
        row_stride,
        column_stride,
        stride_of_32_rows: 32 * row_stride,
        dtype: dtype as u32,
        row_shift: 0,
    }
}
