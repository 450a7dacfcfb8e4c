//! The experts' first product as a GPU runs it: in one gated kernel, or else as a grouped product between two others.

use super::scratch::Scratch;
use super::shape::{Fusion, GemmShape, Obstacle};
use super::{GateUpProblem, GemmProblem, ScaledView, View};
use crate::catalog::format::Format;
use crate::catalog::kernel::{Family, KERNELS};
use crate::types::{DType, Result};

/// The hidden values of a gated tile.
const TILE_WIDTH: u32 = 128;
/// The rows of a gated tile that share a scale of E4M3 weights.
const SCALE_RUN: u32 = 16;

pub(crate) struct GateUpSteps {
    pub product: GemmProblem,
    /// If so, the product writes FP32 sums into workspace, and with sources reads its tokens from there.
    pub unfused: Option<Unfused>,
    pub bytes: i64,
}

/// Why no gated kernel runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Unfused {
    /// Only Hopper has them, and not for GGUF.
    Portable,
    Forced,
    Format,
    Interleave,
    Layout(Obstacle),
}

impl GateUpSteps {
    /// For a problem that is not empty. `start` is that of the workspace.
    pub fn new(problem: &GateUpProblem, ruled_out: Option<Unfused>, start: usize) -> Result<Self> {
        let ruled_out = problem.format.is_gguf().then_some(Unfused::Portable).or(ruled_out);
        match ruled_out.map_or_else(|| fused(problem), Err) {
            Ok(product) => Ok(Self { product, unfused: None, bytes: 0 }),
            Err(reason) => Self::through_workspace(problem, reason, start),
        }
    }

    fn through_workspace(problem: &GateUpProblem, reason: Unfused, start: usize) -> Result<Self> {
        let (mut scratch, mut tokens) = (Scratch::new(start), problem.tokens);
        let mut by_rows = |dtype: DType, columns: i64| {
            View::matrices("workspace", &scratch.tensor(dtype, &[problem.hidden.data.extents[1], columns]), &[dtype])
        };
        if problem.sources.is_some() {
            let blocks = i64::from((tokens.k() as u32).div_ceil(tokens.block_k));
            tokens.scales = tokens.scales.map(|_| by_rows(DType::F32, blocks)).transpose()?;
            tokens.data = by_rows(tokens.data.dtype, tokens.k())?;
        }
        let sums = by_rows(DType::F32, problem.weights.data.extents[1])?;
        Ok(Self { product: product(problem, tokens, sums, Fusion::None), unfused: Some(reason), bytes: scratch.bytes })
    }
}

fn fused(problem: &GateUpProblem) -> std::result::Result<GemmProblem, Unfused> {
    if !KERNELS.iter().any(|kernel| kernel.family == Family::Gated && kernel.format == problem.format) {
        return Err(Unfused::Format);
    }
    let (run, width) = (problem.activation.interleave, problem.hidden.data.extents[2] as u32);
    let apart = !(TILE_WIDTH / 2).is_multiple_of(run);
    let quantises = problem.weights.scales.is_some() && problem.tokens.scales.is_none();
    let product = product(problem, problem.tokens, problem.hidden.data, Fusion::Gating { apart, quantises });
    let shape = &product.shape;
    // Up rows must start on a run of scales, or if transposed where TMA can.
    let needs_aligned_runs = matches!(shape.format, Format::Scaled { .. }) || shape.transposed[1];
    if apart
        && !(run.is_multiple_of(TILE_WIDTH) || (run == width && (run.is_multiple_of(SCALE_RUN) || !needs_aligned_runs)))
    {
        return Err(Unfused::Interleave);
    }
    if quantises && !shape.k.is_multiple_of(16) {
        return Err(Unfused::Layout(Obstacle::OddK));
    }
    shape.obstacle.or(shape.mixed_obstacle).map_or(Ok(product), |obstacle| Err(Unfused::Layout(obstacle)))
}

fn product(problem: &GateUpProblem, a: ScaledView, d: View, fusion: Fusion) -> GemmProblem {
    let (b, extents) = (problem.weights, [1, d.extents[1], problem.weights.data.extents[1], a.k()]);
    let dense = GemmShape::dense(problem.format, extents.map(|extent| extent as u32));
    let mut product = GemmProblem {
        a,
        b,
        d,
        c: None,
        bias: problem.bias,
        gaps: None,
        groups: problem.listed_experts.or(Some(problem.experts)),
        group_scales: None,
        signal: None,
        follows_larger_m: problem.follows_larger_m && (fusion != Fusion::None || problem.sources.is_none()),
        shape: GemmShape { fusion, grouping: Some(problem.spread), ..dense },
    };
    product.note_layouts();
    product
}

impl std::fmt::Display for Unfused {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Portable => write!(f, "the portable path has no gated kernels"),
            Self::Forced => write!(f, "another kernel was forced"),
            Self::Format => write!(f, "the gated kernels take FP4, 16-bit weights, and FP8 with 128x128 scales"),
            Self::Interleave => write!(
                f,
                "the gated kernels take an interleave that divides 64 or is a multiple of 128, or none where 16 divides I"
            ),
            Self::Layout(obstacle) => write!(f, "{obstacle} (a is the tokens, and b is gate_up)"),
        }
    }
}
