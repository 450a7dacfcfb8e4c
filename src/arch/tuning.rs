//! What tools/tune.rs needs of the planner.

use super::planner::{Choice, Planner, for_each_candidate};
use super::request::Request;
use crate::spec::formats::Format;
use crate::spec::params::groups::GroupKind;
use crate::steps::epilogue::Output;
use crate::steps::operand::ScaledView;
use crate::steps::shape::{Fusion, Grouping, Shape};
use crate::steps::view::View;
use crate::types::{DType, Gpu, NamedFormat, Options, Path, Result, invalid};

/// A model of a card, on the path that `FERROGEMM_PATH` names.
pub struct Card(Planner);

/// One of the products of tools/time_plans.py, with dependent launch.
pub struct Case(Request);

/// A kernel and its plan.
pub struct Candidate(Choice);

impl Card {
    /// As `Context::model`.
    pub fn new(model: &str) -> Result<Self> {
        Ok(Self(Planner::new(Gpu::model(model)?.on_path(Path::from_environment()?)?)))
    }

    /// With groups, `m` is their mean rows.
    pub fn case(&self, operation: &str, [groups, m, n, k]: [u32; 4]) -> Result<Case> {
        let dense = |format| Shape::dense(format, [1, m, n, k]);
        let fp8 = dense(Format::Blocks128);
        let grouped =
            |kind, m, expected_rows| Shape { m, grouping: Some(Grouping { groups, expected_rows, kind }), ..fp8 };
        let shape = match operation {
            "dense" => fp8,
            "bf16" => dense(Format::SixteenBit),
            "blocks32" => dense(Format::Blocks32),
            "fp4" => dense(Format::Fp4),
            "linear" => Shape { fusion: Fusion::Quantizer { from: DType::BF16 }, ..fp8 },
            "wgrad" => Shape {
                output: Output { dtype: DType::F32, is_identity: false, only_adds: true, ..fp8.output },
                b_is_fresh: true,
                ..dense(Format::Rows128)
            },
            "contiguous" => grouped(GroupKind::RowIds, groups * (m + 64), m),
            "masked" => grouped(GroupKind::Counts, (2 * m).next_multiple_of(128).max(256), m * 6 / 5),
            "gate_up" => Shape {
                m: groups * m,
                output: Output { dtype: DType::E4M3, ..fp8.output },
                grouping: Some(Grouping::of_random_picks(groups, (groups * m).into())),
                fusion: Fusion::Gating { apart: true, quantizes: false, suits_wide: true },
                ..fp8
            },
            name => dense(weight_only_format(name).ok_or_else(|| {
                invalid!("{name} is none of the products of tools/time_plans.py, and no weight-only format")
            })?),
        };
        Ok(Case(Request::new(shape, &Options { dependent_launch: true, ..Options::default() }, &self.0.gpu)))
    }

    /// Every plan that the planner weighs.
    pub fn candidates(&self, case: &Case) -> Vec<Candidate> {
        let mut found = Vec::new();
        for_each_candidate(&case.0, &self.0.gpu, None, &mut |choice| found.push(Candidate(choice)));
        found
    }

    /// The planner's own choice, or the one that a kernel's text forces.
    pub fn choose(&self, case: &Case, forced: Option<&str>) -> Result<Candidate> {
        self.0.choose(&case.0, forced).map(Candidate)
    }

    /// In microseconds, with any other values for the constants of the candidate's cost model.
    pub fn estimate(&self, case: &Case, Candidate(choice): &Candidate, values: Option<&[f64]>) -> f64 {
        choice.kernel.estimate(&choice.plan, &case.0, &self.0.gpu, values)
    }
}

fn weight_only_format(name: &str) -> Option<Format> {
    let NamedFormat { dtype, scales, .. } = NamedFormat::all().into_iter().find(|format| format.name == name)?;
    let weights = ScaledView::unscaled(View { dtype, ..View::bytes("b", 0, 0) });
    ScaledView { block_k: scales.map_or(weights.block_k, |(_, [_, block_k])| block_k), ..weights }.decoded_format()
}

impl Candidate {
    /// The file of src/arch that has its cost model's constants, and those with their present values.
    pub fn cost_model(&self, case: &Case) -> (&'static str, Vec<(&'static str, f64)>) {
        self.0.kernel.cost_model(&case.0.shape)
    }
}

impl std::fmt::Display for Candidate {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}
