//! What tools/tune.rs needs of the planner.

use super::spec::Spec;
use super::{Plan, Request, candidates, cost};
use crate::catalog::format::BLOCKS_128;
use crate::problem::GemmShape;
use crate::types::{Gpu, Options, Result};

/// A plain BF16 product with dependent launch, on a model of a card.
pub struct Case {
    request: Request,
    gpu: Gpu,
}

/// A plan for a case.
pub struct Candidate(Plan);

impl Case {
    /// `size` is M, N and K.
    pub fn new(gpu: &str, size: [u32; 3]) -> Result<Self> {
        let (gpu, [m, n, k]) = (Gpu::model(gpu)?, size);
        let shape = GemmShape::dense(BLOCKS_128, [1, m, n, k]);
        let options = Options { dependent_launch: true, ..Options::default() };
        Ok(Self { request: Request::new(shape, &options, &gpu), gpu })
    }

    /// Every plan that the planner weighs.
    pub fn candidates(&self) -> Vec<Candidate> {
        let mut found = Vec::new();
        candidates::for_each(&self.request, &self.gpu, &Spec::default(), |plan| found.push(Candidate(plan)));
        found
    }

    /// The plan that a kernel's text forces.
    pub fn forced(&self, text: &str) -> Result<Candidate> {
        Plan::choose(&self.request, &self.gpu, Some(text)).map(Candidate)
    }

    /// The planner's own choice.
    pub fn chosen(&self) -> Result<Candidate> {
        Plan::choose(&self.request, &self.gpu, None).map(Candidate)
    }

    /// The microseconds of a short burst, under the given values of [`constants`].
    pub fn estimate(&self, candidate: &Candidate, values: &[f64]) -> f64 {
        cost::Load::new(&candidate.0, &self.request, &self.gpu).microseconds(&cost::Constants::from_values(values))
    }
}

/// The cost model's constants, with their present values.
pub fn constants() -> Vec<(&'static str, f64)> {
    cost::FITTED.named_values()
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
