//! The two products of experts or of an MLP, with the hidden values between them in the workspace.

use super::activation::activation;
use super::gate_up::{Experts, GateUp};
use super::steps::Steps;
use super::tokens::Quantizer;
use crate::steps::cast::{Cast, CastKind};
use crate::steps::epilogue::Epilogue;
use crate::steps::moe::{SharedTerm, Weights};
use crate::steps::operand::{ScaledView, common_format};
use crate::steps::product::Product;
use crate::steps::view::{FLOAT_TYPES, View};
use crate::steps::{Work, cpu_only};
use crate::types::{DType, Operand, Result, Swiglu, Tensor};

#[derive(Clone, Copy)]
pub(super) struct FeedForward {
    pub first: GateUp,
    /// With FP16 weights, the first product writes FP32, and this rounds it. The second one's bias then comes after the
    /// rows' scales, and is left to whoever applies those.
    pub fit: Option<Cast>,
    /// Likewise for blocks that a GPU's activation does not make.
    pub quantize: Option<Cast>,
    pub second: Product,
    pub weights: Weights,
}

/// What a layer's experts and its shared ones have in common.
#[derive(Clone, Copy)]
pub(super) struct Settings {
    pub activation: Swiglu,
    pub quantizer: Quantizer,
    pub output: View,
}

/// Where the second product writes.
pub(super) enum Results {
    /// If they need no scales, in the output.
    Final,
    /// So many rows, perhaps with weights for the activation.
    Rows(i64, Option<Tensor>),
}

impl FeedForward {
    pub fn new(
        tokens: &Operand,
        weights: Weights,
        settings: &Settings,
        results: Results,
        steps: &mut Steps,
    ) -> Result<Self> {
        let is_on_a_gpu = steps.planner.is_some();
        let (Settings { quantizer, output, .. }, Weights { down, down_bias, .. }, scratch) =
            (*settings, weights, &mut steps.scratch);
        let (rows, row_weights) = if let Results::Rows(rows, row_weights) = results {
            (rows, row_weights)
        } else {
            (output.extents[1], None)
        };
        let hidden = quantizer.claim(&[rows, down.k()], &down, scratch)?;
        let mut activation = activation(settings.activation, &hidden, row_weights, quantizer.power_of_two_scales)?;
        let mut quantize = None;
        let (room, hidden, mut fit) = (hidden, activation.hidden, None);
        if is_on_a_gpu && !cpu_only::is_made_by_kernels(&hidden) {
            let values = scratch.tensor(DType::F32, &[rows, down.k()]);
            activation.hidden = ScaledView::unscaled(View::matrices("workspace", &values, FLOAT_TYPES)?);
            quantize = Some(Cast { precedes_product: false, ..quantizer.cast("workspace", values, room, &down)? });
        }
        if hidden.data.dtype == DType::F16 && down.k() > 0 {
            let (values, scales) = (scratch.matrix(DType::F32, rows, down.k())?, scratch.matrix(DType::F32, rows, 1)?);
            activation.hidden.data = values;
            fit = Some(Cast {
                scales: Some(scales),
                ..Cast::new(CastKind::FitRows, values, hidden.data, (1, down.k() as u32))
            });
        }
        // A result may pass FP16's range before its weight is applied, but BF16 has the range of FP32.
        let dtype =
            if output.dtype == DType::BF16 && hidden.data.dtype != DType::F16 { DType::BF16 } else { DType::F32 };
        let is_final = matches!(results, Results::Final) && fit.is_none();
        let d = if is_final { output } else { scratch.matrix(dtype, rows, output.extents[2])? };
        let epilogue = Epilogue { bias: down_bias.filter(|_| fit.is_none()), ..Epilogue::to(d) };
        let second = Product::dense(hidden, down, common_format(&hidden, &down)?, epilogue);
        let first = GateUp::new(tokens, weights.gate_up, activation, &steps.options)?;
        Ok(Self { first, fit, quantize, second, weights })
    }

    pub fn for_experts(mut self, experts: Experts) -> Self {
        (self.first.experts, self.second.rows) = (Some(experts), Some((experts.groups, experts.spread)));
        self
    }

    pub fn lower(&self, steps: &mut Steps) -> Result<()> {
        self.first.lower(steps).and_then(|()| self.lower_second(steps))
    }

    pub fn lower_second(&self, steps: &mut Steps) -> Result<()> {
        let has_first = !self.first.is_empty();
        steps.options.kernel = None;
        self.fit.or(self.quantize).filter(|_| has_first).map_or(Ok(()), |cast| steps.push(Work::Cast(cast)))?;
        // The first product has waited for all that came before.
        steps.push(Work::Product(Product { is_written_early: has_first, ..self.second }))
    }

    /// Of an MLP, as a term of each token's sum.
    pub fn term(&self) -> SharedTerm {
        let (row_scales, bias) = (self.fit.and_then(|fit| fit.scales), self.fit.and(self.weights.down_bias));
        SharedTerm { results: self.second.epilogue.d, row_scales, bias, gate: None }
    }
}
