use std::ffi::c_void;

use super::boundary::{Versioned, check_reserved, fg_status, guard};
use super::context::{borrow, fg_context};
use super::query::{fg_plan_info, report};
use super::tensor::{fg_options, fg_tensor, read_args};
use crate::cuda::Stream;
use crate::problem::{IndexerLogits, IndexerSchedule, PagedIndexerLogits};
use crate::types::Result;

/// The arguments of fg_indexer_logits.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_indexer_logits_args {
    /// sizeof(fg_indexer_logits_args).
    pub struct_size: u64,
    /// Settings for this call.
    pub options: fg_options,
    /// [S, H, D], FG_E4M3, with H up to 64 and D 32, 64 or 128.
    pub queries: fg_tensor,
    /// [keys, D], FG_E4M3.
    pub keys: fg_tensor,
    /// [keys], FG_F32.
    pub key_scales: fg_tensor,
    /// [S, H], FG_F32, FG_BF16 or FG_F16.
    pub weights: fg_tensor,
    /// Optional: [S], FG_I32 or FG_I64, the first key of each query's window. The default is 0.
    pub starts: fg_tensor,
    /// [S], FG_I32 or FG_I64: the key after each window.
    pub ends: fg_tensor,
    /// The output: [S, width], FG_F32, FG_BF16 or FG_F16.
    pub logits: fg_tensor,
    /// Unless 0, key j goes in column j - starts[i], and not in column j.
    pub compressed: u32,
    /// Unless 0, columns outside the window get -infinity. Otherwise they are not written.
    pub fill: u32,
}

impl Versioned for fg_indexer_logits_args {
    const FIRST_SIZE: usize = 640;
}

unsafe fn convert<'a>(args: *const fg_indexer_logits_args) -> Result<IndexerLogits<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    Ok(IndexerLogits {
        queries: args.queries.required("queries", "")?,
        keys: args.keys.required("keys", "")?,
        key_scales: args.key_scales.required("key_scales", "")?,
        weights: args.weights.required("weights", "")?,
        starts: args.starts.optional("starts", "")?,
        ends: args.ends.required("ends", "")?,
        logits: args.logits.required("logits", "")?,
        compressed: args.compressed != 0,
        fill: args.fill != 0,
        options,
    })
}

/// logits[i][j] = key_scales[j] * the sum over h of weights[i][h] * max(0, queries[i][h] . keys[j]), for the keys of query
/// i's window. Windows are cut to the keys and to the width, and keys outside them may hold any bits. On a GPU, queries,
/// keys and key_scales need a contiguous last axis, and addresses and other strides that are multiples of 16 bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_indexer_logits(
    context: *const fg_context,
    args: *const fg_indexer_logits_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_indexer_logits", || unsafe { borrow(context)?.indexer_logits(&convert(args)?, Stream(stream)) })
}

/// As fg_gemm_query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_indexer_logits_query(
    context: *const fg_context,
    args: *const fg_indexer_logits_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_indexer_logits_query", || unsafe {
        report(&borrow(context)?.explain_indexer_logits(&convert(args)?)?, info)
    })
}

/// The arguments of fg_paged_indexer_logits.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_paged_indexer_logits_args {
    /// sizeof(fg_paged_indexer_logits_args).
    pub struct_size: u64,
    /// Settings for this call.
    pub options: fg_options,
    /// [B, T, H, D]: T queries for each request.
    pub queries: fg_tensor,
    /// [pages, P, D], with P a multiple of 16.
    pub keys: fg_tensor,
    /// [pages, P]. They may lie between the pages of `keys`.
    pub key_scales: fg_tensor,
    /// [B, T, H].
    pub weights: fg_tensor,
    /// [B, T], FG_I32 or FG_I64: each query sees the keys before this one.
    pub lengths: fg_tensor,
    /// [B, pages of a request], FG_I32 or FG_I64. A page that does not exist gives logits of 0.
    pub page_table: fg_tensor,
    /// Optional, from fg_indexer_schedule. It balances requests of different lengths; whatever it holds, the logits
    /// are the same.
    pub schedule: fg_tensor,
    /// The output: [B, T, width].
    pub logits: fg_tensor,
    /// As for fg_indexer_logits.
    pub fill: u32,
    /// Must be 0.
    pub reserved: u32,
}

impl Versioned for fg_paged_indexer_logits_args {
    const FIRST_SIZE: usize = 720;
}

unsafe fn convert_paged<'a>(args: *const fg_paged_indexer_logits_args) -> Result<PagedIndexerLogits<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    check_reserved("args", &[args.reserved])?;
    Ok(PagedIndexerLogits {
        queries: args.queries.required("queries", "")?,
        keys: args.keys.required("keys", "")?,
        key_scales: args.key_scales.required("key_scales", "")?,
        weights: args.weights.required("weights", "")?,
        lengths: args.lengths.required("lengths", "")?,
        page_table: args.page_table.required("page_table", "")?,
        schedule: args.schedule.optional("schedule", "")?,
        logits: args.logits.required("logits", "")?,
        fill: args.fill != 0,
        options,
    })
}

/// As fg_indexer_logits, where key j of request b is in slot j % P of page page_table[b][j / P].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_paged_indexer_logits(
    context: *const fg_context,
    args: *const fg_paged_indexer_logits_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_paged_indexer_logits", || unsafe {
        borrow(context)?.paged_indexer_logits(&convert_paged(args)?, Stream(stream))
    })
}

/// As fg_gemm_query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_paged_indexer_logits_query(
    context: *const fg_context,
    args: *const fg_paged_indexer_logits_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_paged_indexer_logits_query", || unsafe {
        report(&borrow(context)?.explain_paged_indexer_logits(&convert_paged(args)?)?, info)
    })
}

/// The arguments of fg_indexer_schedule.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_indexer_schedule_args {
    /// sizeof(fg_indexer_schedule_args).
    pub struct_size: u64,
    /// Settings for this call.
    pub options: fg_options,
    /// [B, T], FG_I32 or FG_I64.
    pub lengths: fg_tensor,
    /// The output: [parts + 1, 2], FG_I32. Take a part for each SM.
    pub schedule: fg_tensor,
}

impl Versioned for fg_indexer_schedule_args {
    const FIRST_SIZE: usize = 232;
}

unsafe fn convert_schedule<'a>(args: *const fg_indexer_schedule_args) -> Result<IndexerSchedule<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    Ok(IndexerSchedule {
        lengths: args.lengths.required("lengths", "")?,
        schedule: args.schedule.required("schedule", "")?,
        options,
    })
}

/// Cuts each request's longest length into segments of 256 keys, and shares them out evenly. Row i of the schedule is the
/// request and the segment at which part i starts, and the last row is (B, 0). One schedule serves all layers.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_indexer_schedule(
    context: *const fg_context,
    args: *const fg_indexer_schedule_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_indexer_schedule", || unsafe {
        borrow(context)?.indexer_schedule(&convert_schedule(args)?, Stream(stream))
    })
}
