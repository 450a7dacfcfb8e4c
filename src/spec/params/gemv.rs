//! The parameters of the two kernels that take one token through a feed-forward block.

use zerocopy::{Immutable, IntoBytes};

use super::activation::Activation;
use super::moe::OtherTerms;
use super::view::{Divisor, ElementType, View};
use super::{Address, Gap, Int};

pub const GEMV_WARPS: Int = 16;
/// A strip is two halves of 8 rows of weights, and a step is one K block of a strip.
pub const STRIP_ROWS: Int = 16;
/// A lane describes one half of one of its warp's steps.
pub const WARP_STEPS: Int = 16;
/// The steps in a warp's ring. Both kernels' rings fit one SM, so that the second loads while the first ends.
pub const GATE_UP_STAGES: Int = 2;
pub const DOWN_STAGES: Int = 4;
/// Where each 16 bytes of weights bring a word for their scale, steps are longer.
pub const SHORT_DOWN_STAGES: Int = 3;

/// Of shared memory, where warps add up the shared experts' gate, and as many zeros.
pub const GEMV_EXCHANGE_BYTES: Int = 128;

/// Of the experts, or of the MLP that shared experts are.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct GemvWeights {
    /// For each half of a strip.
    pub data: [View; 2],
    pub scales: [View; 2],
    pub bias: View,
    /// The halves take turns in runs of this many rows.
    pub run: Divisor,
    /// From a strip's first row to that of its second half, in the weights and in the bias.
    pub half_rows: Int,
    pub half_bias: Int,
    /// From one row of a half to the next.
    pub row_step: Int,
    pub k: Int,
    pub _gap: Gap,
}

/// A piece is a strip of the first product, or a K block of the second. Those of the choices come before the MLP's.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Gemv {
    pub strips: Int,
    pub k_blocks: Divisor,
    /// At most.
    pub block_strips: Divisor,
    pub pieces_per_choice: Divisor,
    pub chosen_pieces: Int,
    pub top_k: Int,
    pub experts: Int,
    pub maps_ids: Int,
    pub mapped_ids: Int,
    /// Of shared memory, in which the rings come first.
    pub ring_bytes: Int,
    pub weighs_hidden: Int,
    pub power_of_two: Int,
    /// The token and the hidden values are E4M3.
    pub quantizes: Int,
    /// Where each 16 bytes have a scale of their own: its type, log2 of how many share it, and the bytes to the next.
    pub scale_type: ElementType,
    pub scale_shift: Int,
    pub scale_step: Int,
    /// FP32, a row of `hidden_stride` for each choice, and then the MLP's.
    pub hidden: Address,
    pub hidden_stride: Int,
    pub _gap: Gap,
    pub ids: View,
    pub shares: View,
    pub expert_map: View,
    pub weights: [GemvWeights; 2],
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct GemvGateUp {
    pub gemv: Gemv,
    /// An MLP's first steps are loaded before the wait for the prior kernel.
    pub loads_early: Int,
    pub _gap: Gap,
    pub token: View,
    pub token_scales: View,
    pub activation: Activation,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct GemvDown {
    pub gemv: Gemv,
    pub output: View,
    pub width: Int,
    pub _gap: Gap,
    pub others: OtherTerms,
}
