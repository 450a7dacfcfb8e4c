//! The steps of a mixture-of-experts layer besides its products.

use std::fmt;

use super::cast::Cast;
use super::operand::ScaledView;
use super::scratch::Scratch;
use super::shape::Obstacle;
use super::view::{View, param};
use crate::spec::params::activation as params;
use crate::spec::params::view::Divisor;
use crate::types::{DType, Result, Swiglu};

/// Sorts the tokens' choices by expert.
#[derive(Clone, Copy)]
pub(crate) struct Route {
    pub ids: View,
    pub expert_map: Option<View>,
    pub weights: Option<View>,
    pub offsets: View,
    pub sources: View,
    pub places: View,
    pub row_weights: Option<View>,
    /// Each row's source is then its choice's place among all the tokens' choices.
    pub sources_are_choices: bool,
    /// The next step is the same layer's.
    pub in_layer: bool,
    /// On a GPU: room for the list of a few choices' segments, and a quantiser that spare blocks run meanwhile.
    pub segments: Option<View>,
    pub tokens: Option<Cast>,
}

/// Copies each row's token, with its scales as FP32. One that does not exist gives zeros.
pub(crate) struct Gather {
    pub sources: View,
    pub from: ScaledView,
    pub to: ScaledView,
}

/// From gate and up values to hidden ones.
#[derive(Clone, Copy)]
pub(crate) struct Activation {
    /// Its `interleave` is never 0. Without a gate, it is half a gated tile.
    pub swiglu: Swiglu,
    pub row_weights: Option<View>,
    pub hidden: ScaledView,
    pub power_of_two_scales: bool,
}

/// The activation as a step of its own, on the rows that any offsets give to experts.
#[derive(Clone, Copy)]
pub(crate) struct Activate {
    pub gate_up: View,
    pub offsets: Option<View>,
    pub activation: Activation,
    pub unfused: Unfused,
}

/// Its gradients, each named for what it is the gradient of.
pub(crate) struct ActivateBackward {
    /// Its hidden values only give the sizes, unless `writes_hidden`.
    pub forward: Activate,
    pub writes_hidden: bool,
    pub of_hidden: View,
    pub of_gate_up: View,
    pub of_weights: Option<View>,
}

/// Why no gated kernel runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unfused {
    Alone,
    Quicker,
    /// The path has none.
    Portable,
    Forced,
    Format,
    Interleave,
    UpTensor,
    Layout(Obstacle),
}

/// Adds up each token's rows.
#[derive(Clone, Copy)]
pub(crate) struct Combine {
    pub rows: View,
    pub places: View,
    /// On a GPU: unless 0, `places` are one token's ids among this many experts, and its rows are in that order.
    pub places_are_ids_of: u32,
    pub weights: Option<View>,
    pub output: View,
    pub rescaling: Option<Rescaling>,
    pub identities: Option<Identities>,
    pub shared: Option<SharedTerm>,
    /// Only the rows can come from a kernel that may still run.
    pub is_written_early: bool,
    /// They are workspace, and each is read once.
    pub consumes_rows: bool,
}

/// Within a layer of FP16 experts, whose hidden rows are scaled to fit that type: what turns a row into its result.
#[derive(Clone, Copy)]
pub(crate) struct Rescaling {
    pub row_scales: View,
    /// Of the second product, which would add it before the scale.
    pub bias: Option<View>,
    pub ids: View,
    pub expert_map: Option<View>,
}

/// The experts whose result is their token.
#[derive(Clone, Copy)]
pub(crate) struct Identities {
    pub tokens: View,
    pub ids: View,
    pub weights: View,
    pub first_id: u32,
    pub count: u32,
}

/// The result of the shared experts, which comes last in each token's sum.
#[derive(Clone, Copy)]
pub(crate) struct SharedTerm {
    pub results: View,
    /// As in [`Rescaling`].
    pub row_scales: Option<View>,
    pub bias: Option<View>,
    pub gate: Option<SharedGate>,
}

/// The result counts for the sigmoid of the token's product with this vector.
#[derive(Clone, Copy)]
pub(crate) struct SharedGate {
    pub tokens: View,
    pub weights: View,
}

impl Gather {
    /// Into workspace.
    pub fn new(sources: View, from: ScaledView, scratch: &mut Scratch) -> Result<Self> {
        let (rows, blocks) = (sources.extents[2], (from.k() as u32).div_ceil(from.block_k));
        let scales = from.scales.map(|_| scratch.matrix(DType::F32, rows, blocks.into())).transpose()?;
        Ok(Self {
            sources,
            from,
            to: ScaledView { data: scratch.matrix(from.data.dtype, rows, from.k())?, scales, ..from },
        })
    }
}

impl Combine {
    /// Every row counts for 1.
    pub fn new(rows: View, places: View, output: View) -> Self {
        Self {
            rows,
            places,
            places_are_ids_of: 0,
            weights: None,
            output,
            rescaling: None,
            identities: None,
            shared: None,
            is_written_early: false,
            consumes_rows: false,
        }
    }
}

/// The weights of a gate and up product, for each expert or for an MLP.
#[derive(Clone, Copy)]
pub(crate) struct GateUpWeights {
    /// With `up`, only the gate rows.
    pub first: ScaledView,
    pub up: Option<ScaledView>,
    pub bias: Option<View>,
}

/// Those of both products.
#[derive(Clone, Copy)]
pub(crate) struct Weights {
    pub gate_up: GateUpWeights,
    pub down: ScaledView,
    pub down_bias: Option<View>,
}

impl GateUpWeights {
    pub fn rows(&self) -> i64 {
        self.first.data.extents[1] << u32::from(self.up.is_some())
    }
}

impl Activation {
    pub fn param(&self) -> params::Activation {
        let (Swiglu { kind, interleave, limit, alpha, beta }, hidden) = (self.swiglu, &self.hidden);
        params::Activation {
            scales: param(hidden.scales),
            row_weights: param(self.row_weights),
            kind,
            limit,
            alpha,
            beta,
            width: hidden.data.sizes()[2],
            scale_block: hidden.block_k,
            power_of_two: self.power_of_two_scales.into(),
            vector: hidden.data.has_aligned_quads().into(),
            run: Divisor::new(interleave),
            ..Default::default()
        }
    }
}

impl fmt::Display for Unfused {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Alone => write!(f, "the call has no product"),
            Self::Quicker => write!(f, "that is quicker at this size"),
            Self::UpTensor => write!(
                f,
                "the gated kernels take gate and up as two tensors if they have the same type, strides and alignment, and are neither FP8 by channel nor FP4 with FP8 tokens"
            ),
            Self::Portable => write!(f, "only the hopper path has gated kernels"),
            Self::Forced => write!(f, "another kernel was forced"),
            Self::Format => write!(
                f,
                "the gated kernels take no GGUF weights, and with FP8 tokens only FP4, and FP8 in 128x128 blocks or by channel"
            ),
            Self::Interleave => write!(
                f,
                "the gated kernels take an interleave that divides 64 or is a multiple of 128, or none where 16 divides I"
            ),
            Self::Layout(obstacle) => write!(f, "{obstacle} (a is the tokens, and b is gate_up)"),
        }
    }
}
