//! The products.

use std::ops::Range;

use super::element::{add_and_release, store};
use super::k_runs::{KRun, k_runs};
use super::output::rounded_stochastically;
use super::rows::{load_row, store_row};
use super::segments::{Segment, padding, segments, strips};
use super::threads::for_each_task;
use super::tile::{self, FEW_ROWS, Rows};
use crate::spec::params::groups::Padding;
use crate::steps::epilogue::{Epilogue, SIGNAL_ROWS};
use crate::steps::gaps::GRAIN;
use crate::steps::product::Product;
use crate::types::Result;

/// A tile decodes its part of both operands, so a larger one does less of that twice.
const LARGEST_SIDE: usize = 512;
const LEAST_WIDTH: usize = 64;
/// So that a thread that runs slowly holds up the others little.
const TILES_PER_THREAD: usize = 2;

pub(super) unsafe fn product(step: &Product, may_split_k: bool, threads: usize) -> Result<()> {
    let (m, n) = (step.extents[1] as usize, step.extents[2] as usize);
    // SAFETY: the caller's duty.
    let (segments, depths) = unsafe { (segments(step), k_runs(step)?) };
    let strips = strips(&segments, LARGEST_SIDE);
    let width = (n * strips.len() / TILES_PER_THREAD / threads).clamp(1, LARGEST_SIDE).next_multiple_of(LEAST_WIDTH);
    let across = n.div_ceil(width);
    for_each_task(strips.len() * across, threads, |task| {
        let (strip, left) = (&strips[task / across], task % across * width);
        let (depth, by_dots) = (&depths[strip.batch % depths.len()], strip.rows.len() <= FEW_ROWS && may_split_k);
        // SAFETY: the caller's duty; tasks write different tiles, and D's elements do not overlap.
        unsafe { multiply_tile(step, strip, depth, left..n.min(left + width), by_dots) }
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

unsafe fn multiply_tile(step: &Product, strip: &Segment, depth: &[KRun], columns: Range<usize>, by_dots: bool) {
    let tokens = Rows { operand: &step.a, batch: strip.batch, rows: strip.rows.clone() };
    let weights = Rows { operand: &step.b, batch: strip.group, rows: columns.clone() };
    // SAFETY: the caller's duty.
    let mut sums = unsafe { tile::multiply(&tokens, &weights, depth, by_dots) };
    let (piece, mut buffer) = (step.epilogue.gaps.map_or(columns.len(), |_| GRAIN as usize), vec![0.0; columns.len()]);
    for (row, row_sums) in tokens.rows.zip(sums.chunks_mut(columns.len())) {
        for (column, sums) in columns.clone().step_by(piece).zip(row_sums.chunks_mut(piece)) {
            // SAFETY: the piece is inside D, and bias and C have its shape or broadcast to it.
            unsafe { finish(&step.epilogue, strip, [row, column], sums, &mut buffer[..piece]) };
        }
    }
}

/// As kernels/epilogue/epilogue.cuh, for neighbouring sums with no gap among them.
unsafe fn finish(
    epilogue: &Epilogue,
    strip: &Segment,
    [row, column]: [usize; 2],
    sums: &mut [f32],
    buffer: &mut [f32],
) {
    let place = [strip.batch, row, epilogue.gaps.map_or(column, |gaps| gaps.place(column))];
    sums.iter_mut().for_each(|sum| *sum = if epilogue.alpha == 0.0 { 0.0 } else { *sum * epilogue.alpha });
    let addends = [epilogue.bias.map(|bias| (bias, [strip.group, row, column])), epilogue.c.map(|c| (c, place))];
    for (view, from) in addends.into_iter().flatten() {
        // SAFETY: the caller's duty.
        unsafe { load_row(&view, from, buffer) };
        sums.iter_mut().zip(&*buffer).for_each(|(sum, value)| *sum += value);
    }
    if epilogue.rounds_stochastically {
        sums.iter_mut().zip(column..).for_each(|(sum, column)| *sum = rounded_stochastically::<7>(*sum, column));
    }
    // SAFETY: the caller's duty.
    unsafe { store_row(&epilogue.d, place, sums) };
}
