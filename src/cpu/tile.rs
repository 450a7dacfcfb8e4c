//! One tile of a product. An output's sum is in the same order whatever the shape and the thread count.

use super::element::{load, load_scale};
use super::k_runs::KRun;
use super::repack::load_repacked;
use crate::steps::operand::ScaledView;
use crate::steps::view::View;

pub(super) const SIDE: usize = 32;
const LONGEST_RUN: usize = 128;
/// Independent partial sums, which the compiler turns into vector lanes.
const LANES: usize = 16;

/// Up to `SIDE` rows of one matrix of an operand. One that does not exist reads as zeros.
pub(super) struct Rows<'a> {
    pub operand: &'a ScaledView,
    pub batch: usize,
    pub rows: Vec<usize>,
}

/// One row's part of a run of K, filled up with zeros.
#[derive(Clone, Copy)]
struct Run {
    values: [f32; LONGEST_RUN],
    scale: f32,
}

/// The sums by token and then by weight. The operands must be live host memory, and hold the runs.
pub(super) unsafe fn multiply(tokens: &Rows, weights: &Rows, depth: &[KRun]) -> [[f32; SIDE]; SIDE] {
    let (mut sums, mut runs) = ([[0f32; SIDE]; SIDE], [Vec::with_capacity(SIDE), Vec::with_capacity(SIDE)]);
    for k_run in depth {
        let length = k_run.columns.len().next_multiple_of(LANES);
        for (runs, Rows { operand, batch, rows }) in runs.iter_mut().zip([tokens, weights]) {
            runs.clear();
            // SAFETY: the caller's duty.
            runs.extend(
                rows.iter().map(|&row| unsafe { load_run(operand, k_run.batch.unwrap_or(*batch), row, k_run) }),
            );
        }
        for (token, row_sums) in runs[0].iter().zip(&mut sums) {
            for (weight, sum) in runs[1].iter().zip(row_sums) {
                *sum += dot(&token.values[..length], &weight.values[..length]) * (token.scale * weight.scale);
            }
        }
    }
    sums
}

unsafe fn load_run(operand: &ScaledView, batch: usize, row: usize, run: &KRun) -> Run {
    let mut data = operand.data;
    if operand.by_groups {
        let address = data.address + (data.extents[1] as usize - 1) * run.group.start;
        data = View { address, strides: [0, run.group.len() as i64, 1], ..data };
    }
    let mut values = [0.0; LONGEST_RUN];
    if row >= data.extents[1] as usize {
        return Run { values, scale: 0.0 };
    }
    // SAFETY: the caller's duty; the columns stop at K.
    unsafe {
        for (value, k) in values.iter_mut().zip(run.columns.clone()) {
            *value = if operand.is_repacked { load_repacked(&data, batch, row, k) } else { load(&data, batch, row, k) };
        }
        Run { values, scale: load_scale(operand, batch, row, run.scale / operand.block_k as usize) }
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
