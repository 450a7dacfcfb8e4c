use std::ffi::c_void;

use super::boundary::{Versioned, check_reserved, fg_status, guard};
use super::context::{borrow, fg_context};
use super::query::{fg_plan_info, report};
use super::tensor::{fg_operand, fg_options, fg_tensor, read_args};
use crate::cuda::Stream;
use crate::problem::{Moe, MoeCombine, MoeGateUp, MoeRoute, Swiglu};
use crate::types::Result;

/// An expert's activation: g * sigmoid(alpha * g) * (u + beta), where g = min(gate, limit) and u is up clamped to
/// [-limit, limit]. All zeros give silu(gate) * up. For gpt-oss it is {1, 7, 1.702, 1}.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_swiglu {
    /// Gate and up rows take turns in runs of this many, gate first. With 0, all gate rows come first.
    pub interleave: u32,
    /// 0 for none.
    pub limit: f32,
    /// 0 counts as 1.
    pub alpha: f32,
    /// Added to up.
    pub beta: f32,
    /// Must be 0.
    pub reserved: [u32; 4],
}

impl fg_swiglu {
    fn convert(&self) -> Result<Swiglu> {
        check_reserved("activation", &self.reserved)?;
        let (default, or) = (Swiglu::default(), |stated: f32, default| if stated == 0.0 { default } else { stated });
        let (limit, alpha) = (or(self.limit, default.limit), or(self.alpha, default.alpha));
        Ok(Swiglu { interleave: self.interleave, limit, alpha, beta: self.beta })
    }
}

/// The arguments of fg_moe. T is the tokens, E the experts here, H the model's width and I an expert's.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_moe_args {
    /// sizeof(fg_moe_args).
    pub struct_size: u64,
    /// Settings for this call.
    pub options: fg_options,
    /// [T, H]: FG_BF16, FG_F16 or FG_F32, or FG_E4M3 with scales. With 16-bit weights it has their type. With GGUF
    /// weights it is rounded to FG_BF16, and so is the activation.
    pub tokens: fg_operand,
    /// As for fg_moe_route.
    pub ids: fg_tensor,
    /// [T, top_k]: what each choice counts for.
    pub weights: fg_tensor,
    /// [E, 2I, H], in any format of B.
    pub gate_up: fg_operand,
    /// [E, H, I], in any format of B.
    pub down: fg_operand,
    /// The output: [T, H].
    pub output: fg_tensor,
    /// Optional: [E, 2I].
    pub gate_up_bias: fg_tensor,
    /// Optional: [E, H].
    pub down_bias: fg_tensor,
    /// Optional, as for fg_moe_route.
    pub expert_map: fg_tensor,
    /// Between the two products.
    pub activation: fg_swiglu,
    /// As for fg_linear, for what the layer quantises: the activation, and tokens that have no scales.
    pub block_k: u32,
    /// As for fg_linear.
    pub power_of_two_scales: u32,
    /// Unless 0, the weights multiply the activation before it is quantised, and not the expert's result. There is then
    /// no down_bias.
    pub weights_before_down: u32,
    /// Must be 0.
    pub reserved: u32,
}

impl Versioned for fg_moe_args {
    const FIRST_SIZE: usize = 1176;
}

unsafe fn convert_layer<'a>(args: *const fg_moe_args) -> Result<Moe<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    check_reserved("args", &[args.reserved])?;
    Ok(Moe {
        tokens: args.tokens.convert("tokens")?,
        ids: args.ids.required("ids", "")?,
        weights: args.weights.required("weights", "")?,
        gate_up: args.gate_up.convert("gate_up")?,
        down: args.down.convert("down")?,
        output: args.output.required("output", "")?,
        gate_up_bias: args.gate_up_bias.optional("gate_up_bias", "")?,
        down_bias: args.down_bias.optional("down_bias", "")?,
        expert_map: args.expert_map.optional("expert_map", "")?,
        activation: args.activation.convert()?,
        block_k: args.block_k,
        power_of_two_scales: args.power_of_two_scales != 0,
        weights_before_down: args.weights_before_down != 0,
        options,
    })
}

/// Writes each token's weighted sum over its experts of down(swiglu(gate_up(token))), or zeros if it has none. It runs
/// fg_quantize, fg_moe_route, fg_moe_gate_up, fg_grouped_gemm and fg_moe_combine. An expert's result is FG_F32, unless
/// the output is FG_BF16, and hidden rows are scaled to fit FG_F16 experts, so only the output can overflow. On a GPU it
/// needs workspace, and a forced kernel is the first product's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_moe(
    context: *const fg_context,
    args: *const fg_moe_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_moe", || unsafe { borrow(context)?.moe(&convert_layer(args)?, Stream(stream)) })
}

/// As fg_gemm_query.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_moe_query(
    context: *const fg_context,
    args: *const fg_moe_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_moe_query", || unsafe { report(&borrow(context)?.explain_moe(&convert_layer(args)?)?, info) })
}

/// The arguments of fg_moe_route.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_moe_route_args {
    /// sizeof(fg_moe_route_args).
    pub struct_size: u64,
    /// Settings for this call.
    pub options: fg_options,
    /// [T, top_k], FG_I32 or FG_I64. A choice that is no expert here, such as -1, is skipped.
    pub ids: fg_tensor,
    /// Optional, FG_I32 or FG_I64: for each id, the expert here or any other value. Ids past its end are skipped.
    pub expert_map: fg_tensor,
    /// Optional: [T, top_k], only to be sorted into row_weights.
    pub weights: fg_tensor,
    /// An output, [E + 1] of FG_I32 or FG_I64: where each expert's rows start, and the last one's end.
    pub offsets: fg_tensor,
    /// An output, [T * top_k] of FG_I32 or FG_I64: each row's token, or -1.
    pub sources: fg_tensor,
    /// An output, [T, top_k] of FG_I32 or FG_I64: each choice's row, or -1.
    pub places: fg_tensor,
    /// An output that comes with weights, [T * top_k]: each row's weight, or 0.
    pub row_weights: fg_tensor,
}

impl Versioned for fg_moe_route_args {
    const FIRST_SIZE: usize = 632;
}

unsafe fn convert_route<'a>(args: *const fg_moe_route_args) -> Result<MoeRoute<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    Ok(MoeRoute {
        ids: args.ids.required("ids", "")?,
        expert_map: args.expert_map.optional("expert_map", "")?,
        weights: args.weights.optional("weights", "")?,
        offsets: args.offsets.required("offsets", "")?,
        sources: args.sources.required("sources", "")?,
        places: args.places.required("places", "")?,
        row_weights: args.row_weights.optional("row_weights", "")?,
        options,
    })
}

/// Sorts the tokens' choices into rows by expert, with no padding. Within an expert they keep their order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_moe_route(
    context: *const fg_context,
    args: *const fg_moe_route_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_moe_route", || unsafe { borrow(context)?.moe_route(&convert_route(args)?, Stream(stream)) })
}

/// The arguments of fg_moe_gate_up.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_moe_gate_up_args {
    /// sizeof(fg_moe_gate_up_args).
    pub struct_size: u64,
    /// Settings for this call.
    pub options: fg_options,
    /// [T, H], as A of a product.
    pub tokens: fg_operand,
    /// [E, 2I, H].
    pub gate_up: fg_operand,
    /// [E + 1], as FG_LAYOUT_OFFSETS.
    pub offsets: fg_tensor,
    /// The output, [R, I]: 16-bit, or FG_E4M3 with 1x128 or 1x32 scales. Rows outside the experts' are not written.
    pub hidden: fg_operand,
    /// Optional, [R] of FG_I32 or FG_I64: each row's token; one that does not exist reads as zeros. Without it, row i is token i.
    pub sources: fg_tensor,
    /// Optional: [E, 2I].
    pub gate_up_bias: fg_tensor,
    /// Optional, [R]: multiplies the activation.
    pub row_weights: fg_tensor,
    /// Between the product and the quantising.
    pub activation: fg_swiglu,
    /// As for fg_quantize.
    pub power_of_two_scales: u32,
    /// Must be 0.
    pub reserved: u32,
}

impl Versioned for fg_moe_gate_up_args {
    const FIRST_SIZE: usize = 1008;
}

unsafe fn convert_gate_up<'a>(args: *const fg_moe_gate_up_args) -> Result<MoeGateUp<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    check_reserved("args", &[args.reserved])?;
    Ok(MoeGateUp {
        tokens: args.tokens.convert("tokens")?,
        gate_up: args.gate_up.convert("gate_up")?,
        offsets: args.offsets.required("offsets", "")?,
        hidden: args.hidden.convert("hidden")?,
        sources: args.sources.optional("sources", "")?,
        gate_up_bias: args.gate_up_bias.optional("gate_up_bias", "")?,
        row_weights: args.row_weights.optional("row_weights", "")?,
        activation: args.activation.convert()?,
        power_of_two_scales: args.power_of_two_scales != 0,
        options,
    })
}

/// Multiplies each row's token by its expert's gate and up weights, and writes the activation, which is worked out in FP32.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_moe_gate_up(
    context: *const fg_context,
    args: *const fg_moe_gate_up_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_moe_gate_up", || unsafe { borrow(context)?.moe_gate_up(&convert_gate_up(args)?, Stream(stream)) })
}

/// As fg_gemm_query. On the hopper path, only a call that it reports as slow needs workspace.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_moe_gate_up_query(
    context: *const fg_context,
    args: *const fg_moe_gate_up_args,
    info: *mut fg_plan_info,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_moe_gate_up_query", || unsafe {
        report(&borrow(context)?.explain_moe_gate_up(&convert_gate_up(args)?)?, info)
    })
}

/// The arguments of fg_moe_combine.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct fg_moe_combine_args {
    /// sizeof(fg_moe_combine_args).
    pub struct_size: u64,
    /// Settings for this call.
    pub options: fg_options,
    /// [R, H].
    pub rows: fg_tensor,
    /// [T, top_k], FG_I32 or FG_I64: each choice's row. One that does not exist is skipped.
    pub places: fg_tensor,
    /// Optional, [T, top_k]; all 1 if absent.
    pub weights: fg_tensor,
    /// The output: [T, H].
    pub output: fg_tensor,
}

impl Versioned for fg_moe_combine_args {
    const FIRST_SIZE: usize = 392;
}

unsafe fn convert_combine<'a>(args: *const fg_moe_combine_args) -> Result<MoeCombine<'a>> {
    // SAFETY: the caller's duty.
    let (args, options) = unsafe { read_args(args)? };
    Ok(MoeCombine {
        rows: args.rows.required("rows", "")?,
        places: args.places.required("places", "")?,
        weights: args.weights.optional("weights", "")?,
        output: args.output.required("output", "")?,
        options,
    })
}

/// Writes each token's weighted sum of its rows, added in FP32 in the order of its choices.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn fg_moe_combine(
    context: *const fg_context,
    args: *const fg_moe_combine_args,
    stream: *mut c_void,
) -> fg_status {
    // SAFETY: the caller's duty.
    guard("fg_moe_combine", || unsafe { borrow(context)?.moe_combine(&convert_combine(args)?, Stream(stream)) })
}
