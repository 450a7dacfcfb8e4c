//! The runs of K that make up one matrix of the output.

use std::ops::Range;

use super::segments::ranges;
use crate::spec::params::groups::ScaleLayout;
use crate::steps::groups::GroupScales;
use crate::steps::product::{KLayout, Product};
use crate::types::{Result, invalid};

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

/// The group's first scale covers `lead` elements before it too.
fn cut(step: usize, batch: Option<usize>, group: Range<usize>, first_scale: usize, lead: usize) -> Vec<KRun> {
    let starts = (group.start - lead..group.end).step_by(step).filter(|_| !group.is_empty());
    let run = |(start, scale): (usize, usize)| KRun {
        batch,
        columns: group.start.max(start)..group.end.min(start + step),
        scale: scale * step,
        group: group.clone(),
    };
    starts.zip(first_scale..).map(run).collect()
}

/// Each group's, where it starts a column of scales of its own.
pub(super) fn runs_by_groups(step: usize, groups: &[Range<usize>]) -> Vec<Vec<KRun>> {
    let of_group = |taken: &mut usize, group: &Range<usize>| {
        let runs = cut(step, None, group.clone(), *taken, 0);
        *taken += runs.len();
        Some(runs)
    };
    groups.iter().scan(0, of_group).collect()
}

/// For each batch of the output, or one for them all. A layout must be live host memory.
pub(super) unsafe fn k_runs(Product { a, b, k: layout, .. }: &Product) -> Result<Vec<Vec<KRun>>> {
    let (batches, k, step) = (a.data.extents[0] as usize, a.k() as usize, a.block_k.min(b.block_k) as usize);
    match layout {
        KLayout::Whole => Ok(vec![cut(step, None, 0..k, 0, 0)]),
        // SAFETY: the caller's duty.
        KLayout::Groups { groups, scales, .. } => runs_of_groups(step, &unsafe { ranges(groups, k) }, *scales),
        KLayout::Summed { .. } => Ok(vec![(0..batches).flat_map(|batch| cut(step, Some(batch), 0..k, 0, 0)).collect()]),
    }
}

/// What this refuses, kernels/staging/k_groups.cuh turns into NaN.
fn runs_of_groups(step: usize, groups: &[Range<usize>], scales: Option<GroupScales>) -> Result<Vec<Vec<KRun>>> {
    let by_groups = runs_by_groups(step, groups);
    let Some(GroupScales { layout, columns }) = scales else { return Ok(by_groups) };
    let needed: usize = by_groups.iter().map(Vec::len).sum();
    let is_off_grid = |runs: &Vec<KRun>| runs.first().is_some_and(|run| run.scale != run.columns.start);
    match (layout, needed > columns as usize, by_groups.iter().position(is_off_grid)) {
        (ScaleLayout::OnGrid, ..) | (ScaleLayout::Either, true, _) => Ok(groups
            .iter()
            .map(|group| cut(step, None, group.clone(), group.start / step, group.start % step))
            .collect()),
        (ScaleLayout::ByGroups, true, _) => {
            Err(invalid!("a.scales has {columns} columns, but the groups need {needed}: ceil(size / 128) each"))
        }
        (ScaleLayout::Either, _, Some(group)) => Err(invalid!(
            "a.scales has {columns} columns, which may be on the grid or by groups, and for group {group}, from column {}, \
             that differs; give both operands the packing SCALES_ON_GRID or SCALES_BY_GROUPS",
            groups[group].start
        )),
        _ => Ok(by_groups),
    }
}
