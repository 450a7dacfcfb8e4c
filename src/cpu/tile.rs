//! One tile of a product, from panels of both operands that are decoded to FP32.

use std::ops::Range;

use matrixmultiply::sgemm;

use super::decoder::Decoder;
use super::k_runs::KRun;
use super::lanes::dot;
use crate::steps::operand::ScaledView;
use crate::steps::view::View;

/// For up to so many tokens, packing the weights for `sgemm` would take longer than multiplying them.
pub(super) const FEW_ROWS: usize = 16;
/// The columns of a panel. Every type's blocks divide both.
const PANEL_K: usize = 256;
const FEW_ROWS_PANEL_K: usize = 2048;

/// Some rows of one matrix of an operand.
pub(super) struct Rows<'a> {
    pub operand: &'a ScaledView,
    pub batch: usize,
    pub rows: Range<usize>,
}

/// The sums by token and then by weight. With `by_dots` or without, the order of one depends on `depth` alone.
///
/// # Safety
/// The operands must be live host memory, and hold the runs.
pub(super) unsafe fn multiply(tokens: &Rows, weights: &Rows, depth: &[KRun], by_dots: bool) -> Vec<f32> {
    let (m, n, panel_k) = (tokens.rows.len(), weights.rows.len(), if by_dots { FEW_ROWS_PANEL_K } else { PANEL_K });
    let (mut sums, mut token_lines, mut weight_lines) = (vec![0.0; m * n], Vec::new(), Vec::new());
    for run in depth.iter().filter(|run| !run.columns.is_empty()) {
        let [mut decode_token, mut decode_weight] = [tokens, weights].map(|rows| {
            let (mut decoder, batch) = (Decoder::new(in_run(rows.operand, run)), run.batch.unwrap_or(rows.batch));
            // SAFETY: the caller's duty.
            move |row: usize, offset: usize, values: &mut [f32]| unsafe {
                decoder.decode([batch, row, run.columns.start + offset], run.scale_column + offset, values)
            }
        });
        for offset in (0..run.columns.len()).step_by(panel_k) {
            let k = panel_k.min(run.columns.len() - offset);
            let token_panel = on_cache_lines(&mut token_lines, m * k);
            let weight_panel = on_cache_lines(&mut weight_lines, if by_dots { k } else { n * k });
            tokens.rows.clone().zip(token_panel.chunks_mut(k)).for_each(|(row, to)| decode_token(row, offset, to));
            if by_dots {
                for (column, row) in weights.rows.clone().enumerate() {
                    decode_weight(row, offset, weight_panel);
                    let sums_of_column = sums[column..].iter_mut().step_by(n);
                    sums_of_column.zip(token_panel.chunks(k)).for_each(|(sum, token)| *sum += dot(token, weight_panel));
                }
            } else {
                weights
                    .rows
                    .clone()
                    .zip(weight_panel.chunks_mut(k))
                    .for_each(|(row, to)| decode_weight(row, offset, to));
                let (a, b, c) = (token_panel.as_ptr(), weight_panel.as_ptr(), sums.as_mut_ptr());
                // SAFETY: the three have these shapes.
                unsafe { sgemm(m, k, n, 1.0, a, k as isize, 1, b, 1, k as isize, 1.0, c, n as isize, 1) };
            }
        }
    }
    sums
}

/// Vectors that straddle two are slower to store.
fn on_cache_lines(room: &mut Vec<f32>, length: usize) -> &mut [f32] {
    room.resize(length + 15, 0.0);
    let start = room.as_ptr().addr().wrapping_neg() % 64 / size_of::<f32>();
    &mut room[start..][..length]
}

/// Packed by groups, each group is a matrix of its own.
fn in_run(operand: &ScaledView, KRun { columns, .. }: &KRun) -> ScaledView {
    if !operand.is_by_groups() {
        return *operand;
    }
    let address = operand.data.address + (operand.data.extents[1] as usize - 1) * columns.start;
    ScaledView { data: View { address, strides: [0, columns.len() as i64, 1], ..operand.data }, ..*operand }
}
