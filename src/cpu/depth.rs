//! The runs of K that make up one matrix of the output.

use std::ops::Range;

use super::segments::ranges;
use crate::problem::{GemmProblem, Runs};

/// Elements that share a scale, or for 16-bit operands as many as one would.
pub(super) struct KRun {
    /// Of both operands, in a sum over batches.
    pub batch: Option<usize>,
    pub columns: Range<usize>,
    pub scale: usize,
    /// The columns of the whole group.
    pub group: Range<usize>,
}

/// For each batch of the output, or one for them all. A layout must be live host memory.
pub(super) unsafe fn k_runs(problem: &GemmProblem) -> Vec<Vec<KRun>> {
    let ([batches, _, k], step) = (problem.a.data.extents.map(|extent| extent as usize), problem.a.block_k as usize);
    let cut = move |batch: Option<usize>, group: Range<usize>, scales: Range<usize>| {
        let starts = group.clone().step_by(step).zip(scales);
        starts.map(move |(start, scale)| KRun {
            batch,
            columns: start..group.end.min(start + step),
            scale,
            group: group.clone(),
        })
    };
    match (problem.shape.runs, problem.k_groups()) {
        (Some(Runs::Groups { blocks, .. }), Some(groups)) => {
            let mut scales = 0..blocks as usize;
            let of_group = |group| {
                let runs: Vec<_> = cut(None, group, scales.clone()).collect();
                scales.start += runs.len();
                runs
            };
            // SAFETY: the caller's duty.
            unsafe { ranges(groups, k) }.into_iter().map(of_group).collect()
        }
        (Some(_), _) => vec![(0..batches).flat_map(|batch| cut(Some(batch), 0..k, 0..k)).collect()],
        (None, _) => vec![cut(None, 0..k, 0..k).collect()],
    }
}
