//! The products. An output's sum is in the same order whatever the shape and the thread count.

use std::ops::Range;

use super::depth::{KRun, k_runs};
use super::element::{add_and_release, load, load_scale, store};
use super::segments::{Segment, padding, segments};
use super::threads::for_each_task;
use crate::problem::{GemmProblem, ScaledView, View};

const SIDE: usize = 32;
const LONGEST_RUN: usize = 128;
const SIGNAL_ROWS: usize = 64;
/// Independent partial sums, which the compiler turns into vector lanes.
const LANES: usize = 16;

/// One row's part of a run of K, filled up with zeros.
#[derive(Clone, Copy)]
struct Run {
    values: [f32; LONGEST_RUN],
    scale: f32,
}

/// # Safety
/// The problem's views must be live host memory that nothing else writes meanwhile.
pub(crate) unsafe fn gemm(problem: &GemmProblem, threads: usize) {
    let (m, n) = (problem.shape.m as usize, problem.shape.n as usize);
    // SAFETY: the caller's duty.
    let (segments, depths) = unsafe { (segments(problem), k_runs(problem)) };
    let cut = |rows: &Range<usize>, start: usize| start..rows.end.min(start + SIDE);
    let strips: Vec<_> = segments
        .iter()
        .flat_map(|s| s.rows.clone().step_by(SIDE).map(|top| Segment { rows: cut(&s.rows, top), ..*s }))
        .collect();
    let across = n.div_ceil(SIDE);
    for_each_task(strips.len() * across, threads, |task| {
        let strip = &strips[task / across];
        // SAFETY: the caller's duty; tasks write different tiles, and D's elements do not overlap.
        unsafe {
            multiply_tile(problem, strip, &depths[strip.batch % depths.len()], cut(&(0..n), task % across * SIDE))
        }
    });
    for (signal, segment) in
        problem.signal.iter().flat_map(|signal| segments.iter().map(move |segment| (signal, segment)))
    {
        let first = segment.batch * m.div_ceil(SIGNAL_ROWS);
        // SAFETY: each group has a counter for each 64 rows of its capacity.
        (first..first + segment.rows.end.div_ceil(SIGNAL_ROWS))
            .for_each(|index| unsafe { add_and_release(signal, index, n as i32) });
    }
    if let Some(groups) = problem.groups.filter(|groups| groups.zero_padding) {
        for row in padding(&segments, groups.alignment as usize, m).into_iter().flatten() {
            // SAFETY: the row is inside D.
            (0..n).for_each(|column| unsafe { store(&problem.d, 0, row, column, 0.0) });
        }
    }
}

unsafe fn multiply_tile(problem: &GemmProblem, strip: &Segment, depth: &[KRun], columns: Range<usize>) {
    let (batch, rows) = (strip.batch, strip.rows.clone());
    let mut sums = [[0f32; SIDE]; SIDE];
    let (mut tokens, mut weights) = (Vec::with_capacity(SIDE), Vec::with_capacity(SIDE));
    for k_run in depth {
        let length = k_run.columns.len().next_multiple_of(LANES);
        for (runs, operand, batch, range) in
            [(&mut tokens, &problem.a, batch, &rows), (&mut weights, &problem.b, strip.group, &columns)]
        {
            runs.clear();
            // SAFETY: the row and the block are inside the operand.
            runs.extend(
                range.clone().map(|row| unsafe { load_run(operand, k_run.batch.unwrap_or(batch), row, k_run) }),
            );
        }
        for (token, row_sums) in tokens.iter().zip(&mut sums) {
            for (weight, sum) in weights.iter().zip(row_sums) {
                *sum += dot(&token.values[..length], &weight.values[..length]) * (token.scale * weight.scale);
            }
        }
    }
    for (row, row_sums) in rows.zip(&sums) {
        for (column, &sum) in columns.clone().zip(row_sums) {
            let place = problem.gaps.map_or(column, |gaps| gaps.place(column));
            // SAFETY: the place is inside D, and bias and C have its shape or broadcast to it.
            unsafe {
                let with_bias = problem.bias.map_or(sum, |bias| sum + load(&bias, batch, row, column));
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

unsafe fn load_run(operand: &ScaledView, batch: usize, row: usize, run: &KRun) -> Run {
    let mut data = operand.data;
    if operand.by_groups {
        let address = data.address + (data.extents[1] as usize - 1) * run.group.start;
        data = View { address, strides: [0, run.group.len() as i64, 1], ..data };
    }
    let mut values = [0.0; LONGEST_RUN];
    // SAFETY: the caller's duty; the columns stop at K.
    unsafe {
        for (value, k) in values.iter_mut().zip(run.columns.clone()) {
            *value = load(&data, batch, row, k);
        }
        Run { values, scale: load_scale(operand, batch, row, run.scale) }
    }
}

/// The lengths are a multiple of 16.
pub(super) fn dot(first: &[f32], second: &[f32]) -> f32 {
    let mut lanes = [0f32; LANES];
    for (x, y) in first.chunks_exact(LANES).zip(second.chunks_exact(LANES)) {
        for lane in 0..LANES {
            lanes[lane] += x[lane] * y[lane];
        }
    }
    let quarters: [f32; 4] = std::array::from_fn(|i| (lanes[i] + lanes[i + 4]) + (lanes[i + 8] + lanes[i + 12]));
    quarters.iter().sum()
}
