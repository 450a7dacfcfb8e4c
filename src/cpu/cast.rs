//! The casts. kernels/quantize/formats.cuh follows the same rules bit for bit.

use std::ops::Range;

use super::decoder::Decoder;
use super::element::{convert, load, store, store_byte};
use super::lanes::vectorized;
use super::rows::{Place, load_row, store_row, stored_mut};
use super::segments::ranges;
use super::threads::for_each_task;
use crate::steps::cast::{Cast, CastKind};
use crate::steps::operand::ScaledView;
use crate::steps::view::View;
use crate::types::DType;

const MANTISSA: u32 = 0x7F_FFFF;
/// The most values that are converted at a time. Every type's blocks divide it.
const PIECE: usize = 1024;

fn cut(whole: Range<usize>, length: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    whole.clone().step_by(length).map(move |start| start..whole.end.min(start + length))
}

pub(super) unsafe fn cast(step: &Cast, threads: usize) {
    let ([batches, rows, columns], (block_rows, block_k)) = (step.extents.map(|extent| extent as usize), step.block);
    let (values, down) = (&step.values, rows.div_ceil(block_rows as usize));
    // SAFETY: the caller's duty.
    let groups = step
        .groups
        .map_or_else(|| vec![Range { start: 0, end: columns }], |groups| unsafe { ranges(&groups, columns) });
    let blocks = groups.iter().flat_map(|group| cut(group.clone(), block_k as usize));
    // SAFETY: the caller's duty; every place is inside the extents, and tasks write different rows.
    for_each_task(batches * down, threads, |task| unsafe {
        let (batch, scale_row, mut buffer) = (task / down, task % down, [0.0; PIECE]);
        let rows = scale_row * block_rows as usize..rows.min((scale_row + 1) * block_rows as usize);
        let mut for_each_piece = |columns: &Range<usize>, visit: &mut dyn FnMut(Place, &mut [f32])| {
            for row in rows.clone() {
                cut(columns.clone(), PIECE)
                    .for_each(|piece| visit([batch, row, piece.start], &mut buffer[..piece.len()]));
            }
        };
        match (step.kind, step.data, step.scales) {
            (CastKind::Quantize(_) | CastKind::FitRows, Some(data), Some(scales)) => {
                for (number, block) in blocks.clone().enumerate() {
                    let mut largest = 0;
                    for_each_piece(&block, &mut |place, piece| {
                        largest = largest_bits(values, place, piece).max(largest)
                    });
                    let scale = block_scale(f32::from_bits(largest), data.dtype, step.kind);
                    store_scale(&scales, [batch, scale_row, number], block.end == columns, scale);
                    for_each_piece(&block, &mut |place, piece| encode(values, &data, place, 1.0 / scale, piece));
                }
            }
            (CastKind::Dequantize, Some(data), scales) => {
                let mut decoder = Decoder::new(step.weights.unwrap_or(ScaledView {
                    scales,
                    block_rows,
                    block_k,
                    ..ScaledView::unscaled(data)
                }));
                for_each_piece(&(0..columns), &mut |place, piece| {
                    decoder.decode(place, place[2], piece);
                    store_row(values, place, piece);
                });
            }
            (CastKind::WidenFp4, Some(data), _) => {
                for_each_piece(&(0..columns), &mut |place, piece| encode(&data, values, place, 1.0, piece));
            }
            (_, Some(data), _) => for_each_piece(&(0..columns), &mut |place, piece| {
                load_row(values, place, piece);
                store_row(&data, place, piece);
            }),
            (_, None, None) => {}
            (_, None, Some(scales)) => rows.clone().for_each(|row| {
                for block in 0..columns {
                    store_scale(
                        &scales,
                        [batch, row, block],
                        block + 1 == columns,
                        load(values, batch, scale_row, block),
                    );
                }
            }),
        }
    });
}

/// Of a magnitude, so that a NaN is the largest.
unsafe fn largest_bits(values: &View, place: Place, buffer: &mut [f32]) -> u32 {
    vectorized!(_ => {
    // SAFETY: the caller's duty.
    unsafe { load_row(values, place, buffer) };
    buffer.iter().fold(0, |largest, value| largest.max(value.abs().to_bits()))
    })
}

/// A row's even column of E2M1 must come before its odd one.
unsafe fn encode(values: &View, data: &View, place: Place, factor: f32, buffer: &mut [f32]) {
    vectorized!(_ => {
    let [batch, row, first] = place;
    // SAFETY: the caller's duty.
    unsafe {
        load_row(values, place, buffer);
        buffer.iter_mut().for_each(|value| *value *= factor);
        let by_column = buffer.iter().zip(first..);
        match (data.dtype, data.rows_are_contiguous()) {
            (DType::E4M3, true) => convert(buffer, stored_mut(data, place, buffer.len()), e4m3_code),
            (DType::E4M3, false) => by_column.for_each(|(&value, column)| {
                store_byte(data.address_of(batch, row, column), e4m3_code(value));
            }),
            (DType::E2M1, _) => by_column.for_each(|(&value, column)| {
                let byte = &mut stored_mut::<u8>(data, [batch, row, column / 2], 1)[0];
                *byte = if column % 2 == 0 { e2m1_code(value) } else { *byte & 15 | e2m1_code(value) << 4 };
            }),
            _ => store_row(data, place, buffer),
        }
    }
    })
}

pub(super) fn block_scale(largest: f32, codes: DType, kind: CastKind) -> f32 {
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

#[inline(always)]
pub(super) fn e4m3_code(value: f32) -> u8 {
    let magnitude = value.abs().min(448.0);
    // Subnormals have the step of the lowest binade. A sum whose last bit is worth one step rounds to whole steps.
    let binade = (magnitude.to_bits() >> 23).saturating_sub(121);
    let large = (binade + 141) << 23;
    let steps = (magnitude + f32::from_bits(large)).to_bits().wrapping_sub(large);
    let code = (binade << 3).wrapping_add(steps) | value.to_bits() >> 31 << 7;
    if value.is_nan() { 0x7F } else { code as u8 }
}

fn e2m1_code(value: f32) -> u8 {
    // A tie goes to the even code.
    let passes =
        |&(below, midpoint): &(usize, f32)| value.abs() > midpoint || (value.abs() == midpoint && below % 2 == 1);
    let code = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0].into_iter().enumerate().filter(passes).count() as u8;
    if code > 0 && value < 0.0 { code | 8 } else { code }
}

/// The last of a row also zeroes the spare bytes of its word.
pub(super) unsafe fn store_scale(scales: &View, [batch, row, block]: Place, is_last: bool, scale: f32) {
    // SAFETY: the caller's duty.
    unsafe {
        match scales.dtype {
            DType::F32 => store(scales, batch, row, block, scale),
            DType::UE8M0 => store_byte(scales.address_of(batch, row, block), ue8m0_code(scale)),
            _ => {
                let word = scales.address_of(batch, row, block / 4);
                store_byte(word + block % 4, ue8m0_code(scale));
                (block % 4 + 1..4).filter(|_| is_last).for_each(|spare| store_byte(word + spare, 0));
            }
        }
    }
}
