//! The indexer's logits and their schedule.

use super::element::{load, load_integer_at, store, store_integer_at};
use super::lanes::dot;
use super::threads::for_each_task;
use crate::steps::indexer::{CutRequests, Logits};
use crate::steps::view::View;

use crate::spec::params::indexer::SEGMENT_KEYS;

pub(super) unsafe fn indexer_logits(step: &Logits, threads: usize) {
    let [requests, rows, _] = step.logits.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; tasks write different rows.
    for_each_task(requests * rows, threads, |task| unsafe { logits_of_query(step, task / rows, task % rows) });
}

unsafe fn logits_of_query(step: &Logits, request: usize, row: usize) {
    let (heads, size) = (step.queries.extents[2] as usize, step.keys.extents[2] as usize);
    // SAFETY: the caller's duty; every index is inside its view.
    unsafe {
        let edge = |view: &View| i64::from(load_integer_at(view, request, row, 0));
        let start = step.starts.as_ref().map_or(0, edge);
        let window = start.max(0)..edge(&step.ends).min(step.key_capacity());
        let head = |index| {
            let elements =
                View { address: step.queries.address_of(request, row, index), strides: [0, 0, 1], ..step.queries };
            (
                (0..size).map(|at| load(&elements, 0, 0, at)).collect::<Vec<_>>(),
                load(&step.weights, request, row, index),
            )
        };
        let query: Vec<_> = (0..heads).map(head).collect();
        for column in 0..step.logits.extents[2] {
            let key = column + if step.compressed { start } else { 0 };
            let logit = window.contains(&key).then(|| logit(step, &query, request, key as usize));
            if let Some(value) = logit.or(step.fill.then_some(f32::NEG_INFINITY)) {
                store(&step.logits, request, row, column as usize, value);
            }
        }
    }
}

unsafe fn logit(step: &Logits, query: &[(Vec<f32>, f32)], request: usize, key: usize) -> f32 {
    let [pages, page_size, size] = step.keys.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; the key is within the table, and its page is checked.
    unsafe {
        let page = step.pages.map_or(0, |table| load_integer_at(&table, request, 0, key / page_size) as u32 as usize);
        if page >= pages {
            return 0.0;
        }
        let values: Vec<_> = (0..size).map(|at| load(&step.keys, page, key % page_size, at)).collect();
        // Unlike `max`, this keeps a NaN.
        let rectified = |score: f32| if score < 0.0 { 0.0 } else { score };
        let sum = query.iter().fold(0.0, |sum, (head, weight)| sum + weight * rectified(dot(head, &values)));
        sum * load(&step.key_scales, page, 0, key % page_size)
    }
}

pub(super) unsafe fn indexer_schedule(step: &CutRequests) {
    let ([requests, rows, _], parts) =
        (step.lengths.extents.map(|extent| extent as usize), step.schedule.extents[1] as u64 - 1);
    let mut before = vec![0];
    for request in 0..requests {
        // SAFETY: the caller's duty.
        let longest = (0..rows).map(|row| unsafe { load_integer_at(&step.lengths, request, row, 0) }).fold(0, i32::max);
        before.push(before[request] + (longest as u64).div_ceil(SEGMENT_KEYS.into()));
    }
    let total = before[requests];
    for part in 0..=parts {
        let segment = part * (total / parts) + (part + total % parts).saturating_sub(parts);
        let request = before.partition_point(|&earlier| earlier <= segment) - 1;
        for (column, value) in [request as i32, (segment - before[request]) as i32].into_iter().enumerate() {
            // SAFETY: the caller's duty.
            unsafe { store_integer_at(&step.schedule, part as usize, column, value) };
        }
    }
}
