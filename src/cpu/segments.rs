//! Which rows meet which matrix of B. kernels/schedule/segments.cuh reads a layout in the same way.

use std::ops::Range;

use super::element::load_integer_at;
use crate::spec::params::groups::{GroupKind, Padding};
use crate::steps::groups::Groups;
use crate::steps::product::Product;

pub(super) struct Segment {
    /// Of A and D.
    pub batch: usize,
    /// Of B.
    pub group: usize,
    pub rows: Range<usize>,
}

/// The live rows, in order. The layout must be live host memory.
pub(super) unsafe fn segments(step: &Product) -> Vec<Segment> {
    let m = step.extents[1] as usize;
    let Some(groups) = step.m_groups() else {
        return (0..step.extents[0] as usize).map(|batch| Segment { batch, group: batch, rows: 0..m }).collect();
    };
    // SAFETY: the caller's duty.
    unsafe { segments_of(groups, m) }
}

/// The same for a layout of `m` rows.
pub(super) unsafe fn segments_of(groups: &Groups, m: usize) -> Vec<Segment> {
    let mut found = Vec::new();
    if groups.kind == GroupKind::RowIds {
        let mut begin = 0;
        // SAFETY: the caller's duty.
        for run in unsafe { values(groups) }.chunk_by(|first, second| first == second) {
            if (run[0] as u32) < groups.count {
                found.push(Segment { batch: 0, group: run[0] as usize, rows: begin..begin + run.len() });
            }
            begin += run.len();
        }
        return found;
    }
    // SAFETY: the caller's duty.
    for (group, rows) in unsafe { ranges(groups, m) }.into_iter().enumerate().filter(|(_, rows)| !rows.is_empty()) {
        found.push(Segment { batch: if groups.kind == GroupKind::Counts { group } else { 0 }, group, rows });
    }
    found
}

/// The segments, cut into runs of up to `height` rows.
pub(super) fn strips(segments: &[Segment], height: usize) -> Vec<Segment> {
    let cut = |segment: &Segment| {
        let Segment { batch, group, rows: Range { start, end } } = *segment;
        (start..end).step_by(height).map(move |top| Segment { batch, group, rows: top..end.min(top + height) })
    };
    segments.iter().flat_map(cut).collect()
}

unsafe fn values(groups: &Groups) -> Vec<i32> {
    // SAFETY: the caller's duty.
    (0..groups.layout.extents[2] as usize)
        .map(|index| unsafe { load_integer_at(&groups.layout, 0, 0, index) })
        .collect()
}

/// Each group's part of `0..length`, for any layout but ids.
pub(super) unsafe fn ranges(groups: &Groups, length: usize) -> Vec<Range<usize>> {
    // SAFETY: the caller's duty.
    let mut values = unsafe { values(groups) }.into_iter().map(|value| (value.max(0) as usize).min(length));
    let mut covered = if groups.kind == GroupKind::Offsets { values.next().unwrap_or(0) } else { 0 };
    let range_of = |value: usize| {
        let begin =
            if groups.kind == GroupKind::Counts { 0 } else { covered.next_multiple_of(groups.alignment as usize) };
        let end = if groups.kind == GroupKind::Sizes { length.min(begin + value) } else { value };
        covered = covered.max(end);
        begin..end.max(begin)
    };
    values.map(range_of).collect()
}

/// The dead rows that are to be zeroed.
pub(super) fn padding(segments: &[Segment], groups: &Groups, m: usize) -> Vec<Range<usize>> {
    if groups.padding == Padding::AllZeroed {
        let live_ends = [0].into_iter().chain(segments.iter().map(|segment| segment.rows.end));
        let live_starts = segments.iter().map(|segment| segment.rows.start).chain([m]);
        return live_ends.zip(live_starts).map(|(start, end)| start..end).collect();
    }
    let alignment = groups.alignment as usize;
    let around = |(index, segment): (usize, &Segment)| {
        let previous_end = index.checked_sub(1).map_or(0, |previous| segments[previous].rows.end);
        let next_start = segments.get(index + 1).map_or(m, |next| next.rows.start);
        let Range { start, end } = segment.rows;
        [previous_end.max(start - start % alignment)..start, end..next_start.min(end.next_multiple_of(alignment))]
    };
    segments.iter().enumerate().flat_map(around).collect()
}
