use std::ffi::c_void;

use super::boundary::{self, Versioned, fg_status, guard};
use super::context::{borrow, fg_context};
use super::tensor::{fg_operand, fg_options, fg_plan_info, fg_tensor, report};
use crate::cuda::Stream;
use crate::problem::Gemm;
use crate::types::Result;

/// The arguments of fg_gemm. Each tensor may have a batch axis in front. An input without one, or with one of
/// extent 1, serves every batch of `d`.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_gemm_args {
    /// sizeof(fg_gemm_args).
    pub struct_size: u64,
    /// Operands that the fastest kernels take need no workspace. Without it, the others still run.
    pub options: fg_options,
    /// [M, K], FG_E4M3.
    pub a: fg_operand,
    /// [N, K], FG_E4M3.
    pub b: fg_operand,
    /// The output: [M, N], FG_BF16, FG_F16 or FG_F32. It may share no memory with an input, except as `c`.
    pub d: fg_tensor,
    /// Optional: [M, N], of any type that `d` can have. It may be exactly `d`.
    pub c: fg_tensor,
    /// Optional: [N], of any type that `d` can have.
    pub bias: fg_tensor,
}

impl Versioned for fg_gemm_args {
    const FIRST_SIZE: usize = 696;
}

unsafe fn convert<'a>(args: *const fg_gemm_args) -> Result<Gemm<'a>> {
    // SAFETY: the caller's duty.
    let args = unsafe { boundary::read("args", args)? };
    Ok(Gemm {
        a: args.a.convert("a")?,
        b: args.b.convert("b")?,
        d: args.d.required("d", "")?,
        c: args.c.optional("c", "")?,
        bias: args.bias.optional("bias", "")?,
        // SAFETY: the caller's duty.
        options: unsafe { args.options.convert()? },
    })
}

/// D = A * B^T + bias + C. Every element of D is written, and nothing else. With K = 0 the product is zero.
/// Each block of 128 products is summed by the tensor cores, which on Hopper keep about 13 bits. Those sums are scaled
/// and added in FP32, and rounded once more to D's type. The same call gives the same bits every time.
///
/// The fastest kernels need 1x128 scales on A and 128x128 on B, K contiguous in both, and their addresses and other
/// strides multiples of 16 bytes. Anything else takes a slower kernel, which fg_gemm_query reports.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_gemm(
    context: *const fg_context,
    args: *const fg_gemm_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_gemm", || unsafe { borrow(context)?.gemm(&convert(args)?, Stream(stream)) })
}

/// Returns FG_OK if fg_gemm supports these arguments, and fills `info`, unless that is NULL, with the workspace
/// size and the plan. The tensors' pointers may be NULL, which counts as aligned.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_gemm_query(
    context: *const fg_context,
    args: *const fg_gemm_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_gemm_query", || unsafe { report(&borrow(context)?.explain_gemm(&convert(args)?)?, info) })
}
