//! A dense gated MLP.

use super::checks::{matrix, shaped};
use super::declare::operation;
use super::feed_forward::{FeedForward, Results, Settings};
use super::steps::{Operation, Steps};
use super::tokens::{Quantizer, check_tokens};
use super::weights::{GateUpArguments, MLP};
use crate::abi::Reserved;
use crate::steps::Work;
use crate::steps::moe::Combine;
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{DType, Operand, Result, Swiglu, Tensor};

operation! {
    /// Writes down(activation(gate_up(token))) for each token: what fg_moe would, with one expert that all choose. The
    /// activation and its quantiser are part of the first product. On a GPU it needs workspace, and a forced kernel is
    /// the first product's.
    Mlp, first_size = 1120 {
        /// `[T, H]`, as for fg_moe.
        pub tokens: Operand,
        /// `[2I, H]`, in any format of B.
        pub gate_up: Operand,
        /// `[H, I]`, in any format of B.
        pub down: Operand,
        /// The output: `[T, H]`.
        pub output: Tensor => Output,
        /// Optional, `[I, H]`, as for fg_moe_gate_up.
        pub up: Option<Operand> = None,
        /// Optional: `[2I]`.
        pub gate_up_bias: Option<Tensor> = None,
        /// Optional: `[H]`.
        pub down_bias: Option<Tensor> = None,
        /// Between the two products.
        pub activation: Swiglu = Swiglu::default(),
        /// As for fg_moe.
        pub block_k: u32 = 0,
        /// As for fg_linear.
        pub power_of_two_scales: bool = false,
        /// As for fg_moe.
        pub weight_only: bool = false,
        pub(crate) reserved: Reserved = Reserved,
    }
}

impl Operation for Mlp<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let Self { gate_up, up, gate_up_bias: bias, activation, block_k, power_of_two_scales, .. } = *self;
        let weights = MLP.weights(&GateUpArguments { gate_up, up, bias, activation }, &self.down, self.down_bias)?;
        let shape = [matrix("output", &self.output, FLOAT_TYPES)?.extents[1], weights.down.data.extents[1]];
        check_tokens(&self.tokens, shape)?;
        let output = shaped("output", &self.output, FLOAT_TYPES, &shape, "[T, H]")?;
        let settings = Settings {
            activation,
            quantizer: Quantizer { block_k, power_of_two_scales, weight_only: self.weight_only },
            output,
        };
        let (tokens, cast) =
            settings.quantizer.layer_tokens(&self.tokens, &weights.gate_up.first, &mut steps.scratch)?;
        let layer = FeedForward::new(&tokens, weights, &settings, Results::Final, steps)?;
        if output.is_empty() {
            return Ok(());
        }
        steps.overlap_launches();
        let gemv = layer.as_gemv(cast, activation, weights.down.k(), output, steps)?;
        if steps.suits_gemv(&gemv) {
            return steps.push_gemv(gemv);
        }
        cast.map_or(Ok(()), |cast| steps.push(Work::Cast(cast)))?;
        layer.lower(steps)?;
        if layer.fit.is_none() {
            return Ok(());
        }
        let no_places = View { dtype: DType::I32, ..output.columns(0, 0) };
        steps.push(Work::Combine(Combine {
            shared: Some(layer.term()),
            ..Combine::new(layer.second.epilogue.d, no_places, output)
        }))
    }
}
