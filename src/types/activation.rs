/// `g · sigmoid(alpha · g) · (u + beta)`, where `g = min(gate, limit)` and `u` is `up` clamped to `±limit`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Swiglu {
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
        Self { interleave: 0, limit: f32::INFINITY, alpha: 1.0, beta: 0.0 }
    }
}
