//! One token through a feed-forward block, in two steps that only stream the weights.

use super::moe::{Activation, Identities, SharedGate, Weights};
use super::operand::ScaledView;
use super::view::View;

/// Both steps have the same description.
#[derive(Clone, Copy)]
pub(crate) struct Gemv {
    /// Without scales, it is quantised or rounded as the weights need.
    pub token: ScaledView,
    pub routed: Option<Routed>,
    /// An MLP, or the shared experts.
    pub dense: Option<Weights>,
    pub gate: Option<SharedGate>,
    pub activation: Activation,
    /// Else each part's up rows follow all its gate rows.
    pub is_interleaved: bool,
    /// FP32: a row for each choice, and then the dense part's.
    pub hidden: View,
    pub output: View,
}

#[derive(Clone, Copy)]
pub(crate) struct Routed {
    pub weights: Weights,
    pub ids: View,
    pub shares: View,
    pub expert_map: Option<View>,
    /// The shares multiply the hidden values, and not the results.
    pub weighs_hidden: bool,
    pub identities: Option<Identities>,
}

impl Gemv {
    pub fn top_k(&self) -> u32 {
        self.routed.map_or(0, |routed| routed.ids.sizes()[2])
    }

    /// The experts' and the dense part's.
    pub fn weights(&self) -> [Option<Weights>; 2] {
        [self.routed.map(|routed| routed.weights), self.dense]
    }
}
