//! The runs of K that make up one matrix of the output.

use std::ops::Range;

use super::segments::ranges;
use crate::problem::{GemmProblem, Runs, ScaledView};

/// Elements that share a scale, or for 16-bit operands as many as one would.
pub(super) struct KRun {
    /// Of both operands, in a sum over batches.
    pub batch: Option<usize>,
    pub columns: Range<usize>,
    /// Where it starts, in the columns that the scales cover.
    pub scale: usize,
    /// The columns of the whole group.
    pub group: Range<usize>,
}

fn run_length(a: &ScaledView, b: &ScaledView) -> usize {
    a.block_k.min(b.block_k) as usize
}

fn cut(step: usize, batch: Option<usize>, group: Range<usize>, scales: Range<usize>) -> impl Iterator<Item = KRun> {
    let starts = group.clone().step_by(step).zip(scales);
    starts.map(move |(start, scale)| KRun {
        batch,
        columns: start..group.end.min(start + step),
        scale: scale * step,
        group: group.clone(),
    })
}

/// All of K.
pub(super) fn plain_runs(a: &ScaledView, b: &ScaledView) -> Vec<KRun> {
    cut(run_length(a, b), None, 0..a.k() as usize, 0..a.k() as usize).collect()
}

/// For each batch of the output, or one for them all. A layout must be live host memory.
pub(super) unsafe fn k_runs(problem: &GemmProblem) -> Vec<Vec<KRun>> {
    let ([batches, _, k], step) =
        (problem.a.data.extents.map(|extent| extent as usize), run_length(&problem.a, &problem.b));
    match (problem.shape.runs, problem.k_groups()) {
        (Some(Runs::Groups { blocks, .. }), Some(groups)) => {
            let mut scales = 0..blocks as usize;
            let of_group = |group| {
                let runs: Vec<_> = cut(step, None, group, scales.clone()).collect();
                scales.start += runs.len();
                runs
            };
            // SAFETY: the caller's duty.
            unsafe { ranges(groups, k) }.into_iter().map(of_group).collect()
        }
        (Some(_), _) => vec![(0..batches).flat_map(|batch| cut(step, Some(batch), 0..k, 0..k)).collect()],
        (None, _) => vec![plain_runs(&problem.a, &problem.b)],
    }
}
