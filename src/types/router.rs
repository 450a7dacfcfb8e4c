use super::tensor::Tensor;
pub use crate::spec::params::router::Scoring;

/// Chooses each token's experts. `ferrogemm.h` describes it in full, as `fg_router`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Router {
    /// `[E, H]`, 16-bit. The logits are the tokens' product with them.
    pub weights: Option<Tensor>,
    /// `[E]`, added to that product.
    pub bias: Option<Tensor>,
    /// `[T, E]`, in place of those two.
    pub logits: Option<Tensor>,
    /// `[E]` or `[T, E]`: added to the scores for choosing, and not for weighing.
    pub correction_bias: Option<Tensor>,
    /// `[T]` of [`DType::Bool`](crate::DType): the tokens that get ids of -1 and weights of 0.
    pub is_padding: Option<Tensor>,
    /// From logits to scores.
    pub scoring: Scoring,
    /// Equal runs of experts, or 0.
    pub groups: u32,
    /// Those of them from which a token chooses.
    pub top_groups: u32,
    /// If set, a token's weights are divided by their sum.
    pub renormalize: bool,
    /// Multiplies the weights last.
    pub scale: f32,
}

impl Router {
    /// With softmax, and nothing else.
    pub fn of_weights(weights: Tensor) -> Self {
        Self { weights: Some(weights), logits: None, ..Self::of_logits(weights) }
    }

    pub(crate) fn tensors(&mut self) -> [(&'static str, &mut Option<Tensor>); 5] {
        [
            ("router.weights", &mut self.weights),
            ("router.bias", &mut self.bias),
            ("router.logits", &mut self.logits),
            ("router.correction_bias", &mut self.correction_bias),
            ("router.is_padding", &mut self.is_padding),
        ]
    }

    /// With softmax, and nothing else.
    pub fn of_logits(logits: Tensor) -> Self {
        Self {
            weights: None,
            bias: None,
            logits: Some(logits),
            correction_bias: None,
            is_padding: None,
            scoring: Scoring::Softmax,
            groups: 0,
            top_groups: 0,
            renormalize: false,
            scale: 1.0,
        }
    }
}
