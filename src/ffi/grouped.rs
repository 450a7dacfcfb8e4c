use std::ffi::c_void;

use super::boundary::{self, Versioned, fg_status, guard};
use super::context::{borrow, fg_context};
use super::query::{fg_plan_info, report};
use super::tensor::{fg_operand, fg_options, fg_tensor, read_args};
use crate::cuda::Stream;
use crate::problem::{GroupLayout, GroupedGemm, MaskedGemm};
use crate::types::{Result, invalid, unsupported};

/// The layout is [M]: the group of each row. A row whose id is no group's, such as -1, is dead. Any order gives the
/// right result, but each run of equal ids takes its own tiles.
pub const FG_LAYOUT_IDS: u32 = 1;
/// The layout is [G]: the row where each group ends. A group starts at the furthest end before it, rounded up to the
/// alignment; the first starts at 0.
pub const FG_LAYOUT_ENDS: u32 = 2;
/// The layout is [G + 1]: group g has the rows from the furthest of offsets 0 to g, up to offset g + 1.
pub const FG_LAYOUT_OFFSETS: u32 = 3;
/// The layout is [G]: the size of each group. They follow each other from 0, and a size below 0 counts as 0.
pub const FG_LAYOUT_SIZES: u32 = 4;

/// The arguments of fg_grouped_gemm.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_grouped_gemm_args {
    /// sizeof(fg_grouped_gemm_args).
    pub struct_size: u64,
    /// As for fg_gemm.
    pub options: fg_options,
    /// [M, K].
    pub a: fg_operand,
    /// [G, N, K], with G at most 16384.
    pub b: fg_operand,
    /// The output: [M, N].
    pub d: fg_tensor,
    /// FG_I32 or FG_I64, on the context's device. Ends and offsets are clamped to [0, M].
    pub layout: fg_tensor,
    /// An FG_LAYOUT_ constant.
    pub layout_kind: u32,
    /// Of the groups' first rows; 0 is the default, 128. Offsets and sizes have none. With ids, UINT32_MAX makes
    /// `zero_padding` reach every dead row.
    pub alignment: u32,
    /// Unless 0, dead rows that share an aligned block with a live row are zeroed.
    pub zero_padding: u32,
    /// The rows of a typical group, or 0. It only guides the choice of kernel.
    pub expected_rows: u32,
    /// Optional: [G, N], added to each live row of its group.
    pub bias: fg_tensor,
}

impl Versioned for fg_grouped_gemm_args {
    const FIRST_SIZE: usize = 712;
}

/// The arguments of fg_masked_gemm.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_masked_gemm_args {
    /// sizeof(fg_masked_gemm_args).
    pub struct_size: u64,
    /// As for fg_gemm.
    pub options: fg_options,
    /// [G, capacity, K].
    pub a: fg_operand,
    /// [G, N, K], with G at most 16384.
    pub b: fg_operand,
    /// The output: [G, capacity, N].
    pub d: fg_tensor,
    /// [G], FG_I32 or FG_I64, on the context's device. They are clamped to [0, capacity].
    pub counts: fg_tensor,
    /// A typical count, or 0. It only guides the choice of kernel.
    pub expected_rows: u32,
    /// Must be 0.
    pub reserved: u32,
    /// Optional: G * ceil(capacity / 64) or more FG_I32 side by side, for a kernel that consumes D while this one runs.
    /// Entry g * ceil(capacity / 64) + i grows by N in all, with release order, as the live rows from 64 i to 64 i + 63
    /// of group g reach memory. If none of them is live it stays as it is. The caller zeroes it beforehand.
    pub signal: fg_tensor,
}

impl Versioned for fg_masked_gemm_args {
    const FIRST_SIZE: usize = 624;
}

pub(super) fn group_layout(kind: u32) -> Result<GroupLayout> {
    match kind {
        FG_LAYOUT_IDS => Ok(GroupLayout::Ids),
        FG_LAYOUT_ENDS => Ok(GroupLayout::Ends),
        FG_LAYOUT_OFFSETS => Ok(GroupLayout::Offsets),
        FG_LAYOUT_SIZES => Ok(GroupLayout::Sizes),
        0 => Err(invalid!(
            "layout_kind is 0, but must be FG_LAYOUT_IDS, FG_LAYOUT_ENDS, FG_LAYOUT_OFFSETS or FG_LAYOUT_SIZES"
        )),
        other => Err(unsupported!("layout_kind is {other}, which this version does not know")),
    }
}

unsafe fn convert_grouped<'a>(args: *const fg_grouped_gemm_args) -> Result<GroupedGemm<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    let kind = group_layout(args.layout_kind)?;
    let (a, b, d, layout) =
        (args.a.convert("a")?, args.b.convert("b")?, args.d.required("d", "")?, args.layout.required("layout", "")?);
    let (alignment, zero_padding, expected_rows) = (args.alignment, args.zero_padding != 0, args.expected_rows);
    let bias = args.bias.optional("bias", "")?;
    Ok(GroupedGemm { alignment, zero_padding, expected_rows, bias, options, ..GroupedGemm::new(a, b, d, layout, kind) })
}

unsafe fn convert_masked<'a>(args: *const fg_masked_gemm_args) -> Result<MaskedGemm<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    boundary::check_reserved("args", &[args.reserved])?;
    let (a, b, d, counts) =
        (args.a.convert("a")?, args.b.convert("b")?, args.d.required("d", "")?, args.counts.required("counts", "")?);
    Ok(MaskedGemm {
        a,
        b,
        d,
        counts,
        expected_rows: args.expected_rows,
        signal: args.signal.optional("signal", "")?,
        options,
    })
}

/// Multiplies each live row of A by its group's matrix of B, with the types and rounding of fg_gemm. Dead rows of A
/// and of its scales may hold any bits, and those of D are not written. The layout is read when the kernel runs, so
/// it may change between replays of a graph; no content of it can cause a fault.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_grouped_gemm(
    context: *const fg_context,
    args: *const fg_grouped_gemm_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_grouped_gemm", || unsafe { borrow(context)?.grouped_gemm(&convert_grouped(args)?, Stream(stream)) })
}

/// As fg_gemm_query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_grouped_gemm_query(
    context: *const fg_context,
    args: *const fg_grouped_gemm_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_grouped_gemm_query", || unsafe {
        report(&borrow(context)?.explain_grouped_gemm(&convert_grouped(args)?)?, info)
    })
}

/// Multiplies the first counts[g] rows of A[g] by B[g]. Later rows are dead, as for fg_grouped_gemm.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_masked_gemm(
    context: *const fg_context,
    args: *const fg_masked_gemm_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_masked_gemm", || unsafe { borrow(context)?.masked_gemm(&convert_masked(args)?, Stream(stream)) })
}

/// As fg_gemm_query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_masked_gemm_query(
    context: *const fg_context,
    args: *const fg_masked_gemm_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_masked_gemm_query", || unsafe {
        report(&borrow(context)?.explain_masked_gemm(&convert_masked(args)?)?, info)
    })
}
