//! The indexer's logits and their schedule.

use super::element::{load, load_integer_at, store, store_integer_at};
use super::threads::for_each_task;
use super::tile::dot;
use crate::problem::{IndexerProblem, ScheduleProblem, View};

use crate::spec::params::indexer::SEGMENT_KEYS;

/// # Safety
/// The problem's views must be live host memory that nothing else writes meanwhile.
pub(crate) unsafe fn indexer_logits(problem: &IndexerProblem, threads: usize) {
    let [requests, rows, _] = problem.logits.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; tasks write different rows.
    for_each_task(requests * rows, threads, |task| unsafe { logits_of_query(problem, task / rows, task % rows) });
}

unsafe fn logits_of_query(problem: &IndexerProblem, request: usize, row: usize) {
    let (heads, size) = (problem.queries.extents[2] as usize, problem.keys.extents[2] as usize);
    // SAFETY: the caller's duty; every index is inside its view.
    unsafe {
        let edge = |view: &View| i64::from(load_integer_at(view, request, row, 0));
        let start = problem.starts.as_ref().map_or(0, edge);
        let window = start.max(0)..edge(&problem.ends).min(problem.key_capacity());
        let head = |index| {
            let elements = View {
                address: problem.queries.address_of(request, row, index),
                strides: [0, 0, 1],
                ..problem.queries
            };
            (
                (0..size).map(|at| load(&elements, 0, 0, at)).collect::<Vec<_>>(),
                load(&problem.weights, request, row, index),
            )
        };
        let query: Vec<_> = (0..heads).map(head).collect();
        for column in 0..problem.logits.extents[2] {
            let key = column + if problem.compressed { start } else { 0 };
            let logit = window.contains(&key).then(|| logit(problem, &query, request, key as usize));
            if let Some(value) = logit.or(problem.fill.then_some(f32::NEG_INFINITY)) {
                store(&problem.logits, request, row, column as usize, value);
            }
        }
    }
}

unsafe fn logit(problem: &IndexerProblem, query: &[(Vec<f32>, f32)], request: usize, key: usize) -> f32 {
    let [pages, page_size, size] = problem.keys.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; the key is within the table, and its page is checked.
    unsafe {
        let page =
            problem.pages.map_or(0, |table| load_integer_at(&table, request, 0, key / page_size) as u32 as usize);
        if page >= pages {
            return 0.0;
        }
        let values: Vec<_> = (0..size).map(|at| load(&problem.keys, page, key % page_size, at)).collect();
        // Unlike `max`, this keeps a NaN.
        let rectified = |score: f32| if score < 0.0 { 0.0 } else { score };
        let sum = query.iter().fold(0.0, |sum, (head, weight)| sum + weight * rectified(dot(head, &values)));
        sum * load(&problem.key_scales, page, 0, key % page_size)
    }
}

/// # Safety
/// As for `indexer_logits`.
pub(crate) unsafe fn indexer_schedule(problem: &ScheduleProblem) {
    let ([requests, rows, _], parts) =
        (problem.lengths.extents.map(|extent| extent as usize), problem.schedule.extents[1] as u64 - 1);
    let mut before = vec![0];
    for request in 0..requests {
        // SAFETY: the caller's duty.
        let longest =
            (0..rows).map(|row| unsafe { load_integer_at(&problem.lengths, request, row, 0) }).fold(0, i32::max);
        before.push(before[request] + (longest as u64).div_ceil(SEGMENT_KEYS.into()));
    }
    let total = before[requests];
    for part in 0..=parts {
        let segment = part * (total / parts) + (part + total % parts).saturating_sub(parts);
        let request = before.partition_point(|&earlier| earlier <= segment) - 1;
        for (column, value) in [request as i32, (segment - before[request]) as i32].into_iter().enumerate() {
            // SAFETY: the caller's duty.
            unsafe { store_integer_at(&problem.schedule, part as usize, column, value) };
        }
    }
}
