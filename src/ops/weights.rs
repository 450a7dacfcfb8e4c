//! Checks the weights of experts, or of an MLP.

use super::checks::{check_group_count, check_rank, check_shape};
use crate::steps::moe::{GateUpWeights, Weights};
use crate::steps::operand::{ScaledView, Side, tensor_names};
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{Operand, Result, Swiglu, Tensor, invalid};

/// What the arguments are called, and whether they have an axis of experts.
pub(super) struct Names {
    gate_up: Side,
    up: Side,
    down: Side,
    has_experts: bool,
}

macro_rules! names {
    ($prefix:literal, $has_experts:literal) => {
        Names { gate_up: names!($prefix "gate_up", "2I"), up: names!($prefix "up", "I"), down: names!($prefix "down", "H"), has_experts: $has_experts }
    };
    ($prefix:literal $name:literal, $rows:literal) => {
        Side { tensors: tensor_names!(concat!($prefix, $name)), rows: $rows, is_weights: true }
    };
}

pub(super) const EXPERTS: Names = names!("", true);
pub(super) const MLP: Names = names!("", false);
pub(super) const SHARED: Names = names!("shared_", false);

/// A gate and up product's arguments.
pub(super) struct GateUpArguments {
    pub gate_up: Operand,
    pub up: Option<Operand>,
    pub bias: Option<Tensor>,
    pub activation: Swiglu,
}

impl Names {
    /// The sizes follow from `down`.
    pub fn weights(&self, first: &GateUpArguments, down: &Operand, down_bias: Option<Tensor>) -> Result<Weights> {
        let down = self.matrices(&self.down, down)?;
        let ([experts, model_width, _], width) = (down.data.extents, down.k());
        let gate_up = self.gate_up(first, [experts, width, model_width], true)?;
        Ok(Weights { gate_up, down, down_bias: self.bias("down_bias", down_bias, [experts, model_width])? })
    }

    pub fn experts_in(&self, gate_up: &Operand) -> Result<i64> {
        self.matrices(&self.gate_up, gate_up).map(|weights| weights.data.extents[0])
    }

    pub fn gate_up(
        &self,
        given: &GateUpArguments,
        [experts, width, model_width]: [i64; 3],
        follows_down: bool,
    ) -> Result<GateUpWeights> {
        let GateUpArguments { gate_up, up, bias, activation } = given;
        if up.is_some() && (activation.interleave != 0 || !activation.has_gate()) {
            return Err(invalid!(
                "{} is given, but that needs an activation with a gate and no interleave",
                self.up.data()
            ));
        }
        let all_rows = activation.inputs_for(width);
        let rows = if up.is_some() { width } else { all_rows };
        let checked = |side: &Side, operand: &Operand| {
            let (weights, shape) =
                (self.matrices(side, operand)?, &[experts, rows, model_width][usize::from(!self.has_experts)..]);
            if operand.shape() != shape {
                let letters = self.in_letters(if rows == width && width > 0 { "I, H" } else { "2I, H" });
                let reason = if follows_down {
                    format!(", as {} is {}", self.down.data(), self.in_letters("H, I"))
                } else {
                    String::new()
                };
                let (name, found) = (side.data(), operand.shape());
                return Err(invalid!("{name} has shape {found:?}, but must be {letters}{reason}, here {shape:?}"));
            }
            Ok(weights)
        };
        Ok(GateUpWeights {
            first: checked(&self.gate_up, gate_up)?,
            up: up.as_ref().map(|up| checked(&self.up, up)).transpose()?,
            bias: self.bias("gate_up_bias", *bias, [experts, all_rows])?,
        })
    }

    fn in_letters(&self, matrix: &str) -> String {
        format!("[{}{matrix}]", if self.has_experts { "E, " } else { "" })
    }

    fn matrices(&self, side: &Side, operand: &Operand) -> Result<ScaledView> {
        check_rank(side.data(), &operand.data, 2 + usize::from(self.has_experts))?;
        let weights = ScaledView::new(side, operand, false)?;
        check_group_count(side.data(), weights.data.extents[0]).map(|_| weights)
    }

    fn bias(&self, name: &'static str, bias: Option<Tensor>, shape: [i64; 2]) -> Result<Option<View>> {
        let Some(bias) = &bias else { return Ok(None) };
        let meaning = if self.has_experts {
            "a value for each row of each group's weights"
        } else {
            "a value for each row of the weights"
        };
        check_shape(name, bias, &shape[usize::from(!self.has_experts)..], meaning)?;
        View::vectors(name, bias, FLOAT_TYPES).map(Some)
    }
}
