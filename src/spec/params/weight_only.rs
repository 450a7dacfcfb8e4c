//! The parameters of the kernels that decode weights.

use zerocopy::{Immutable, IntoBytes};

use super::cast::Cast;
use super::product::Params;
use super::view::{Divisor, View};
use super::{Gap, Int};

/// Weights in any format. The data of words of codes has the strides of its words.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct StoredWeights {
    pub data: View,
    pub scales: View,
    pub zero_points: View,
    pub global_scales: View,
    pub block_rows: Divisor,
    pub block_k: Divisor,
    /// The format's place in the table, for the kernels that take any.
    pub format: Int,
    /// Bytes are signed.
    pub is_signed: Int,
    /// Each word of data has eight rows.
    pub words_have_rows: Int,
    /// Of the rows in a word, as AWQ orders them.
    pub has_awq_order: Int,
    /// What each zero point lacks.
    pub zero_point_offset: Int,
    pub _gap: Gap,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct WeightOnlyParams {
    pub product: Params,
    /// On Hopper, the product's pipeline is of weights, and tokens have a ring of their own before it.
    pub token_stages: Int,
    pub panel_offset: Int,
    /// The second is a gated kernel's tensor of up rows.
    pub weights: [StoredWeights; 2],
}

/// From `weights` to the cast's `values` or `data`.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct WeightCast {
    pub cast: Cast,
    pub weights: StoredWeights,
}
