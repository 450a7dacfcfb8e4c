//! The runs of K that make up one matrix of the output.

use std::ops::Range;

use super::segments::ranges;
use crate::spec::params::groups::ScaleLayout;
use crate::steps::groups::GroupScales;
use crate::steps::product::{KLayout, Product};
use crate::types::{Result, invalid};

/// Neighbouring columns of both operands.
pub(super) struct KRun {
    /// Of both operands, in a sum over batches.
    pub batch: Option<usize>,
    pub columns: Range<usize>,
    /// Where it starts, in the columns that the scales cover.
    pub scale_column: usize,
}

fn on_grid(columns: Range<usize>) -> KRun {
    KRun { batch: None, scale_column: columns.start, columns }
}

/// For each batch of the output, or one for them all. A layout must be live host memory.
pub(super) unsafe fn k_runs(Product { a, k: layout, .. }: &Product) -> Result<Vec<Vec<KRun>>> {
    let (batches, k) = (a.data.extents[0] as usize, a.k() as usize);
    Ok(match layout {
        KLayout::Whole => vec![vec![on_grid(0..k)]],
        KLayout::Groups { groups, scales, .. } => {
            // SAFETY: the caller's duty.
            let runs = runs_of_groups(a.block_k as usize, unsafe { ranges(groups, k) }, *scales)?;
            runs.into_iter().map(|run| vec![run]).collect()
        }
        KLayout::Summed { .. } => {
            vec![(0..batches).map(|batch| KRun { batch: Some(batch), ..on_grid(0..k) }).collect()]
        }
    })
}

/// What this refuses, kernels/staging/k_groups.cuh turns into NaN.
fn runs_of_groups(block_k: usize, groups: Vec<Range<usize>>, scales: Option<GroupScales>) -> Result<Vec<KRun>> {
    let (mut by_groups, mut needed) = (Vec::new(), 0);
    for columns in &groups {
        by_groups.push(KRun { scale_column: needed * block_k, ..on_grid(columns.clone()) });
        needed += columns.len().div_ceil(block_k);
    }
    let Some(GroupScales { layout, columns }) = scales else { return Ok(by_groups) };
    let is_off_grid = |run: &KRun| !run.columns.is_empty() && run.scale_column != run.columns.start;
    match (layout, needed > columns as usize, by_groups.iter().position(is_off_grid)) {
        (ScaleLayout::OnGrid, ..) | (ScaleLayout::Either, true, _) => Ok(groups.into_iter().map(on_grid).collect()),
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
