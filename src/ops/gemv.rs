//! The shortest way for one token.

use super::feed_forward::FeedForward;
use super::steps::Steps;
use crate::arch::suits_gemv;
use crate::steps::Work;
use crate::steps::cast::Cast;
use crate::steps::gemv::Gemv;
use crate::steps::operand::ScaledView;
use crate::steps::view::View;
use crate::types::{DType, Result, Swiglu};

impl FeedForward {
    /// As an MLP, with room for so many hidden values. Any number of tokens claims it, so that workspace grows with them.
    pub fn as_gemv(
        &self,
        cast: Option<Cast>,
        given: Swiglu,
        hidden: i64,
        output: View,
        steps: &mut Steps,
    ) -> Result<Gemv> {
        let (tokens, activation) = (self.first.tokens, self.first.activation);
        Ok(Gemv {
            token: cast.map_or(tokens, |cast| ScaledView { data: cast.values, scales: None, ..tokens }),
            routed: None,
            dense: Some(self.weights),
            gate: None,
            activation,
            is_interleaved: given.interleave != 0,
            hidden: steps.scratch.matrix(DType::F32, 1, hidden.min(MOST_HIDDEN))?,
            output,
        })
    }
}

/// With more, a layer takes the products' kernels.
const MOST_HIDDEN: i64 = 1 << 15;

impl Steps<'_> {
    pub(super) fn suits_gemv(&self, step: &Gemv) -> bool {
        self.planner.is_some_and(|planner| suits_gemv(step, &self.options, &planner.gpu))
    }

    pub(super) fn push_gemv(&mut self, step: Gemv) -> Result<()> {
        self.push(Work::GemvGateUp(Box::new(step)))?;
        self.push(Work::GemvDown(Box::new(step)))
    }
}
