//! The steps of a mixture-of-experts layer besides its products.

use std::ptr;

use super::cast::cast;
use super::element::{load, load_index, store, store_integer_at};
use super::segments::segments_of;
use super::threads::for_each_task;
use crate::spec::params::groups::GroupKind;
use crate::steps::cast::{Cast, CastKind, ScaleRule};
use crate::steps::groups::Groups;
use crate::steps::moe::{Activate, Activation, Combine, Gather, Rescaling, Route};
use crate::steps::view::View;
use crate::types::{DType, Swiglu};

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
            store_integer_at(&step.sources, 0, row, if is_live { token as i32 } else { -1 });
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

pub(super) unsafe fn activate(Activate { gate_up, offsets, activation, .. }: &Activate, threads: usize) {
    let ([_, rows, width], run) =
        (activation.hidden.data.extents.map(|x| x as usize), activation.swiglu.interleave as usize);
    // SAFETY: the caller's duty; tasks write different rows.
    unsafe {
        let rows: Vec<_> = match offsets.map(|offsets| Groups::new(GroupKind::Offsets, offsets, offsets.sizes()[2] - 1))
        {
            Some(experts) => segments_of(&experts, rows).into_iter().flat_map(|segment| segment.rows).collect(),
            None => (0..rows).collect(),
        };
        for_each_task(rows.len(), threads, |task| {
            let row = rows[task];
            let weight = activation.row_weights.map_or(1.0, |weights| load(&weights, 0, 0, row));
            let value = |column: usize| {
                let [gate, up] = [0, run].map(|up| load(gate_up, 0, row, column + column / run * run + up));
                swiglu(&activation.swiglu, gate, up) * weight
            };
            store_hidden(activation, row, &(0..width).map(value).collect::<Vec<_>>());
        });
    }
}

fn swiglu(&Swiglu { limit, alpha, beta, .. }: &Swiglu, gate: f32, up: f32) -> f32 {
    // Unlike `min`, `clamp` keeps a NaN.
    let gate = gate.clamp(f32::NEG_INFINITY, limit);
    gate / (1.0 + (-alpha * gate).exp()) * (up.clamp(-limit, limit) + beta)
}

unsafe fn store_hidden(Activation { hidden, power_of_two_scales, .. }: &Activation, row: usize, values: &[f32]) {
    let of_row = |view: View| View { address: view.address_of(0, row, 0), extents: [1, 1, view.extents[2]], ..view };
    let data = of_row(hidden.data);
    let values = View { address: values.as_ptr().expose_provenance(), dtype: DType::F32, strides: [0, 0, 4], ..data };
    let rule = ScaleRule { power_of_two: *power_of_two_scales, ..ScaleRule::default() };
    let kind = if hidden.scales.is_some() { CastKind::Quantize(rule) } else { CastKind::Round };
    // SAFETY: the caller's duty; `values` is as wide as the row.
    unsafe {
        cast(&Cast { scales: hidden.scales.map(of_row), ..Cast::new(kind, values, data, (1, hidden.block_k)) }, 1)
    };
}

pub(super) unsafe fn combine(step: &Combine, threads: usize) {
    let ([_, tokens, top_k], [_, rows, width]) =
        (step.places.extents.map(|x| x as usize), step.rows.extents.map(|x| x as usize));
    // SAFETY: the caller's duty; rows that do not exist are not read, and tasks write different tokens.
    for_each_task(tokens, threads, |token| unsafe {
        let weight = |slot| step.weights.map_or(1.0, |weights| load(&weights, 0, token, slot));
        let choices = (0..top_k).map(|slot| (load_index(&step.places, token, slot), slot));
        let live: Vec<_> = choices.filter(|&(row, _)| row < rows).collect();
        for column in 0..width {
            let add = |sum, &(row, slot): &(usize, usize)| {
                let value = load(&step.rows, 0, row, column);
                let result =
                    step.rescaling.as_ref().map_or(value, |how| rescaled(how, value, [token, slot, row, column]));
                result.mul_add(weight(slot), sum)
            };
            store(&step.output, 0, token, column, live.iter().fold(0.0, add));
        }
    });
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
