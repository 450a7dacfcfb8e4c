//! Which rows meet which matrix of B. kernels/schedule/grouped.cuh reads a layout in the same way.

use std::ops::Range;

use super::element::load_integer;
use crate::problem::{GemmProblem, GroupKind, Groups};

pub(super) struct Segment {
    /// Of A and D.
    pub batch: usize,
    /// Of B.
    pub group: usize,
    pub rows: Range<usize>,
}

/// The live rows, in order. The layout must be live host memory.
pub(super) unsafe fn segments(problem: &GemmProblem) -> Vec<Segment> {
    let m = problem.shape.m as usize;
    let Some(Groups { kind, layout, count, alignment, .. }) = problem.groups else {
        return (0..problem.shape.batches as usize).map(|batch| Segment { batch, group: batch, rows: 0..m }).collect();
    };
    // SAFETY: the caller's duty.
    let values: Vec<i32> =
        (0..layout.extents[2] as usize).map(|index| unsafe { load_integer(&layout, index) }).collect();
    let clamp = |value: i32| (value.max(0) as usize).min(m);
    let mut found = Vec::new();
    match kind {
        GroupKind::Counts => found.extend(values.iter().enumerate().map(|(group, &rows)| Segment {
            batch: group,
            group,
            rows: 0..clamp(rows),
        })),
        GroupKind::Ids => {
            let mut begin = 0;
            for run in values.chunk_by(|first, second| first == second) {
                if (run[0] as u32) < count {
                    found.push(Segment { batch: 0, group: run[0] as usize, rows: begin..begin + run.len() });
                }
                begin += run.len();
            }
        }
        GroupKind::Ends | GroupKind::Offsets => {
            let (mut covered, ends) =
                if kind == GroupKind::Offsets { (clamp(values[0]), &values[1..]) } else { (0, &values[..]) };
            for (group, &end) in ends.iter().enumerate() {
                found.push(Segment { batch: 0, group, rows: covered.next_multiple_of(alignment as usize)..clamp(end) });
                covered = covered.max(clamp(end));
            }
        }
    }
    found.retain(|segment| !segment.rows.is_empty());
    found
}

/// The dead rows that share an aligned block with a live one.
pub(super) fn padding(segments: &[Segment], alignment: usize, m: usize) -> Vec<Range<usize>> {
    let around = |(index, segment): (usize, &Segment)| {
        let previous_end = index.checked_sub(1).map_or(0, |previous| segments[previous].rows.end);
        let next_start = segments.get(index + 1).map_or(m, |next| next.rows.start);
        let Range { start, end } = segment.rows;
        [previous_end.max(start - start % alignment)..start, end..next_start.min(end.next_multiple_of(alignment))]
    };
    segments.iter().enumerate().flat_map(around).collect()
}
