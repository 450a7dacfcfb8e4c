//! The thin TF32 product.

use super::element::{load, store};
use super::lanes::dot;
use super::threads::for_each_task;
use crate::steps::prenorm::{Prenorm, SPLIT_BLOCK};
use crate::steps::view::View;

/// To nearest even, with ten bits of mantissa.
fn round_to_tf32(value: f32) -> f32 {
    let bits = value.to_bits();
    if value.is_nan() { value } else { f32::from_bits((bits + 0xFFF + (bits >> 13 & 1)) & !0x1FFF) }
}

pub(super) unsafe fn prenorm(step: &Prenorm, threads: usize) {
    let ([splits, m, n], k) = (step.d.extents.map(|extent| extent as usize), step.a.extents[2] as usize);
    let padded_row = |view: &View, row: usize| {
        // SAFETY: the caller's duty; the row is inside the view.
        (0..k).map(|at| unsafe { load(view, 0, row, at) }).chain([0.0; SPLIT_BLOCK]).collect::<Vec<_>>()
    };
    let weights: Vec<Vec<f32>> =
        (0..n).map(|row| padded_row(&step.b, row).into_iter().map(round_to_tf32).collect()).collect();
    let blocks = k.div_ceil(SPLIT_BLOCK);
    let start_of = |split: usize| SPLIT_BLOCK * (split * (blocks / splits) + split.min(blocks % splits));
    for_each_task(m, threads, |row| {
        let token = padded_row(&step.a, row);
        for split in 0..splits {
            let run = start_of(split)..start_of(split + 1);
            let product = |other: &[f32]| dot(&token[run.clone()], &other[run.clone()]);
            // SAFETY: the caller's duty; tasks write different rows.
            unsafe {
                store(&step.squares, split, 0, row, product(&token));
                weights
                    .iter()
                    .enumerate()
                    .for_each(|(column, weight)| store(&step.d, split, row, column, product(weight)));
            }
        }
    });
}
