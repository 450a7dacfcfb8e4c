//! The products.

use std::ops::Range;

use super::depth::{KRun, k_runs};
use super::element::{add_and_release, load, store};
use super::segments::{Segment, padding, segments, strips};
use super::threads::for_each_task;
use super::tile::{self, Rows, SIDE};
use crate::problem::{GemmProblem, Padding, SIGNAL_ROWS};
use crate::types::Result;

/// # Safety
/// The problem's views must be live host memory that nothing else writes meanwhile.
pub(crate) unsafe fn gemm(problem: &GemmProblem, threads: usize) -> Result<()> {
    let (m, n) = (problem.shape.m as usize, problem.shape.n as usize);
    // SAFETY: the caller's duty.
    let (segments, depths) = unsafe { (segments(problem), k_runs(problem)?) };
    let strips = strips(&segments, SIDE);
    let across = n.div_ceil(SIDE);
    for_each_task(strips.len() * across, threads, |task| {
        let (strip, left) = (&strips[task / across], task % across * SIDE);
        // SAFETY: the caller's duty; tasks write different tiles, and D's elements do not overlap.
        unsafe { multiply_tile(problem, strip, &depths[strip.batch % depths.len()], left..n.min(left + SIDE)) }
    });
    for (signal, segment) in
        problem.signal.iter().flat_map(|signal| segments.iter().map(move |segment| (signal, segment)))
    {
        let first = segment.batch * m.div_ceil(SIGNAL_ROWS as usize);
        // SAFETY: each group has a counter for each 64 rows of its capacity.
        (first..first + segment.rows.end.div_ceil(SIGNAL_ROWS as usize))
            .for_each(|index| unsafe { add_and_release(signal, index, n as i32) });
    }
    if let Some(groups) = problem.groups.filter(|groups| groups.padding != Padding::Kept) {
        for row in padding(&segments, &groups, m).into_iter().flatten() {
            // SAFETY: the row is inside D.
            (0..n).for_each(|column| unsafe { store(&problem.d, 0, row, column, 0.0) });
        }
    }
    Ok(())
}

unsafe fn multiply_tile(problem: &GemmProblem, strip: &Segment, depth: &[KRun], columns: Range<usize>) {
    let (batch, rows) = (strip.batch, strip.rows.clone());
    let tokens = Rows { operand: &problem.a, batch, rows: rows.clone().collect() };
    let weights = Rows { operand: &problem.b, batch: strip.group, rows: columns.clone().collect() };
    // SAFETY: the caller's duty.
    let sums = unsafe { tile::multiply(&tokens, &weights, depth) };
    for (row, row_sums) in rows.zip(&sums) {
        for (column, &sum) in columns.clone().zip(row_sums) {
            let place = problem.gaps.map_or(column, |gaps| gaps.place(column));
            // SAFETY: the place is inside D, and bias and C have its shape or broadcast to it.
            unsafe {
                let with_bias = problem.bias.map_or(sum, |bias| sum + load(&bias, strip.group, row, column));
                store(
                    &problem.d,
                    batch,
                    row,
                    place,
                    problem.c.map_or(with_bias, |c| with_bias + load(&c, batch, row, place)),
                );
            }
        }
    }
}
