use std::ffi::c_void;

use super::boundary::{Versioned, fg_status, guard};
use super::context::{borrow, fg_context};
use super::grouped::group_layout;
use super::query::{fg_plan_info, report};
use super::tensor::{fg_operand, fg_options, fg_tensor, read_args};
use crate::cuda::Stream;
use crate::problem::KGroupedGemm;
use crate::types::Result;

/// The arguments of fg_k_grouped_gemm.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_k_grouped_gemm_args {
    /// sizeof(fg_k_grouped_gemm_args).
    pub struct_size: u64,
    /// FG_E4M3 needs workspace.
    pub options: fg_options,
    /// [M, K], where K covers all the groups. FG_E4M3 has 1x128 scales, in one of two layouts:
    /// - By groups, as fg_quantize writes them when it gets the layout: each group takes ceil(size / 128) columns, one
    ///   group after the other. FG_PACKING_SCALES_BY_GROUPS and FG_PACKING_BY_GROUPS say so, and so does any count of
    ///   columns but ceil(K / 128).
    /// - On the grid, as in any other product. FG_PACKING_SCALES_ON_GRID on both operands says so, and so do
    ///   ceil(K / 128) columns that would not be enough by groups.
    ///
    /// Where nothing says which, the two must agree, as they do when 128 divides the sizes. A group for which they do
    /// not, or whose scales run out, makes a CPU context refuse the call. A GPU, which alone sees the layout, gives that
    /// group NaN.
    pub a: fg_operand,
    /// [N, K], likewise.
    pub b: fg_operand,
    /// The output: [G, M, N], with G at most 16384.
    pub d: fg_tensor,
    /// Optional, as for fg_gemm.
    pub c: fg_tensor,
    /// FG_I32 or FG_I64, on the context's device. It counts columns, and is clamped to [0, K].
    pub layout: fg_tensor,
    /// FG_LAYOUT_SIZES, FG_LAYOUT_ENDS or FG_LAYOUT_OFFSETS.
    pub layout_kind: u32,
    /// Of the groups' first columns, for FG_LAYOUT_ENDS; 0 is the default, 128.
    pub alignment: u32,
}

impl Versioned for fg_k_grouped_gemm_args {
    const FIRST_SIZE: usize = 704;
}

unsafe fn convert<'a>(args: *const fg_k_grouped_gemm_args) -> Result<KGroupedGemm<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    Ok(KGroupedGemm {
        a: args.a.convert("a")?,
        b: args.b.convert("b")?,
        d: args.d.required("d", "")?,
        c: args.c.optional("c", "")?,
        layout: args.layout.required("layout", "")?,
        layout_kind: group_layout(args.layout_kind)?,
        alignment: args.alignment,
        options,
    })
}

/// D[g] = A_g * B_g^T + C[g], where A_g and B_g are group g's columns: the gradients of experts' weights. Groups may have
/// any size, 0 included, and columns outside them may hold any bits. The fastest 16-bit kernels need A and B contiguous
/// across their rows, as when they are stored [K, M] and [K, N].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_k_grouped_gemm(
    context: *const fg_context,
    args: *const fg_k_grouped_gemm_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_k_grouped_gemm", || unsafe { borrow(context)?.k_grouped_gemm(&convert(args)?, Stream(stream)) })
}

/// As fg_gemm_query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_k_grouped_gemm_query(
    context: *const fg_context,
    args: *const fg_k_grouped_gemm_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_k_grouped_gemm_query", || unsafe {
        report(&borrow(context)?.explain_k_grouped_gemm(&convert(args)?)?, info)
    })
}
