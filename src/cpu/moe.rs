//! The steps of a mixture-of-experts layer besides its products.

use std::ptr;

use super::activation::sigmoid;
use super::element::{load, load_index, store, store_integer_at};
use super::threads::for_each_task;
use crate::steps::moe::{Combine, Gather, Identities, Rescaling, Route, SharedGate, SharedTerm};

pub(super) unsafe fn route(step: &Route) {
    let ([_, tokens, top_k], experts) = (step.ids.extents.map(|x| x as usize), step.offsets.extents[2] as usize - 1);
    // SAFETY: the caller's duty; every index is inside its view.
    unsafe {
        // Skipped choices go to one more expert, after the real ones.
        let expert_of = |choice: usize| match (load_index(&step.ids, choice / top_k, choice % top_k), &step.expert_map)
        {
            (id, None) => id.min(experts),
            (id, Some(map)) if id < map.extents[2] as usize => load_index(map, 0, id).min(experts),
            _ => experts,
        };
        let mut next_rows = vec![0; experts + 1];
        (0..tokens * top_k).for_each(|choice| next_rows[expert_of(choice)] += 1);
        let mut start = 0;
        for (expert, next_row) in next_rows.iter_mut().enumerate() {
            store_integer_at(&step.offsets, 0, expert, start as i32);
            start += std::mem::replace(next_row, start);
        }
        for choice in 0..tokens * top_k {
            let (token, slot, expert) = (choice / top_k, choice % top_k, expert_of(choice));
            let (row, is_live) = (next_rows[expert], expert < experts);
            next_rows[expert] += 1;
            let source = if step.sources_are_choices { choice } else { token };
            store_integer_at(&step.sources, 0, row, if is_live { source as i32 } else { -1 });
            store_integer_at(&step.places, token, slot, if is_live { row as i32 } else { -1 });
            if let (Some(from), Some(to)) = (&step.weights, &step.row_weights) {
                store(to, 0, 0, row, if is_live { load(from, 0, token, slot) } else { 0.0 });
            }
        }
    }
}

pub(super) unsafe fn gather(Gather { sources, from, to }: &Gather, threads: usize) {
    let ([_, tokens, columns], size) =
        (from.data.extents.map(|extent| extent as usize), from.data.dtype.bytes() as usize);
    // SAFETY: the caller's duty; a token that does not exist is not read, and tasks write different rows.
    for_each_task(sources.extents[2] as usize, threads, |row| unsafe {
        let token = Some(load_index(sources, 0, row)).filter(|&token| token < tokens);
        for column in 0..columns {
            let target = ptr::with_exposed_provenance_mut::<u8>(to.data.address_of(0, row, column));
            match token {
                Some(token) => {
                    target.copy_from(ptr::with_exposed_provenance(from.data.address_of(0, token, column)), size)
                }
                None => target.write_bytes(0, size),
            }
        }
        if let (Some(given), Some(scales)) = (&from.scales, &to.scales) {
            for block in 0..scales.extents[2] as usize {
                store(scales, 0, row, block, token.map_or(0.0, |token| load(given, 0, token, block)));
            }
        }
    });
}

pub(super) unsafe fn combine(step: &Combine, threads: usize) {
    let ([_, tokens, top_k], [_, rows, width]) =
        (step.places.extents.map(|x| x as usize), step.rows.extents.map(|x| x as usize));
    // SAFETY: the caller's duty; rows that do not exist are not read, and tasks write different tokens.
    for_each_task(tokens, threads, |token| unsafe {
        let weight = |slot| step.weights.map_or(1.0, |weights| load(&weights, 0, token, slot));
        let choices = (0..top_k).map(|slot| (load_index(&step.places, token, slot), slot));
        let live: Vec<_> = choices.filter(|&(row, _)| row < rows).collect();
        let own_share = step.identities.as_ref().and_then(|identities| identities_share(identities, token));
        let gate = step.shared.and_then(|shared| shared.gate).map_or(1.0, |gate| shared_gate(&gate, token));
        for column in 0..width {
            let add = |sum, &(row, slot): &(usize, usize)| {
                let value = load(&step.rows, 0, row, column);
                let result =
                    step.rescaling.as_ref().map_or(value, |how| rescaled(how, value, [token, slot, row, column]));
                result.mul_add(weight(slot), sum)
            };
            let mut sum = live.iter().fold(0.0, add);
            if let Some((share, identities)) = own_share.zip(step.identities) {
                sum = load(&identities.tokens, 0, token, column).mul_add(share, sum);
            }
            if let Some(SharedTerm { results, row_scales, bias, .. }) = &step.shared {
                let (scale, bias) = (
                    row_scales.map_or(1.0, |scales| load(&scales, 0, token, 0)),
                    bias.map_or(0.0, |bias| load(&bias, 0, 0, column)),
                );
                sum = load(results, 0, token, column).mul_add(scale, bias).mul_add(gate, sum);
            }
            store(&step.output, 0, token, column, sum);
        }
    });
}

/// The sum of their weights, if the token has chosen any.
unsafe fn identities_share(Identities { ids, weights, first_id, count, .. }: &Identities, token: usize) -> Option<f32> {
    let theirs = *first_id as usize..(first_id + count) as usize;
    // SAFETY: the caller's duty.
    unsafe {
        let slots = (0..ids.extents[2] as usize).filter(|&slot| theirs.contains(&load_index(ids, token, slot)));
        slots.map(|slot| load(weights, 0, token, slot)).reduce(|sum, weight| sum + weight)
    }
}

unsafe fn shared_gate(SharedGate { tokens, weights }: &SharedGate, token: usize) -> f32 {
    // SAFETY: the caller's duty.
    let product = |column| unsafe { load(tokens, 0, token, column) * load(weights, 0, 0, column) };
    sigmoid((0..weights.extents[2] as usize).map(product).sum())
}

/// For a choice that has a row, and so an expert.
unsafe fn rescaled(rescaling: &Rescaling, value: f32, [token, slot, row, column]: [usize; 4]) -> f32 {
    // SAFETY: the caller's duty.
    unsafe {
        let id = load_index(&rescaling.ids, token, slot);
        let expert = rescaling.expert_map.map_or(id, |map| load_index(&map, 0, id));
        let bias = rescaling.bias.map_or(0.0, |bias| load(&bias, expert, 0, column));
        value.mul_add(load(&rescaling.row_scales, 0, row, 0), bias)
    }
}
