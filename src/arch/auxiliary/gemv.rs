//! Deals the rows of one token's weights out to blocks. kernels/gemv has the terms.

use zerocopy::{Immutable, IntoBytes};

use super::kernels::{GEMVS, GemvFormat};
use super::moe::other_terms;
use crate::arch::launch::{Grid, Launch};
use crate::spec::formats::{BLOCK_BYTES, Format};
use crate::spec::params::gemv::{self as params, DOWN_STAGES, GATE_UP_STAGES, GEMV_WARPS, STRIP_ROWS, WARP_STEPS};
use crate::spec::params::view::{Divisor, ElementType, View as ViewParam};
use crate::steps::gemv::Gemv;
use crate::steps::moe::{GateUpWeights, Weights};
use crate::steps::operand::ScaledView;
use crate::steps::view::{FLOAT_TYPES, View, param};
use crate::types::{DType, Gpu, Operand, Options, Packing, Path};

const HALF_ROWS: u32 = STRIP_ROWS / 2;
const BLOCK_STEPS: u32 = GEMV_WARPS * WARP_STEPS;
/// Eight rows' distance fits 32 bits.
const MOST_ROW_STRIDE: i64 = 1 << 26;
/// Of a block of the first kernel. With more MXFP4, the products' kernels for FP8 tokens win by their cheaper decoding.
const MOST_MXFP4_STEPS: u32 = 88;

/// Larger blocks of weights are near the floor on the products' kernels too.
pub(crate) fn suits_gemv(step: &Gemv, options: &Options, gpu: &Gpu) -> bool {
    let (first, token, swiglu) = (first_matrix(step), step.token.data, step.activation.swiglu);
    let (Some(format), hidden) = (format_of(&first), step.activation.hidden) else { return false };
    // A kernel's matrices all find their scales as its first does.
    let is_readable = |weights: &ScaledView, first: &ScaledView| {
        let (bytes, rows) = (weights.bytes(), weights.data.sizes()[1]);
        format_of(weights) == Some(format)
            && (!has_own_scales(format) || own_scales(weights).is_some_and(|own| Some(own) == own_scales(first)))
            && !bytes.is_empty()
            && weights.data.rows_are_contiguous()
            && bytes.tma_misfit().is_none()
            && weights.views().all(|view| view.strides[1].abs() < MOST_ROW_STRIDE)
            && rows.is_multiple_of(STRIP_ROWS)
            && weights.k() % 16 == 0
            && bytes.extents[2] % 16 == 0
    };
    let is_quantized = hidden.scales.is_some();
    let has_usual_tokens = (hidden.block_k, step.token.block_k) == (128, 128)
        && match format {
            GemvFormat::E4m3 | GemvFormat::E4m3ByChannel => is_quantized,
            GemvFormat::Bf16 | GemvFormat::Int4 => hidden.data.dtype == DType::BF16,
            GemvFormat::Mxfp4 | GemvFormat::RepackedMxfp4 => {
                is_quantized || (hidden.data.dtype == DType::BF16 && step.token.scales.is_none())
            }
        };
    let strides = |weights: &ScaledView| {
        (weights.data.strides, weights.scales.filter(|_| has_own_scales(format)).map(|scales| scales.strides))
    };
    let suits = |Weights { gate_up, down, .. }: &Weights| {
        let up_lies_alike =
            gate_up.up.is_none_or(|up| is_readable(&up, &first) && strides(&up) == strides(&gate_up.first));
        has_usual_tokens
            && is_readable(&gate_up.first, &first)
            && is_readable(down, &first_part(step).down)
            && up_lies_alike
    };
    let fits = |deal: Deal| {
        deal.k_blocks <= BLOCK_STEPS && deal.blocks <= 2 * gpu.sms && deal.shared_bytes <= gpu.shared_bytes
    };
    let is_quicker = |deal: Deal| {
        !(is_quantized && first.data.dtype == DType::E2M1) || deal.block_strips * deal.k_blocks <= MOST_MXFP4_STEPS
    };
    gpu.path == Some(Path::Hopper)
        && gpu.has_all_sms(options.sm_budget)
        && options.may_split_k()
        && options.kernel.is_none()
        && token.extents[1] == 1
        && token.has_aligned_quads()
        && step.routed.is_none_or(|_| (1..32).contains(&step.top_k()))
        && (!step.is_interleaved || swiglu.interleave == 1 || swiglu.interleave.is_multiple_of(HALF_ROWS))
        && step.weights().iter().flatten().all(suits)
        && i64::from(pieces(step, |weights| weights.down.k() as u32).1) <= step.hidden.extents[2]
        && fits(Deal::of_gate_up(step, gpu))
        && fits(Deal::of_down(step, gpu))
        && is_quicker(Deal::of_gate_up(step, gpu))
}

pub(in crate::arch) fn gate_up(step: &Gemv, options: &Options, gpu: &Gpu) -> Launch {
    let of_part = |Weights { gate_up: GateUpWeights { first, up, bias }, down, .. }: Weights| {
        let (swiglu, width) = (step.activation.swiglu, down.k() as u32);
        let run = match step.is_interleaved {
            _ if !swiglu.has_gate() => HALF_ROWS,
            true => swiglu.interleave,
            false => width,
        };
        let halves = halves_of([first, up.unwrap_or(first)], bias, run);
        params::GemvWeights { half_rows: if up.is_some() { 0 } else { run }, ..halves }
    };
    let (deal, mut weights) =
        (Deal::of_gate_up(step, gpu), step.weights().map(|part| part.map(of_part).unwrap_or_default()));
    weights[0].k = step.token.k() as u32;
    let loads_early = (options.constant_weights && step.routed.is_none()).into();
    let params = params::GemvGateUp {
        gemv: deal.param(step, &first_matrix(step), weights),
        loads_early,
        token: param(step.token.data),
        token_scales: param(step.token.scales),
        activation: step.activation.param(),
        _gap: 0,
    };
    deal.launch(step, 0, options, params)
}

pub(in crate::arch) fn down(step: &Gemv, options: &Options, gpu: &Gpu) -> Launch {
    let of_part = |Weights { down, down_bias, .. }: Weights| halves_of([down; 2], down_bias, HALF_ROWS);
    let (deal, weights) = (Deal::of_down(step, gpu), step.weights().map(|part| part.map(of_part).unwrap_or_default()));
    let params = params::GemvDown {
        gemv: deal.param(step, &first_part(step).down, weights),
        output: param(step.output),
        width: step.output.sizes()[2],
        others: other_terms(step.routed.and_then(|routed| routed.identities), step.gate),
        _gap: 0,
    };
    deal.launch(step, 1, options, params)
}

fn format_of(weights: &ScaledView) -> Option<GemvFormat> {
    let is_by_rows = weights.block_rows == 1 && weights.zero_points.or(weights.global_scales).is_none();
    let has_float_scales = weights.scales.is_some_and(|scales| FLOAT_TYPES.contains(&scales.dtype));
    let has_plain_groups = weights.block_k.is_power_of_two() || weights.block_k == Operand::WHOLE;
    match weights.data.dtype {
        DType::BF16 => Some(GemvFormat::Bf16),
        DType::E4M3 if weights.is_by_channel() => Some(GemvFormat::E4m3ByChannel),
        DType::E4M3 if weights.formats().any(|format| format == Format::Blocks128) => Some(GemvFormat::E4m3),
        DType::U4X8 if is_by_rows && has_float_scales && has_plain_groups && weights.packing != Packing::Awq => {
            Some(GemvFormat::Int4)
        }
        DType::E2M1 if weights.formats().next().is_some() && weights.scales?.dtype == DType::UE8M0 => {
            Some(if weights.is_repacked() { GemvFormat::RepackedMxfp4 } else { GemvFormat::Mxfp4 })
        }
        _ => None,
    }
}

/// Each 16 bytes of weights then bring theirs.
fn has_own_scales(format: GemvFormat) -> bool {
    !matches!(format, GemvFormat::E4m3 | GemvFormat::Bf16)
}

/// Their type, log2 of the runs of 16 bytes that share one, and the bytes from one to the next, if those fit.
fn own_scales(weights: &ScaledView) -> Option<(ElementType, u32, u32)> {
    let scales = weights.scales?;
    let step = u32::try_from(scales.strides[2]).ok().filter(|&step| i64::from(step) < MOST_ROW_STRIDE)?;
    Some((scales.dtype.row().in_kernels, (weights.block_k / 32).max(1).ilog2(), step))
}

fn first_part(step: &Gemv) -> Weights {
    step.weights().into_iter().flatten().next().expect("there are experts or an MLP")
}

fn first_matrix(step: &Gemv) -> ScaledView {
    first_part(step).gate_up.first
}

fn halves_of(matrices: [ScaledView; 2], bias: Option<View>, run: u32) -> params::GemvWeights {
    params::GemvWeights {
        data: matrices.map(|matrix| param(matrix.data)),
        scales: matrices.map(|matrix| ViewParam { row_shift: matrix.block_rows.ilog2(), ..param(matrix.scales) }),
        bias: param(bias),
        run: Divisor::new(run),
        half_rows: run,
        half_bias: run,
        row_step: if run == 1 { 2 } else { 1 },
        k: matrices[0].k() as u32,
        _gap: 0,
    }
}

struct Deal {
    strips: u32,
    k_blocks: u32,
    pieces_per_choice: u32,
    blocks: u32,
    block_strips: u32,
    ring_bytes: u32,
    shared_bytes: u32,
}

impl Deal {
    fn of_gate_up(step: &Gemv, gpu: &Gpu) -> Self {
        let (per_choice, strips) = pieces(step, |weights| weights.gate_up.rows() as u32 / STRIP_ROWS);
        Self::new(step, [strips, k_blocks(&first_matrix(step)), per_choice], GATE_UP_STAGES, gpu)
    }

    fn of_down(step: &Gemv, gpu: &Gpu) -> Self {
        let stages = if format_of(&first_matrix(step)).is_some_and(has_own_scales) {
            params::SHORT_DOWN_STAGES
        } else {
            DOWN_STAGES
        };
        let (per_choice, k_blocks) = pieces(step, |weights| k_blocks(&weights.down));
        Self::new(step, [step.output.sizes()[2] / STRIP_ROWS, k_blocks, per_choice], stages, gpu)
    }

    fn new(step: &Gemv, [strips, k_blocks, pieces_per_choice]: [u32; 3], stages: u32, gpu: &Gpu) -> Self {
        // A warp adds up each of a block's strips.
        let most = (BLOCK_STEPS / k_blocks).clamp(1, GEMV_WARPS);
        let waves = strips.div_ceil(most).div_ceil(gpu.sms);
        let block_strips = strips.div_ceil(waves * gpu.sms);
        let blocks = strips.min(waves * gpu.sms);
        let first = first_matrix(step);
        let bits = first.data.dtype.bits() / first.data.dtype.codes_in_word().unwrap_or(1);
        let (steps, token_bytes) = (block_strips * k_blocks.min(BLOCK_STEPS), 16 * BLOCK_BYTES / bits);
        let row_bytes = if format_of(&first).is_some_and(has_own_scales) { BLOCK_BYTES * 5 / 4 } else { BLOCK_BYTES };
        let ring_bytes = stages.min(steps.div_ceil(GEMV_WARPS)) * STRIP_ROWS * row_bytes;
        let shared_bytes = GEMV_WARPS * ring_bytes
            + params::GEMV_EXCHANGE_BYTES
            + k_blocks.min(BLOCK_STEPS) * (token_bytes + 8)
            + steps * STRIP_ROWS * 4;
        Self { strips, k_blocks, pieces_per_choice, blocks, block_strips, ring_bytes, shared_bytes }
    }

    fn param(&self, step: &Gemv, first: &ScaledView, weights: [params::GemvWeights; 2]) -> params::Gemv {
        let (routed, expert_map) = (step.routed, step.routed.and_then(|routed| routed.expert_map));
        let (scale_type, scale_shift, scale_step) = own_scales(first).unwrap_or_default();
        params::Gemv {
            scale_type,
            scale_shift,
            scale_step,
            quantizes: step.activation.hidden.scales.is_some().into(),
            strips: self.strips,
            k_blocks: Divisor::new(self.k_blocks),
            block_strips: Divisor::new(self.block_strips),
            pieces_per_choice: Divisor::new(self.pieces_per_choice.max(1)),
            chosen_pieces: self.pieces_per_choice * step.top_k(),
            top_k: step.top_k(),
            experts: routed.map_or(0, |routed| routed.weights.down.data.sizes()[0]),
            maps_ids: expert_map.is_some().into(),
            mapped_ids: expert_map.map_or(0, |map| map.sizes()[2]),
            ring_bytes: self.ring_bytes,
            weighs_hidden: routed.is_some_and(|routed| routed.weighs_hidden).into(),
            power_of_two: step.activation.power_of_two_scales.into(),
            hidden: step.hidden.address,
            hidden_stride: routed.map_or(0, |routed| routed.weights.down.k() as u32),
            ids: param(routed.map(|routed| routed.ids)),
            shares: param(routed.map(|routed| routed.shares)),
            expert_map: param(expert_map),
            weights,
            _gap: 0,
        }
    }

    /// Of the first of the two kernels, or the second.
    fn launch(&self, step: &Gemv, which: usize, options: &Options, params: impl IntoBytes + Immutable) -> Launch {
        let format = format_of(&first_matrix(step)).expect("the weights suit these kernels");
        let launch = GEMVS[format as usize][which].launch(self.blocks, options, params);
        Launch { grid: Grid { shared_bytes: self.shared_bytes, ..launch.grid }, ..launch }
    }
}

/// Of one choice, and in all.
fn pieces(step: &Gemv, count: impl Fn(&Weights) -> u32) -> (u32, u32) {
    let [per_choice, dense] = step.weights().map(|part| part.as_ref().map_or(0, &count));
    (per_choice, per_choice.saturating_mul(step.top_k()).saturating_add(dense).clamp(1, 1 << 30))
}

fn k_blocks(weights: &ScaledView) -> u32 {
    (weights.bytes().extents[2] as u32).div_ceil(BLOCK_BYTES)
}
