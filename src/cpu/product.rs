//! The products.

use std::ops::Range;

use super::element::{add_and_release, load, store};
use super::k_runs::{KRun, k_runs};
use super::segments::{Segment, padding, segments, strips};
use super::threads::for_each_task;
use super::tile::{self, Rows, SIDE};
use crate::spec::params::groups::Padding;
use crate::steps::epilogue::{Epilogue, SIGNAL_ROWS};
use crate::steps::product::Product;
use crate::types::Result;

pub(super) unsafe fn product(step: &Product, threads: usize) -> Result<()> {
    let (m, n) = (step.extents[1] as usize, step.extents[2] as usize);
    // SAFETY: the caller's duty.
    let (segments, depths) = unsafe { (segments(step), k_runs(step)?) };
    let strips = strips(&segments, SIDE);
    let across = n.div_ceil(SIDE);
    for_each_task(strips.len() * across, threads, |task| {
        let (strip, left) = (&strips[task / across], task % across * SIDE);
        // SAFETY: the caller's duty; tasks write different tiles, and D's elements do not overlap.
        unsafe { multiply_tile(step, strip, &depths[strip.batch % depths.len()], left..n.min(left + SIDE)) }
    });
    for (signal, segment) in
        step.epilogue.signal.iter().flat_map(|signal| segments.iter().map(move |segment| (signal, segment)))
    {
        let first = segment.batch * m.div_ceil(SIGNAL_ROWS as usize);
        // SAFETY: each group has a counter for each 64 rows of its capacity.
        (first..first + segment.rows.end.div_ceil(SIGNAL_ROWS as usize))
            .for_each(|index| unsafe { add_and_release(signal, index, n as i32) });
    }
    if let Some(groups) = step.m_groups().filter(|groups| groups.padding != Padding::Kept) {
        for row in padding(&segments, groups, m).into_iter().flatten() {
            // SAFETY: the row is inside D.
            (0..n).for_each(|column| unsafe { store(&step.epilogue.d, 0, row, column, 0.0) });
        }
    }
    Ok(())
}

unsafe fn multiply_tile(step: &Product, strip: &Segment, depth: &[KRun], columns: Range<usize>) {
    let (batch, rows) = (strip.batch, strip.rows.clone());
    let tokens = Rows { operand: &step.a, batch, rows: rows.clone().collect() };
    let weights = Rows { operand: &step.b, batch: strip.group, rows: columns.clone().collect() };
    // SAFETY: the caller's duty.
    let sums = unsafe { tile::multiply(&tokens, &weights, depth) };
    for (row, row_sums) in rows.zip(&sums) {
        for (column, &sum) in columns.clone().zip(row_sums) {
            // SAFETY: the place is inside D, and bias and C have its shape or broadcast to it.
            unsafe { finish(&step.epilogue, strip, row, column, sum) };
        }
    }
}

/// As kernels/epilogue/epilogue.cuh.
unsafe fn finish(epilogue: &Epilogue, strip: &Segment, row: usize, column: usize, sum: f32) {
    let place = epilogue.gaps.map_or(column, |gaps| gaps.place(column));
    let sum = if epilogue.alpha == 0.0 { 0.0 } else { sum * epilogue.alpha };
    // SAFETY: the caller's duty.
    unsafe {
        let sum = epilogue.bias.map_or(sum, |bias| sum + load(&bias, strip.group, row, column));
        let sum = epilogue.c.map_or(sum, |c| sum + load(&c, strip.batch, row, place));
        store(&epilogue.d, strip.batch, row, place, sum);
    }
}
