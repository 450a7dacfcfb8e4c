use std::ffi::c_void;

use super::boundary::{Versioned, fg_status, guard};
use super::context::{borrow, fg_context};
use super::tensor::{fg_options, fg_tensor, read_args};
use crate::cuda::Stream;
use crate::problem::RepackFp4;
use crate::types::Result;

/// The arguments of fg_repack_fp4.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_repack_fp4_args {
    /// sizeof(fg_repack_fp4_args).
    pub struct_size: u64,
    /// Settings for this call.
    pub options: fg_options,
    /// [N, K] or [batches, N, K] of plain FG_E2M1. 32 divides K.
    pub input: fg_tensor,
    /// Shaped as the input, and may be exactly the input.
    pub output: fg_tensor,
}

impl Versioned for fg_repack_fp4_args {
    const FIRST_SIZE: usize = 232;
}

unsafe fn convert<'a>(args: *const fg_repack_fp4_args) -> Result<RepackFp4<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    Ok(RepackFp4 { input: args.input.required("input", "")?, output: args.output.required("output", "")?, options })
}

/// Rewrites FP4 weights in a layout that the kernels expand faster. Pass them on with the same scales, and with
/// FG_PACKING_FP4_V1. Nothing in the bytes tells the two layouts apart, so store the packing with them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_repack_fp4(
    context: *const fg_context,
    args: *const fg_repack_fp4_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_repack_fp4", || unsafe { borrow(context)?.repack_fp4(&convert(args)?, Stream(stream)) })
}
