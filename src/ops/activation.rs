//! The activation: as an operation, and as the end of a gate and up product.

use super::checks::{by_rows, matrix, offsets, shaped};
use super::declare::operation;
use super::steps::{Operation, Steps};
use crate::abi::Reserved;
use crate::steps::Work;
use crate::steps::moe::{self, Activation, Unfused};
use crate::steps::operand::{Side, tensor_names};
use crate::steps::view::FLOAT_TYPES;
use crate::types::{ActivationKind, DType, Indices, Operand, Result, Swiglu, Tensor, invalid};

const HIDDEN: Side = Side { tensors: tensor_names!("hidden"), rows: "R", is_weights: false };
/// The hidden values of a gated tile.
pub(super) const TILE_WIDTH: u32 = 128;

operation! {
    /// Writes the activation of gate and up values, which is worked out in FP32, and quantises it in the same pass.
    Activate, first_size = 544 {
        /// `[R, 2I]`: FG_BF16, FG_F16 or FG_F32.
        pub gate_up: Tensor,
        /// The output, as for fg_moe_gate_up.
        pub hidden: Operand => Output,
        /// Optional, `[E + 1]`, as FG_LAYOUT_OFFSETS. Rows outside the experts' are then neither read nor written.
        pub offsets: Option<Indices> = None,
        /// Optional, `[R]`: multiplies the activation.
        pub row_weights: Option<Tensor> = None,
        /// It also says where the gate and up values lie in a row.
        pub activation: Swiglu = Swiglu::default(),
        /// As for fg_quantize.
        pub power_of_two_scales: bool = false,
        pub(crate) reserved: Reserved = Reserved,
    }
}

operation! {
    /// The gradients of fg_activate, from that of the hidden values before any quantiser. It works in FP32, and every tensor
    /// but the offsets is FG_BF16, FG_F16 or FG_F32.
    ActivateBackward, first_size = 648 {
        /// As for fg_activate.
        pub gate_up: Tensor => MayBeOutput,
        /// `[R, I]`.
        pub hidden_gradient: Tensor => MayBeOutput,
        /// The output, of the shape of `gate_up`. It may be exactly that.
        pub gate_up_gradient: Tensor => Output,
        /// Optional, an output, `[R, I]`: the hidden values again, for the gradient of the next weights. It may be exactly
        /// `hidden_gradient`.
        pub hidden: Option<Tensor> = None => Output,
        /// As for fg_activate.
        pub offsets: Option<Indices> = None,
        /// As for fg_activate.
        pub row_weights: Option<Tensor> = None,
        /// Optional, an output: `[R]`.
        pub row_weights_gradient: Option<Tensor> = None => Output,
        /// As for fg_activate.
        pub activation: Swiglu = Swiglu::default(),
    }
}

impl Operation for ActivateBackward<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let Self { gate_up, hidden_gradient, offsets, row_weights, activation, .. } = *self;
        let (of_hidden, shape) = (matrix("hidden_gradient", &hidden_gradient, FLOAT_TYPES)?, hidden_gradient.shape());
        let hidden = self.hidden.map(|hidden| shaped("hidden", &hidden, FLOAT_TYPES, shape, "[R, I]")).transpose()?;
        // The forward pass would refuse hidden values in FP32.
        let stand_in = Operand::unscaled(Tensor { dtype: DType::BF16, ..hidden_gradient });
        let mut forward = Activate { offsets, row_weights, activation, ..Activate::new(gate_up, stand_in) }.step()?;
        forward.activation.hidden.data = hidden.unwrap_or(of_hidden);
        let of_weights = self
            .row_weights_gradient
            .map(|each| shaped("row_weights_gradient", &each, FLOAT_TYPES, &shape[..1], "[R]"));
        steps.push(Work::ActivateBackward(moe::ActivateBackward {
            forward,
            writes_hidden: hidden.is_some(),
            of_hidden,
            of_gate_up: shaped(
                "gate_up_gradient",
                &self.gate_up_gradient,
                FLOAT_TYPES,
                gate_up.shape(),
                "that of gate_up",
            )?,
            of_weights: of_weights.transpose()?,
        }))
    }
}

impl Operation for Activate<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        steps.push(Work::Activate(self.step()?))
    }
}

impl Activate<'_> {
    fn step(&self) -> Result<moe::Activate> {
        let activation = activation(self.activation, &self.hidden, self.row_weights, self.power_of_two_scales)?;
        let [_, rows, width] = activation.hidden.data.extents;
        let (shape, meaning) =
            ([rows, self.activation.inputs_for(width)], if self.activation.has_gate() { "[R, 2I]" } else { "[R, I]" });
        let gate_up = shaped("gate_up", &self.gate_up, FLOAT_TYPES, &shape, meaning)?;
        let offsets = self.offsets.as_ref().map(offsets).transpose()?;
        Ok(moe::Activate { gate_up, offsets, activation, unfused: Unfused::Alone })
    }
}

pub(super) fn activation(
    swiglu: Swiglu,
    hidden: &Operand,
    row_weights: Option<Tensor>,
    power_of_two_scales: bool,
) -> Result<Activation> {
    let hidden = by_rows(&HIDDEN, hidden)?;
    let ([_, rows, width], scale_type) = (hidden.data.extents, hidden.scales.map(|scales| scales.dtype));
    if let Some(dtype @ (DType::BF16 | DType::F16)) = scale_type {
        return Err(invalid!("hidden.scales has type {dtype}, but must be F32, UE8M0 or UE8M0X4"));
    }
    Ok(Activation {
        swiglu: checked(swiglu, width as u32)?,
        row_weights: row_weights
            .map(|weights| shaped("row_weights", &weights, FLOAT_TYPES, &[rows], "[R]"))
            .transpose()?,
        hidden,
        power_of_two_scales: power_of_two_scales || scale_type != Some(DType::F32),
    })
}

fn checked(activation: Swiglu, width: u32) -> Result<Swiglu> {
    let Swiglu { kind, interleave, limit, alpha, beta } = activation;
    let broken_rule = match kind {
        _ if !(limit > 0.0 && alpha.is_finite() && beta.is_finite()) => {
            Some("the limit must be above 0 and the others finite")
        }
        ActivationKind::Gelu | ActivationKind::GeluTanh if alpha != 1.0 => Some("GELU has no alpha"),
        ActivationKind::Situ if limit.is_finite() => Some("situ has no limit"),
        ActivationKind::Situ
            if !(1e-30..=1e30).contains(&alpha) || !(beta == 0.0 || (1e-30..=1e30).contains(&beta)) =>
        {
            Some("situ's alpha, and any beta, must be from 1e-30 to 1e30")
        }
        ActivationKind::Relu2 if activation != (Swiglu { kind, ..Swiglu::default() }) => {
            Some("ReLU squared has no settings and no interleave")
        }
        _ => None,
    };
    if let Some(rule) = broken_rule {
        return Err(invalid!("activation has limit {limit}, alpha {alpha} and beta {beta}, but {rule}"));
    }
    match interleave {
        0 => Ok(Swiglu { interleave: if activation.has_gate() { width.max(1) } else { TILE_WIDTH }, ..activation }),
        _ if width.is_multiple_of(interleave) => Ok(activation),
        _ => Err(invalid!("activation.interleave is {interleave}, but must divide I = {width}")),
    }
}
