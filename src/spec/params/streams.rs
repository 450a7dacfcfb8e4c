//! The parameters of a hyper-connection's kernels.

use zerocopy::{Immutable, IntoBytes};

use super::view::{Divisor, View};
use super::{Gap, Int};

pub const STREAMS: Int = 4;
/// Of a token: a share of each stream before the layer and after it, and one for each pair of streams.
pub const MIXES: Int = 24;

/// Every view has the tokens for batches.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct MixStreams {
    pub x: View,
    pub residual: View,
    pub post_mix: View,
    pub comb_mix: View,
    pub new_residual: View,
    pub width: Int,
    /// Four neighbouring values are one aligned access.
    pub vector: Int,
    /// It counts those fours.
    pub work: u32,
    pub per_token: Divisor,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct MixSettings {
    pub norm_epsilon: f32,
    pub pre_epsilon: f32,
    pub post_scale: f32,
    pub sinkhorn_epsilon: f32,
    pub sinkhorn_iterations: Int,
    pub y_epsilon: f32,
    pub y_scale: f32,
}

/// The batches of `products` and `squares` are the splits of K, and those of the other views the tokens.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct CollapseStreams {
    pub products: View,
    pub squares: View,
    pub residual: View,
    pub mix_scales: View,
    pub mix_biases: View,
    pub norm_weights: View,
    pub pre_mix: View,
    pub new_pre_mix: View,
    pub new_post_mix: View,
    pub new_comb_mix: View,
    pub y: View,
    pub settings: MixSettings,
    pub tokens: Int,
    pub width: Int,
    pub splits: Int,
    pub vector: Int,
    pub _gap: Gap,
}
