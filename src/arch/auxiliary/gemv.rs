//! Deals the rows of one token's weights out to blocks. kernels/gemv has the terms.

use super::kernels::{self, Auxiliary};
use super::moe::other_terms;
use crate::arch::launch::{Grid, Launch};
use crate::spec::formats::{BLOCK_BYTES, Format};
use crate::spec::params::gemv::{self as params, DOWN_STAGES, GATE_UP_STAGES, GEMV_WARPS, STRIP_ROWS, WARP_STEPS};
use crate::spec::params::view::{Divisor, View as ViewParam};
use crate::steps::gemv::Gemv;
use crate::steps::moe::{GateUpWeights, Weights};
use crate::steps::operand::ScaledView;
use crate::steps::view::{View, param};
use crate::types::{DType, Gpu, Options, Path};

const HALF_ROWS: u32 = STRIP_ROWS / 2;
const BLOCK_STEPS: u32 = GEMV_WARPS * WARP_STEPS;
/// Eight rows' distance fits 32 bits.
const MOST_ROW_STRIDE: i64 = 1 << 26;

/// Larger blocks of weights are near the floor on the products' kernels too.
pub(crate) fn suits_gemv(step: &Gemv, options: &Options, gpu: &Gpu) -> bool {
    let (first, token, swiglu) = (first_matrix(step), step.token.data, step.activation.swiglu);
    let is_readable = |weights: &ScaledView| {
        let is_known = weights.data.dtype == DType::BF16 || weights.formats().any(|format| format == Format::Blocks128);
        let (data, [_, rows, k]) = (weights.data, weights.data.sizes());
        is_known
            && data.dtype == first.data.dtype
            && !data.is_empty()
            && data.tma_misfit().is_none()
            && data.strides[1] < MOST_ROW_STRIDE
            && rows.is_multiple_of(STRIP_ROWS)
            && k.is_multiple_of(STRIP_ROWS)
    };
    let hidden = step.activation.hidden;
    let has_usual_tokens = hidden.data.dtype == first.data.dtype && (hidden.block_k, step.token.block_k) == (128, 128);
    let suits = |Weights { gate_up, down, .. }: &Weights| {
        let up_lies_alike =
            gate_up.up.is_none_or(|up| is_readable(&up) && up.data.strides == gate_up.first.data.strides);
        has_usual_tokens && is_readable(&gate_up.first) && is_readable(down) && up_lies_alike
    };
    let fits = |deal: Deal| {
        deal.k_blocks <= BLOCK_STEPS && deal.blocks <= 2 * gpu.sms && deal.shared_bytes <= gpu.shared_bytes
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
        && fits(Deal::of_gate_up(step, gpu))
        && fits(Deal::of_down(step, gpu))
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
        gemv: deal.param(step, weights),
        loads_early,
        token: param(step.token.data),
        token_scales: param(step.token.scales),
        activation: step.activation.param(),
    };
    deal.launch(step, [kernels::GEMV_GATE_UP, kernels::GEMV_GATE_UP_BF16], options, params)
}

pub(in crate::arch) fn down(step: &Gemv, options: &Options, gpu: &Gpu) -> Launch {
    let of_part = |Weights { down, down_bias, .. }: Weights| halves_of([down; 2], down_bias, HALF_ROWS);
    let (deal, weights) = (Deal::of_down(step, gpu), step.weights().map(|part| part.map(of_part).unwrap_or_default()));
    let params = params::GemvDown {
        gemv: deal.param(step, weights),
        output: param(step.output),
        width: step.output.sizes()[2],
        others: other_terms(step.routed.and_then(|routed| routed.identities), step.gate),
    };
    deal.launch(step, [kernels::GEMV_DOWN, kernels::GEMV_DOWN_BF16], options, params)
}

fn first_matrix(step: &Gemv) -> ScaledView {
    step.weights().iter().flatten().next().expect("there are experts or an MLP").gate_up.first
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
        let (per_choice, k_blocks) = pieces(step, |weights| k_blocks(&weights.down));
        Self::new(step, [step.output.sizes()[2] / STRIP_ROWS, k_blocks, per_choice], DOWN_STAGES, gpu)
    }

    fn new(step: &Gemv, [strips, k_blocks, pieces_per_choice]: [u32; 3], stages: u32, gpu: &Gpu) -> Self {
        // A warp adds up each of a block's strips.
        let most = (BLOCK_STEPS / k_blocks).clamp(1, GEMV_WARPS);
        let waves = strips.div_ceil(most).div_ceil(gpu.sms);
        let block_strips = strips.div_ceil(waves * gpu.sms);
        let blocks = strips.min(waves * gpu.sms);
        let (steps, token_bytes) =
            (block_strips * k_blocks.min(BLOCK_STEPS), 2 * BLOCK_BYTES / first_matrix(step).data.dtype.bytes() as u32);
        let ring_bytes = stages.min(steps.div_ceil(GEMV_WARPS)) * STRIP_ROWS * BLOCK_BYTES;
        let shared_bytes = GEMV_WARPS * ring_bytes
            + params::GEMV_EXCHANGE_BYTES
            + k_blocks.min(BLOCK_STEPS) * (token_bytes + 4)
            + steps * STRIP_ROWS * 4;
        Self { strips, k_blocks, pieces_per_choice, blocks, block_strips, ring_bytes, shared_bytes }
    }

    fn param(&self, step: &Gemv, weights: [params::GemvWeights; 2]) -> params::Gemv {
        let (routed, expert_map) = (step.routed, step.routed.and_then(|routed| routed.expert_map));
        params::Gemv {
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
        }
    }

    /// The kernels are for E4M3 and for BF16.
    fn launch(
        &self,
        step: &Gemv,
        kernels: [Auxiliary; 2],
        options: &Options,
        params: impl Send + Sync + 'static,
    ) -> Launch {
        let launch = kernels[usize::from(first_matrix(step).scales.is_none())].launch(self.blocks, options, params);
        Launch { grid: Grid { shared_bytes: self.shared_bytes, ..launch.grid }, ..launch }
    }
}

/// Of one choice, and in all.
fn pieces(step: &Gemv, count: impl Fn(&Weights) -> u32) -> (u32, u32) {
    let [per_choice, dense] = step.weights().map(|part| part.as_ref().map_or(0, &count));
    (per_choice, per_choice.saturating_mul(step.top_k()).saturating_add(dense).clamp(1, 1 << 30))
}

fn k_blocks(weights: &ScaledView) -> u32 {
    (weights.data.sizes()[2] * weights.data.dtype.bytes() as u32).div_ceil(BLOCK_BYTES)
}
