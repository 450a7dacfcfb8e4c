//! The casts. kernels/quantize/formats.cuh follows the same rules bit for bit.

use super::element::{load, store, store_byte};
use super::k_runs::runs_by_groups;
use super::segments::ranges;
use super::threads::for_each_task;
use crate::steps::cast::{Cast, CastKind};
use crate::steps::view::View;
use crate::types::DType;

const MANTISSA: u32 = 0x7F_FFFF;

pub(super) unsafe fn cast(step: &Cast, threads: usize) {
    let [batches, rows, columns] = step.extents.map(|extent| extent as usize);
    let (block_rows, block_columns) = (step.block.0 as usize, step.block.1 as usize);
    let (values, down) = (&step.values, rows.div_ceil(block_rows));
    let of_groups = step.groups.map(|groups| {
        // SAFETY: the caller's duty.
        let runs = runs_by_groups(block_columns, &unsafe { ranges(&groups, columns) });
        runs.into_iter().flatten().map(|run| run.columns).collect::<Vec<_>>()
    });
    let blocks = of_groups.as_ref().map_or(columns.div_ceil(block_columns), Vec::len);
    // SAFETY: the caller's duty; every place is inside the extents, and tasks write different rows.
    for_each_task(batches * down, threads, |task| unsafe {
        let (batch, scale_row) = (task / down, task % down);
        let rows = scale_row * block_rows..rows.min((scale_row + 1) * block_rows);
        for block in 0..blocks {
            let on_grid = block * block_columns..columns.min((block + 1) * block_columns);
            let columns = of_groups.as_ref().map_or(on_grid, |blocks| blocks[block].clone());
            let places = || rows.clone().flat_map(|row| columns.clone().map(move |column| (row, column)));
            match (step.kind, &step.data, &step.scales) {
                (CastKind::Quantize(_) | CastKind::FitRows, Some(data), Some(scales)) => {
                    let largest = places().map(|(row, column)| load(values, batch, row, column).abs().to_bits()).max();
                    let scale = block_scale(f32::from_bits(largest.unwrap_or(0)), data.dtype, step.kind);
                    store_scale(scales, [batch, scale_row, block], blocks, scale);
                    places().for_each(|(row, column)| {
                        store_code(data, [batch, row, column], load(values, batch, row, column) * (1.0 / scale))
                    });
                }
                (_, Some(data), Some(scales)) => {
                    let scale = load(scales, batch, scale_row, block);
                    places().for_each(|(row, column)| {
                        store(values, batch, row, column, load(data, batch, row, column) * scale)
                    });
                }
                (_, Some(data), None) => {
                    places().for_each(|(row, column)| store(data, batch, row, column, load(values, batch, row, column)))
                }
                (_, None, None) => {}
                (_, None, Some(scales)) => rows.clone().for_each(|row| {
                    store_scale(scales, [batch, row, block], blocks, load(values, batch, scale_row, block))
                }),
            }
        }
    });
}

fn block_scale(largest: f32, codes: DType, kind: CastKind) -> f32 {
    let CastKind::Quantize(rule) = kind else { return fitting_scale(largest) };
    let top = if codes == DType::E4M3 { 448.0 } else { 6.0 };
    let magnitude = largest.max(rule.least_magnitude).max(top * f32::MIN_POSITIVE);
    let scale = if rule.by_reciprocal { magnitude * (1.0 / top) } else { magnitude / top };
    match (largest.is_finite(), rule.power_of_two) {
        (false, _) => f32::NAN,
        (true, true) => f32::from_bits((scale.to_bits() + MANTISSA) & !MANTISSA),
        (true, false) => scale,
    }
}

/// As in kernels/quantize/fit_rows.cuh.
fn fitting_scale(largest: f32) -> f32 {
    if (1.0 / 128.0..=65504.0).contains(&largest) || !largest.is_finite() {
        return 1.0;
    }
    f32::from_bits((largest.to_bits() >> 23).saturating_sub(14).max(1) << 23)
}

fn ue8m0_code(scale: f32) -> u8 {
    match scale.to_bits() {
        0x40_0000 => 0,
        bits if bits & MANTISSA == 0 && bits < f32::INFINITY.to_bits() => (bits >> 23) as u8,
        _ => 255,
    }
}

fn e4m3_code(value: f32) -> u8 {
    if value.is_nan() {
        return 0x7F;
    }
    let magnitude = value.abs().min(448.0);
    // Subnormals have the step of the lowest binade.
    let exponent = ((magnitude.to_bits() >> 23) as i32 - 127).max(-6);
    let steps = (magnitude * 2f32.powi(3 - exponent)).round_ties_even() as i32;
    ((exponent + 6) * 8 + steps) as u8 | u8::from(value.is_sign_negative()) << 7
}

fn e2m1_code(value: f32) -> u8 {
    // A tie goes to the even code.
    let passes =
        |&(below, midpoint): &(usize, f32)| value.abs() > midpoint || (value.abs() == midpoint && below % 2 == 1);
    let code = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0].into_iter().enumerate().filter(passes).count() as u8;
    if code > 0 && value < 0.0 { code | 8 } else { code }
}

/// A row's even column must come before its odd one.
unsafe fn store_code(data: &View, [batch, row, column]: [usize; 3], value: f32) {
    // SAFETY: the caller's duty.
    unsafe {
        match (data.dtype, column % 2) {
            (DType::E4M3, _) => store_byte(data.address_of(batch, row, column), 0, e4m3_code(value)),
            (DType::F16, _) => store(data, batch, row, column, value),
            (_, 0) => store_byte(data.address_of(batch, row, column / 2), 0, e2m1_code(value)),
            _ => store_byte(data.address_of(batch, row, column / 2), 0x0F, e2m1_code(value) << 4),
        }
    }
}

unsafe fn store_scale(scales: &View, [batch, row, block]: [usize; 3], blocks: usize, scale: f32) {
    // SAFETY: the caller's duty.
    unsafe {
        match scales.dtype {
            DType::F32 => store(scales, batch, row, block, scale),
            DType::UE8M0 => store_byte(scales.address_of(batch, row, block), 0, ue8m0_code(scale)),
            _ => {
                let word = scales.address_of(batch, row, block / 4);
                store_byte(word + block % 4, 0, ue8m0_code(scale));
                if block + 1 == blocks {
                    (block % 4 + 1..4).for_each(|spare| store_byte(word + spare, 0, 0));
                }
            }
        }
    }
}
