//! What follows the gate and up product of an expert or an MLP.

use zerocopy::{Immutable, IntoBytes};

use super::view::{Divisor, View};
use super::{Gap, Int};

/// A function of a gate value g and an up value u, with the numbers of a `Swiglu`. c(u) is u clamped to ±limit.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
#[non_exhaustive]
pub enum ActivationKind {
    /// m · sigmoid(alpha · m) · (c(u) + beta), where m = min(g, limit).
    #[default]
    Silu,
    /// min(g · sigmoid(alpha · g), limit) · (c(u) + beta).
    SiluThenClamp,
    /// gelu(min(g, limit)) · (c(u) + beta).
    Gelu,
    /// The same with GELU's tanh form.
    GeluTanh,
    /// alpha · tanh(g / alpha) · sigmoid(g) · beta · tanh(u / beta); with a beta of 0, u as it is.
    Situ,
    /// max(u, 0)², with no gate.
    Relu2,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Activation {
    pub scales: View,
    pub row_weights: View,
    pub kind: ActivationKind,
    pub limit: f32,
    pub alpha: f32,
    pub beta: f32,
    pub width: Int,
    pub scale_block: Int,
    pub power_of_two: Int,
    /// Four neighbouring hidden values are one aligned store.
    pub vector: Int,
    /// A tile's gate rows and its up rows are two runs; else they take turns in one.
    pub apart: Int,
    /// Gate and up rows take turns in runs of this many. Without a gate, it is half a tile.
    pub run: Divisor,
    /// The up rows are a tensor like the gate's. Its map stands in for B's short box, and its scales lie this far on.
    pub has_up_tensor: Int,
    pub _gap: Gap,
    pub up_scales_offset: i64,
}
