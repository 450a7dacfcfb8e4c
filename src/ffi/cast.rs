use std::ffi::c_void;

use super::boundary::{self, Versioned, fg_status, guard};
use super::context::{borrow, fg_context};
use super::grouped::group_layout;
use super::query::{fg_plan_info, report};
use super::tensor::{fg_operand, fg_options, fg_tensor, read_args};
use crate::cuda::Stream;
use crate::problem::{ConvertScales, Dequantize, KGroups, Quantize};
use crate::types::Result;

/// The arguments of fg_quantize.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_quantize_args {
    /// sizeof(fg_quantize_args).
    pub struct_size: u64,
    /// It needs no workspace, and its kernel cannot be forced.
    pub options: fg_options,
    /// [rows, K], after an optional batch axis: FG_BF16, FG_F16 or FG_F32.
    pub values: fg_tensor,
    /// FG_E4M3 or FG_E2M1 data of the same shape, and FG_F32, FG_UE8M0 or FG_UE8M0X4 scales. The block may have any
    /// size: 1x128, the default, is per token; 128x128 per block; 128x1 per channel. For FG_E2M1 the default is 1x32.
    pub output: fg_operand,
    /// Unless 0, FG_F32 scales are rounded up to powers of two, as the other types always are.
    pub power_of_two_scales: u32,
    /// Must be 0.
    pub reserved: u32,
    /// A block's largest magnitude counts as no less than this. DeepGEMM's casts have 1e-4.
    pub least_magnitude: f32,
    /// Unless 0, that magnitude is multiplied by 1 / 448 or 1 / 6, as torch divides on a GPU. A scale's last bit may differ.
    pub scale_by_reciprocal: u32,
    /// Optional: groups along K, as for fg_k_grouped_gemm. Each of the G groups then starts a block, and a column of
    /// scales, of its own. The output is FG_E4M3 in 1x128 blocks with no batch axis, and has ceil(K / 128) + G columns of
    /// FG_F32 or FG_UE8M0 scales. Columns that no group takes are not written.
    pub layout: fg_tensor,
    /// With a layout, as for fg_k_grouped_gemm.
    pub layout_kind: u32,
    /// Likewise.
    pub alignment: u32,
}

impl Versioned for fg_quantize_args {
    const FIRST_SIZE: usize = 352;
}

/// The arguments of fg_dequantize.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_dequantize_args {
    /// sizeof(fg_dequantize_args).
    pub struct_size: u64,
    /// As for fg_quantize.
    pub options: fg_options,
    /// As the output of fg_quantize. The scales may also be FG_BF16 or FG_F16.
    pub input: fg_operand,
    /// The output, of the data's shape: FG_BF16, FG_F16 or FG_F32.
    pub values: fg_tensor,
}

impl Versioned for fg_dequantize_args {
    const FIRST_SIZE: usize = 344;
}

/// The arguments of fg_convert_scales.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_convert_scales_args {
    /// sizeof(fg_convert_scales_args).
    pub struct_size: u64,
    /// As for fg_quantize.
    pub options: fg_options,
    /// [rows, blocks], after an optional batch axis, of any type that scales can have.
    pub input: fg_tensor,
    /// FG_F32, FG_UE8M0 or FG_UE8M0X4, in any strides. The spare bytes of a row's last word are zeroed.
    pub output: fg_tensor,
    /// Row i of the output is row i / repeat_rows of the input. 0 counts as 1.
    pub repeat_rows: u32,
    /// Must be 0.
    pub reserved: u32,
}

impl Versioned for fg_convert_scales_args {
    const FIRST_SIZE: usize = 240;
}

unsafe fn convert_quantize<'a>(args: *const fg_quantize_args) -> Result<Quantize<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    boundary::check_reserved("args", &[args.reserved])?;
    let (values, output) = (args.values.required("values", "")?, args.output.convert("output")?);
    let groups = match args.layout.optional("layout", "")? {
        Some(layout) => {
            Some(KGroups { layout, layout_kind: group_layout(args.layout_kind)?, alignment: args.alignment })
        }
        None => None,
    };
    Ok(Quantize {
        values,
        output,
        power_of_two_scales: args.power_of_two_scales != 0,
        least_magnitude: args.least_magnitude,
        scale_by_reciprocal: args.scale_by_reciprocal != 0,
        groups,
        options,
    })
}

/// Gives each block the scale s = largest magnitude / 448, or / 6 for FG_E2M1, but no less than 2^-126; and each value
/// the code nearest to value * (1 / s). Ties go to the even code, and FG_E2M1 has no -0.
/// A block of zeros gives zeros. A block with a NaN or an infinity gets a NaN scale, so that all of it reads as NaN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_quantize(
    context: *const fg_context,
    args: *const fg_quantize_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_quantize", || unsafe { borrow(context)?.quantize(&convert_quantize(args)?, Stream(stream)) })
}

/// As fg_gemm_query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_quantize_query(
    context: *const fg_context,
    args: *const fg_quantize_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_quantize_query", || unsafe {
        report(&borrow(context)?.explain_quantize(&convert_quantize(args)?)?, info)
    })
}

/// Writes each code times its block's scale, multiplied in FP32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_dequantize(
    context: *const fg_context,
    args: *const fg_dequantize_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_dequantize", || unsafe {
        let (args, options) = read_args(args)?;
        let (input, values) = (args.input.convert("input")?, args.values.required("values", "")?);
        borrow(context)?.dequantize(&Dequantize { input, values, options }, Stream(stream))
    })
}

/// Copies scales into another type or layout: it packs, unpacks and transposes. No product here needs that.
/// In UE8M0, zero becomes the smallest scale, and any other value that is no power of two becomes NaN.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_convert_scales(
    context: *const fg_context,
    args: *const fg_convert_scales_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_convert_scales", || unsafe {
        let (args, options) = read_args(args)?;
        boundary::check_reserved("args", &[args.reserved])?;
        let (input, output) = (args.input.required("input", "")?, args.output.required("output", "")?);
        let converted = ConvertScales { input, output, repeat_rows: args.repeat_rows, options };
        borrow(context)?.convert_scales(&converted, Stream(stream))
    })
}

/// The smallest extent from `extent` up whose elements fill a multiple of 16 bytes: the pitch that TMA needs.
/// It is -1 unless `extent` is from 0 to 2^62 and `element_bytes` is 1, 2, 4, 8 or 16.
#[unsafe(no_mangle)]
pub extern "C" fn fg_tma_aligned_size(extent: i64, element_bytes: u32) -> i64 {
    let is_valid = (0..=1 << 62).contains(&extent) && element_bytes.is_power_of_two() && element_bytes <= 16;
    if is_valid { (extent as u64).next_multiple_of((16 / element_bytes).into()) as i64 } else { -1 }
}
