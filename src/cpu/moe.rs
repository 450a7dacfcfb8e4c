//! A mixture-of-experts layer and its stages. For each, the problem's views must be live host memory that nothing else
//! writes meanwhile.

use super::depth::{KRun, plain_runs};
use super::element::{load, load_index, store, store_integer_at};
use super::segments::{Segment, segments_of, strips};
use super::threads::for_each_task;
use super::tile::{self, Rows, SIDE};
use super::{cast, gemm};
use crate::problem::{
    CastKind, CastProblem, CombineProblem, GateUpProblem, MoeProblem, Problem, Rescaling, RouteProblem, ScaleRule,
    Swiglu, View,
};
use crate::types::{DType, Result};

pub(crate) unsafe fn moe(problem: &MoeProblem, threads: usize) -> Result<()> {
    // SAFETY: the caller's duty, for the scratch memory too.
    unsafe {
        problem.cast.iter().for_each(|tokens| cast(tokens, threads));
        route(&problem.route);
        gate_up(&problem.gate_up, threads);
        problem.fit.iter().for_each(|hidden| cast(hidden, threads));
        gemm(&problem.down, threads)?;
        combine(&problem.combine, threads);
    }
    Ok(())
}

pub(crate) unsafe fn route(problem: &RouteProblem) {
    let ([_, tokens, top_k], experts) =
        (problem.ids.extents.map(|x| x as usize), problem.offsets.extents[2] as usize - 1);
    // SAFETY: the caller's duty; every index is inside its view.
    unsafe {
        // Skipped choices go to one more expert, after the real ones.
        let expert_of =
            |choice: usize| match (load_index(&problem.ids, choice / top_k, choice % top_k), &problem.expert_map) {
                (id, None) => id.min(experts),
                (id, Some(map)) if id < map.extents[2] as usize => load_index(map, 0, id).min(experts),
                _ => experts,
            };
        let mut next_rows = vec![0; experts + 1];
        (0..tokens * top_k).for_each(|choice| next_rows[expert_of(choice)] += 1);
        let mut start = 0;
        for (expert, next_row) in next_rows.iter_mut().enumerate() {
            store_integer_at(&problem.offsets, 0, expert, start as i32);
            start += std::mem::replace(next_row, start);
        }
        for choice in 0..tokens * top_k {
            let (token, slot, expert) = (choice / top_k, choice % top_k, expert_of(choice));
            let (row, is_live) = (next_rows[expert], expert < experts);
            next_rows[expert] += 1;
            store_integer_at(&problem.sources, 0, row, if is_live { token as i32 } else { -1 });
            store_integer_at(&problem.places, token, slot, if is_live { row as i32 } else { -1 });
            if let (Some(from), Some(to)) = (&problem.weights, &problem.row_weights) {
                store(to, 0, 0, row, if is_live { load(from, 0, token, slot) } else { 0.0 });
            }
        }
    }
}

pub(crate) unsafe fn gate_up(problem: &GateUpProblem, threads: usize) {
    if problem.is_empty() {
        return;
    }
    let depth = plain_runs(&problem.tokens, &problem.weights);
    // SAFETY: the caller's duty; tasks write different rows.
    unsafe {
        let strips = strips(&segments_of(&problem.experts, problem.hidden.data.extents[1] as usize), SIDE);
        for_each_task(strips.len(), threads, |task| {
            store_hidden(problem, &strips[task], &activations(problem, &strips[task], &depth));
        });
    }
}

/// The strip's rows, one after the other.
unsafe fn activations(problem: &GateUpProblem, strip: &Segment, depth: &[KRun]) -> Vec<f32> {
    let (width, run) = (problem.hidden.data.extents[2] as usize, problem.activation.interleave as usize);
    let mut values = vec![0.0; strip.rows.len() * width];
    // SAFETY: the caller's duty; a token that does not exist is not read.
    unsafe {
        let source = |row| problem.sources.map_or(row, |sources| load_index(&sources, 0, row));
        let tokens = Rows { operand: &problem.tokens, batch: 0, rows: strip.rows.clone().map(source).collect() };
        for left in (0..width).step_by(SIDE / 2) {
            let columns = left..width.min(left + SIDE / 2);
            let gate_and_up = |column: usize| [0, run].map(|up| column / run * 2 * run + column % run + up);
            let rows = columns.clone().flat_map(gate_and_up).collect();
            let weights = Rows { operand: &problem.weights, batch: strip.group, rows };
            let all_sums = tile::multiply(&tokens, &weights, depth);
            for ((row, sums), values) in strip.rows.clone().zip(all_sums).zip(values.chunks_mut(width)) {
                let biased = |i: usize| {
                    problem.bias.map_or(sums[i], |bias| sums[i] + load(&bias, strip.group, 0, weights.rows[i]))
                };
                let weight = problem.row_weights.map_or(1.0, |weights| load(&weights, 0, 0, row));
                for (i, value) in values[columns.clone()].iter_mut().enumerate() {
                    *value = swiglu(&problem.activation, biased(2 * i), biased(2 * i + 1)) * weight;
                }
            }
        }
    }
    values
}

fn swiglu(&Swiglu { limit, alpha, beta, .. }: &Swiglu, gate: f32, up: f32) -> f32 {
    // Unlike `min`, `clamp` keeps a NaN.
    let gate = gate.clamp(f32::NEG_INFINITY, limit);
    gate / (1.0 + (-alpha * gate).exp()) * (up.clamp(-limit, limit) + beta)
}

unsafe fn store_hidden(problem: &GateUpProblem, strip: &Segment, values: &[f32]) {
    let data = problem.hidden.data.rows(&strip.rows);
    let width = data.extents[2];
    // SAFETY: the caller's duty; `values` has the strip's extents.
    unsafe {
        let Some(scales) = problem.hidden.scales else {
            let width = width as usize;
            return values.iter().enumerate().for_each(|(i, &value)| store(&data, 0, i / width, i % width, value));
        };
        let address = values.as_ptr().expose_provenance();
        let quantise = CastProblem {
            kind: CastKind::Quantize(ScaleRule { power_of_two: problem.power_of_two_scales, ..ScaleRule::default() }),
            values: View { address, dtype: DType::F32, strides: [0, 4 * width, 4], ..data },
            data: Some(data),
            scales: Some(scales.rows(&strip.rows)),
            extents: data.extents.map(|extent| extent as u32),
            block: (1, problem.hidden.block_k),
            groups: None,
        };
        cast(&quantise, 1);
    }
}

pub(crate) unsafe fn combine(problem: &CombineProblem, threads: usize) {
    let ([_, tokens, top_k], [_, rows, width]) =
        (problem.places.extents.map(|x| x as usize), problem.rows.extents.map(|x| x as usize));
    // SAFETY: the caller's duty; rows that do not exist are not read, and tasks write different tokens.
    for_each_task(tokens, threads, |token| unsafe {
        let weight = |slot| problem.weights.map_or(1.0, |weights| load(&weights, 0, token, slot));
        let choices = (0..top_k).map(|slot| (load_index(&problem.places, token, slot), slot));
        let live: Vec<_> = choices.filter(|&(row, _)| row < rows).collect();
        for column in 0..width {
            let add = |sum, &(row, slot): &(usize, usize)| {
                let value = load(&problem.rows, 0, row, column);
                let result =
                    problem.rescaling.as_ref().map_or(value, |how| rescaled(how, value, [token, slot, row, column]));
                result.mul_add(weight(slot), sum)
            };
            store(&problem.output, 0, token, column, live.iter().fold(0.0, add));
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
