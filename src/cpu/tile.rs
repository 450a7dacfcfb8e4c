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

/// The sums by token and then by weight. `by_dots` splits K among vector lanes. With it or without, the order of one depends on `depth` alone.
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
                decoder.decode_in_range([batch, row, run.columns.start + offset], run.scale_column + offset, values)
            }
        });
        for offset in (0..run.columns.len()).step_by(panel_k) {
            let k = panel_k.min(run.columns.len() - offset);
            let token_panel = on_cache_lines(&mut token_lines, m * k);
            let weight_panel = on_cache_lines(&mut weight_lines, if by_dots { k } else { n * k });
            let decode_all = |rows: &Rows,
                              panel: &mut [f32],
                              decode: &mut dyn FnMut(usize, usize, &mut [f32]) -> f32| {
                rows.rows.clone().zip(panel.chunks_mut(k)).map(|(row, to)| decode(row, offset, to)).collect::<Vec<_>>()
            };
            let token_factors = decode_all(tokens, token_panel, &mut decode_token);
            if by_dots {
                for (column, row) in weights.rows.clone().enumerate() {
                    let factor = decode_weight(row, offset, weight_panel);
                    for (index, token) in token_panel.chunks(k).enumerate() {
                        sums[index * n + column] += dot(token, weight_panel) * (token_factors[index] * factor);
                    }
                }
            } else {
                let weight_factors = decode_all(weights, weight_panel, &mut decode_weight);
                add_product(&mut sums, [token_panel, weight_panel], [&token_factors, &weight_factors]);
            }
        }
    }
    sums
}

/// Of two row-major panels, whose rows count for their factors.
fn add_product(sums: &mut [f32], [a, b]: [&[f32]; 2], factors: [&[f32]; 2]) {
    let ([m, n], k) = (factors.map(<[f32]>::len), a.len() / factors[0].len());
    assert_eq!([sums.len(), b.len()], [m * n, n * k]);
    // SAFETY: the three have these shapes.
    let add_to = |c: &mut [f32]| unsafe {
        sgemm(m, k, n, 1.0, a.as_ptr(), k as isize, 1, b.as_ptr(), 1, k as isize, 1.0, c.as_mut_ptr(), n as isize, 1)
    };
    if factors.iter().copied().flatten().all(|&factor| factor == 1.0) {
        return add_to(sums);
    }
    let mut product = vec![0.0; m * n];
    add_to(&mut product);
    for (at, (sum, value)) in sums.iter_mut().zip(product).enumerate() {
        *sum += value * (factors[0][at / n] * factors[1][at % n]);
    }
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
