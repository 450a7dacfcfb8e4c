pub use crate::spec::params::activation::ActivationKind;

/// An activation, and where its gate and up values lie. By default it is `silu(gate) · up`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Swiglu {
    /// It says what the numbers below mean.
    pub kind: ActivationKind,
    /// Gate and up rows take turns in runs of this many, gate first. With 0, all gate rows come first.
    pub interleave: u32,
    /// Above 0; by default infinite.
    pub limit: f32,
    /// By default 1.
    pub alpha: f32,
    /// By default 0.
    pub beta: f32,
}

impl Default for Swiglu {
    fn default() -> Self {
        Self { kind: ActivationKind::Silu, interleave: 0, limit: f32::INFINITY, alpha: 1.0, beta: 0.0 }
    }
}

impl Swiglu {
    pub(crate) fn has_gate(&self) -> bool {
        self.kind != ActivationKind::Relu2
    }

    /// The values that it reads, for so many hidden ones.
    pub(crate) fn inputs_for(&self, width: i64) -> i64 {
        width << u32::from(self.has_gate())
    }
}
