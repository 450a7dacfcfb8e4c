//! The indexer's logits and their schedule.

use super::element::{load, load_integer_at, store, store_integer_at};
use super::lanes::dot;
use super::rows::load_row;
use super::threads::for_each_task;
use crate::spec::params::indexer::SEGMENT_KEYS;
use crate::steps::indexer::{CutRequests, KeyLists, Logits};
use crate::steps::view::View;
use crate::types::DType;

pub(super) unsafe fn indexer_logits(step: &Logits, threads: usize) {
    let [requests, rows, _] = step.logits.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; tasks write different rows.
    for_each_task(requests * rows, threads, |task| unsafe { logits_of_query(step, task / rows, task % rows) });
}

unsafe fn logits_of_query(step: &Logits, request: usize, row: usize) {
    // SAFETY: the caller's duty; every index is inside its view.
    unsafe {
        let edge = |view: &View| i64::from(load_integer_at(view, request, row, 0));
        let (start, end) = (step.starts.as_ref().map_or(0, edge), edge(&step.ends));
        let window = start.max(0)..end.min(step.key_capacity());
        let head = |index| {
            let word = step.query_scales.map(|scales| scales.address_of(request, row, index));
            (
                values_of(step, step.queries.address_of(request, row, index), word),
                load(&step.weights, request, row, index),
            )
        };
        let query: Vec<_> = (0..step.queries.extents[2] as usize).map(head).collect();
        let seen = |key: i64| window.contains(&key).then(|| logit(step, &query, request, key as usize));
        let listed = |lists: KeyLists, column: i64| {
            let (size, entry) = (i64::from(lists.block_size), column / i64::from(lists.block_size));
            (entry < lists.blocks.extents[2] && entry * size < end - start).then(|| {
                let first = i64::from(load_integer_at(&lists.blocks, request, row, entry as usize)) * size;
                seen(first + column % size + if lists.follow_start { start.rem_euclid(size) } else { 0 })
                    .unwrap_or(f32::NEG_INFINITY)
            })
        };
        for column in 0..step.logits.extents[2] {
            let logit = match step.lists {
                Some(lists) => listed(lists, column),
                None => seen(column + if step.compressed { start } else { 0 }),
            };
            if let Some(value) = logit.or(step.fill.then_some(f32::NEG_INFINITY)) {
                store(&step.logits, request, row, column as usize, value);
            }
        }
    }
}

/// Of the head at an address, with any word of scales at another.
unsafe fn values_of(step: &Logits, codes: usize, scales: Option<usize>) -> Vec<f32> {
    let at = |address, dtype| View { address, dtype, strides: [0, 0, 1], ..step.keys };
    let mut values = vec![0.0; step.head_size() as usize];
    // SAFETY: the caller's duty.
    unsafe {
        load_row(&at(codes, step.keys.dtype), [0; 3], &mut values);
        for (block, values) in values.chunks_mut(32).enumerate() {
            let scale = scales.map_or(1.0, |word| load(&at(word, DType::UE8M0), 0, 0, block));
            values.iter_mut().for_each(|value| *value *= scale);
        }
    }
    values
}

unsafe fn logit(step: &Logits, query: &[(Vec<f32>, f32)], request: usize, key: usize) -> f32 {
    let [pages, page_size, _] = step.keys.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; the key is within the table, and its page is checked.
    unsafe {
        let page = step.pages.map_or(0, |table| load_integer_at(&table, request, 0, key / page_size) as u32 as usize);
        if page >= pages {
            return 0.0;
        }
        let slot = key % page_size;
        let word = step.query_scales.map(|_| step.key_scales.address_of(page, 0, slot));
        let values = values_of(step, step.keys.address_of(page, slot, 0), word);
        // Unlike `max`, this keeps a NaN.
        let rectified = |score: f32| if score < 0.0 { 0.0 } else { score };
        let sum = query.iter().fold(0.0, |sum, (head, weight)| sum + weight * rectified(dot(head, &values)));
        if word.is_some() { sum } else { sum * load(&step.key_scales, page, 0, slot) }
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
