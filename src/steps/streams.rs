//! The steps of a hyper-connection, before its thin product and after. Views have the tokens for batches.

use super::view::View;
use crate::spec::params::streams::MixSettings;

pub(crate) struct MixStreams {
    pub x: View,
    pub residual: View,
    pub post_mix: View,
    pub comb_mix: View,
    pub new_residual: View,
}

pub(crate) struct CollapseStreams {
    /// The outputs of the thin product, whose batches are its splits.
    pub products: View,
    pub squares: View,
    pub residual: View,
    pub mix_scales: View,
    pub mix_biases: View,
    pub norm_weights: View,
    pub pre_mix: Option<View>,
    pub new_pre_mix: Option<View>,
    pub new_post_mix: View,
    pub new_comb_mix: View,
    pub y: View,
    pub settings: MixSettings,
}
