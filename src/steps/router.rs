//! From a router's logits to each token's experts and weights.

use super::view::{View, param};
use crate::spec::params::router as params;
use crate::types::Scoring;

/// What one warp holds.
pub(crate) const MOST_CHOICES: u32 = 32;
pub(crate) const MOST_EXPERTS: u32 = 32 * 32;

#[derive(Clone, Copy)]
pub(crate) struct Choose {
    pub logits: View,
    /// With a row for each token, or one for all.
    pub correction_bias: Option<View>,
    pub is_padding: Option<View>,
    pub scoring: Scoring,
    /// At least 1.
    pub groups: u32,
    pub top_groups: u32,
    pub renormalize: bool,
    pub scale: f32,
    pub ids: View,
    pub weights: View,
}

impl Choose {
    pub fn param(&self) -> params::Choose {
        let ([_, tokens, experts], group_lanes) = (self.logits.sizes(), 32 / self.groups.next_power_of_two());
        params::Choose {
            logits: param(self.logits),
            correction_bias: param(self.correction_bias),
            is_padding: param(self.is_padding),
            ids: param(self.ids),
            weights: param(self.weights),
            scoring: self.scoring,
            tokens,
            top_k: self.ids.sizes()[2],
            groups: self.groups,
            top_groups: self.top_groups,
            group_experts: experts / self.groups,
            group_lanes_log2: group_lanes.ilog2(),
            lane_experts: (experts / self.groups).div_ceil(group_lanes),
            renormalize: self.renormalize.into(),
            scale: self.scale,
        }
    }
}
