//! The products. An output's sum is in the same order whatever the shape and the thread count.

use std::ops::Range;

use super::element::{load, load_scale, store};
use super::segments::{Segment, padding, segments};
use super::threads::for_each_task;
use crate::problem::{BLOCK_K, GemmProblem, ScaledView};

const SIDE: usize = 32;
/// Independent partial sums, which the compiler turns into vector lanes.
const LANES: usize = 16;

/// One row's part of a K block, with zeros past K.
#[derive(Clone, Copy)]
struct Run {
    values: [f32; BLOCK_K as usize],
    scale: f32,
}

/// # Safety
/// The problem's views must be live host memory that nothing else writes meanwhile.
pub(crate) unsafe fn gemm(problem: &GemmProblem, threads: usize) {
    if problem.shape.is_empty() {
        return;
    }
    let (m, n) = (problem.shape.m as usize, problem.shape.n as usize);
    // SAFETY: the caller's duty.
    let segments = unsafe { segments(problem) };
    let cut = |rows: &Range<usize>, start: usize| start..rows.end.min(start + SIDE);
    let strips: Vec<_> = segments
        .iter()
        .flat_map(|s| s.rows.clone().step_by(SIDE).map(|top| Segment { rows: cut(&s.rows, top), ..*s }))
        .collect();
    let across = n.div_ceil(SIDE);
    for_each_task(strips.len() * across, threads, |task| {
        // SAFETY: the caller's duty; tasks write different tiles, and D's elements do not overlap.
        unsafe { multiply_tile(problem, &strips[task / across], cut(&(0..n), task % across * SIDE)) }
    });
    if let Some(groups) = problem.groups.filter(|groups| groups.zero_padding) {
        for row in padding(&segments, groups.alignment as usize, m).into_iter().flatten() {
            // SAFETY: the row is inside D.
            (0..n).for_each(|column| unsafe { store(&problem.d, 0, row, column, 0.0) });
        }
    }
}

unsafe fn multiply_tile(problem: &GemmProblem, strip: &Segment, columns: Range<usize>) {
    let (batch, rows) = (strip.batch, strip.rows.clone());
    let mut sums = [[0f32; SIDE]; SIDE];
    let (mut tokens, mut weights) = (Vec::with_capacity(SIDE), Vec::with_capacity(SIDE));
    for k_block in 0..problem.shape.k_blocks() as usize {
        for (runs, operand, batch, range) in
            [(&mut tokens, &problem.a, batch, &rows), (&mut weights, &problem.b, strip.group, &columns)]
        {
            runs.clear();
            // SAFETY: the row and the block are inside the operand.
            runs.extend(range.clone().map(|row| unsafe { load_run(operand, batch, row, k_block) }));
        }
        for (token, row_sums) in tokens.iter().zip(&mut sums) {
            for (weight, sum) in weights.iter().zip(row_sums) {
                *sum += dot(token, weight) * (token.scale * weight.scale);
            }
        }
    }
    for (row, row_sums) in rows.zip(&sums) {
        for (column, &sum) in columns.clone().zip(row_sums) {
            // SAFETY: the place is inside D, and bias and C have its shape or broadcast to it.
            unsafe {
                let total = problem
                    .bias
                    .iter()
                    .chain(&problem.c)
                    .fold(sum, |total, term| total + load(term, batch, row, column));
                store(&problem.d, batch, row, column, total);
            }
        }
    }
}

unsafe fn load_run(operand: &ScaledView, batch: usize, row: usize, k_block: usize) -> Run {
    let mut values = [0.0; BLOCK_K as usize];
    // SAFETY: the caller's duty; the columns stop at K.
    unsafe {
        for (value, k) in values.iter_mut().zip(k_block * BLOCK_K as usize..operand.data.extents[2] as usize) {
            *value = load(&operand.data, batch, row, k);
        }
        Run { values, scale: load_scale(operand, batch, row, k_block) }
    }
}

fn dot(first: &Run, second: &Run) -> f32 {
    let mut lanes = [0f32; LANES];
    for (x, y) in first.values.chunks_exact(LANES).zip(second.values.chunks_exact(LANES)) {
        for lane in 0..LANES {
            lanes[lane] += x[lane] * y[lane];
        }
    }
    let quarters: [f32; 4] = std::array::from_fn(|i| (lanes[i] + lanes[i + 4]) + (lanes[i + 8] + lanes[i + 12]));
    quarters.iter().sum()
}
