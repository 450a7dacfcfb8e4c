//! The dense product. An output's sum is in the same order whatever the shape and the thread count.

use std::ops::Range;

use super::element::{load, load_scale, store};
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
    let [batches, m, n] = problem.d.extents.map(|extent| extent as usize);
    let (down, across) = (m.div_ceil(SIDE), n.div_ceil(SIDE));
    let range = |tile: usize, extent: usize| tile * SIDE..extent.min((tile + 1) * SIDE);
    for_each_task(batches * down * across, threads, |task| {
        // SAFETY: the caller's duty; tasks write different tiles, and D's elements do not overlap.
        unsafe { multiply_tile(problem, task / across / down, range(task / across % down, m), range(task % across, n)) }
    });
}

unsafe fn multiply_tile(problem: &GemmProblem, batch: usize, rows: Range<usize>, columns: Range<usize>) {
    let mut sums = [[0f32; SIDE]; SIDE];
    let (mut tokens, mut weights) = (Vec::with_capacity(SIDE), Vec::with_capacity(SIDE));
    for k_block in 0..problem.shape.k_blocks() as usize {
        for (runs, operand, range) in [(&mut tokens, &problem.a, &rows), (&mut weights, &problem.b, &columns)] {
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
