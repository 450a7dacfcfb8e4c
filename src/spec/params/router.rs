//! The parameters of a router's choice.

use zerocopy::{Immutable, IntoBytes};

use super::Int;
use super::view::View;

/// From a token's logits to its scores.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
#[non_exhaustive]
pub enum Scoring {
    /// Over all the experts.
    #[default]
    Softmax,
    /// Of each logit.
    Sigmoid,
    /// sqrt(log(1 + exp(logit))).
    SqrtSoftplus,
}

/// A warp takes a token. Each group has a power of two of its lanes, and each of those a run of its experts.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Choose {
    pub logits: View,
    pub correction_bias: View,
    pub is_padding: View,
    pub ids: View,
    pub weights: View,
    pub scoring: Scoring,
    pub tokens: Int,
    pub top_k: Int,
    pub groups: Int,
    pub top_groups: Int,
    pub group_experts: Int,
    pub group_lanes_log2: Int,
    pub lane_experts: Int,
    pub renormalize: Int,
    pub scale: f32,
}
