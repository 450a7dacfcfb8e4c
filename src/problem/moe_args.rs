//! The arguments of a mixture-of-experts layer and of its stages.
//!
//! T is the tokens, E the experts here, H the model's width, I an expert's, and R the rows sorted by expert.

use crate::types::{Operand, Options, Tensor};

/// `g · sigmoid(alpha · g) · (u + beta)`, where `g = min(gate, limit)` and `u` is `up` clamped to `±limit`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Swiglu {
    /// Gate and up rows take turns in runs of this many, gate first. With 0, all gate rows come first.
    pub interleave: u32,
    /// Above 0; by default infinite.
    pub limit: f32,
    /// By default 1.
    pub alpha: f32,
    /// By default 0.
    pub beta: f32,
}

impl Default for Swiglu {
    fn default() -> Self {
        Self { interleave: 0, limit: f32::INFINITY, alpha: 1.0, beta: 0.0 }
    }
}

/// The arguments of a whole layer.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Moe<'a> {
    /// `[T, H]`: BF16, F16 or F32, or E4M3 with scales. With 16-bit weights it has their type.
    pub tokens: Operand,
    /// As in [`MoeRoute`].
    pub ids: Tensor,
    /// `[T, top_k]`: what each choice counts for.
    pub weights: Tensor,
    /// `[E, 2I, H]`.
    pub gate_up: Operand,
    /// `[E, H, I]`.
    pub down: Operand,
    /// `[T, H]`.
    pub output: Tensor,
    /// `[E, 2I]`.
    pub gate_up_bias: Option<Tensor>,
    /// `[E, H]`.
    pub down_bias: Option<Tensor>,
    /// As in [`MoeRoute`].
    pub expert_map: Option<Tensor>,
    /// Between the two products.
    pub activation: Swiglu,
    /// As in [`Linear`](crate::Linear), for the activation and for tokens that have no scales.
    pub block_k: u32,
    /// As in [`Linear`](crate::Linear).
    pub power_of_two_scales: bool,
    /// `weights` multiply the activation before it is quantised, and not the expert's result.
    pub weights_before_down: bool,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl Moe<'_> {
    /// With default settings.
    pub fn new(tokens: Operand, ids: Tensor, weights: Tensor, gate_up: Operand, down: Operand, output: Tensor) -> Self {
        Self {
            tokens,
            ids,
            weights,
            gate_up,
            down,
            output,
            gate_up_bias: None,
            down_bias: None,
            expert_map: None,
            activation: Swiglu::default(),
            block_k: 0,
            power_of_two_scales: false,
            weights_before_down: false,
            options: Options::default(),
        }
    }
}

/// The arguments of sorting the tokens' choices by expert. Within an expert they keep their order.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MoeRoute<'a> {
    /// `[T, top_k]`, I32 or I64. A choice that is no expert here, such as -1, is skipped.
    pub ids: Tensor,
    /// Integers, for each id: the expert here, or any other value.
    pub expert_map: Option<Tensor>,
    /// `[T, top_k]`, only to be sorted into `row_weights`.
    pub weights: Option<Tensor>,
    /// An output, `[E + 1]`: where each expert's rows start, and the last one's end.
    pub offsets: Tensor,
    /// An output, `[T * top_k]`: each row's token, or -1.
    pub sources: Tensor,
    /// An output, `[T, top_k]`: each choice's row, or -1.
    pub places: Tensor,
    /// An output, `[T * top_k]`: each row's weight, or 0. It comes with `weights`.
    pub row_weights: Option<Tensor>,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl MoeRoute<'_> {
    /// With default settings.
    pub fn new(ids: Tensor, offsets: Tensor, sources: Tensor, places: Tensor) -> Self {
        let options = Options::default();
        Self { ids, expert_map: None, weights: None, offsets, sources, places, row_weights: None, options }
    }
}

/// The arguments of the experts' first product, with its activation and the quantising for the second.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MoeGateUp<'a> {
    /// `[T, H]`, as `a` of a product.
    pub tokens: Operand,
    /// `[E, 2I, H]`.
    pub gate_up: Operand,
    /// `[E + 1]`, as in [`GroupLayout::Offsets`](crate::GroupLayout::Offsets).
    pub offsets: Tensor,
    /// The output, `[R, I]`: 16-bit, or E4M3 with scales. Rows outside the experts' are not written.
    pub hidden: Operand,
    /// `[R]`: each row's token; one that does not exist reads as zeros. Without it, row i is token i.
    pub sources: Option<Tensor>,
    /// `[E, 2I]`.
    pub gate_up_bias: Option<Tensor>,
    /// `[R]`: multiplies the activation.
    pub row_weights: Option<Tensor>,
    /// Between the product and the quantising.
    pub activation: Swiglu,
    /// Round FP32 scales up to powers of two.
    pub power_of_two_scales: bool,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl MoeGateUp<'_> {
    /// With default settings.
    pub fn new(tokens: Operand, gate_up: Operand, offsets: Tensor, hidden: Operand) -> Self {
        Self {
            tokens,
            gate_up,
            offsets,
            hidden,
            sources: None,
            gate_up_bias: None,
            row_weights: None,
            activation: Swiglu::default(),
            power_of_two_scales: false,
            options: Options::default(),
        }
    }
}

/// The arguments of adding up each token's rows, in FP32 and in the order of its choices.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MoeCombine<'a> {
    /// `[R, H]`.
    pub rows: Tensor,
    /// `[T, top_k]`, integers: each choice's row. One that does not exist is skipped.
    pub places: Tensor,
    /// `[T, top_k]`; all 1 if absent.
    pub weights: Option<Tensor>,
    /// `[T, H]`.
    pub output: Tensor,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl MoeCombine<'_> {
    /// With default settings.
    pub fn new(rows: Tensor, places: Tensor, output: Tensor) -> Self {
        Self { rows, places, weights: None, output, options: Options::default() }
    }
}
