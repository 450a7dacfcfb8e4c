//! What tools/tune.rs needs of the planner.

use super::constants::{Constants, FITTED};
use super::spec::Spec;
use super::{Plan, Request, candidates, cost};
use crate::catalog::format::{BLOCKS_128, Format, ROWS_128};
use crate::problem::{GemmShape, Grouping, Output};
use crate::types::{DType, Gpu, Options, Result, invalid};

/// One of the benchmark's products with dependent launch, on a model of a card.
pub struct Case {
    request: Request,
    gpu: Gpu,
}

/// A plan for a case.
pub struct Candidate(Plan);

impl Case {
    /// With groups, `m` is their mean rows.
    pub fn new(gpu: &str, operation: &str, [groups, m, n, k]: [u32; 4]) -> Result<Self> {
        let dense = |format| GemmShape::dense(format, [1, m, n, k]);
        let grouped =
            |m, expected_rows| GemmShape { m, grouping: Some(Grouping { groups, expected_rows }), ..dense(BLOCKS_128) };
        let accumulating = Output { has_addends: true, ..Output::aligned(DType::F32) };
        let shape = match operation {
            "dense" => dense(BLOCKS_128),
            "bf16" => dense(Format::SixteenBit),
            "wgrad" => GemmShape { output: accumulating, b_is_fresh: true, ..dense(ROWS_128) },
            "contiguous" => grouped(groups * (m + 64), m),
            "masked" => grouped((2 * m).next_multiple_of(128).max(256), m * 6 / 5),
            _ => return Err(invalid!("{operation} is not dense, bf16, wgrad, contiguous or masked")),
        };
        let gpu = Gpu::model(gpu)?;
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
        cost::Load::new(&candidate.0, &self.request, &self.gpu).microseconds(&Constants::from_values(values))
    }
}

/// The cost model's constants, with their present values.
pub fn constants() -> Vec<(&'static str, f64)> {
    FITTED.named_values()
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
