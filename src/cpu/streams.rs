//! A hyper-connection's own steps.

use std::array::from_fn;

use half::bf16;

use super::activation::sigmoid;
use super::element::{load, store};
use super::threads::for_each_task;
use crate::spec::params::streams::{self as params, MixSettings};
use crate::steps::streams::{CollapseStreams, MixStreams};

const STREAMS: usize = params::STREAMS as usize;

pub(super) unsafe fn mix(step: &MixStreams, threads: usize) {
    let [tokens, _, width] = step.x.extents.map(|extent| extent as usize);
    // SAFETY: the caller's duty; tasks write different tokens.
    for_each_task(tokens, threads, |token| unsafe {
        for column in 0..width {
            let streams: [f32; STREAMS] = from_fn(|from| load(&step.residual, token, from, column));
            for to in 0..STREAMS {
                let first = load(&step.x, token, 0, column) * load(&step.post_mix, token, 0, to);
                let sum =
                    (0..STREAMS).fold(first, |sum, from| sum + streams[from] * load(&step.comb_mix, token, from, to));
                store(&step.new_residual, token, to, column, sum);
            }
        }
    });
}

pub(super) unsafe fn collapse(step: &CollapseStreams, threads: usize) {
    let ([tokens, _, width], settings) = (step.y.extents.map(|extent| extent as usize), &step.settings);
    // SAFETY: the caller's duty; tasks write different tokens. On the CPU, the product has one split.
    for_each_task(tokens, threads, |token| unsafe {
        let root = (load(&step.squares, 0, 0, token) / (STREAMS * width) as f32 + settings.norm_epsilon).sqrt();
        let logit = |mix: usize| {
            let scale = load(&step.mix_scales, 0, 0, (mix / STREAMS).min(2));
            load(&step.products, 0, token, mix) / root * scale + load(&step.mix_biases, 0, 0, mix)
        };
        let pre: [f32; STREAMS] = from_fn(|stream| sigmoid(logit(stream)) + settings.pre_epsilon);
        let shares = step.pre_mix.map_or(pre, |given| from_fn(|stream| load(&given, token, 0, stream)));
        let pairs = balanced(from_fn(|from| from_fn(|to| logit(STREAMS * (2 + from) + to))), settings);
        for stream in 0..STREAMS {
            step.new_pre_mix.iter().for_each(|mix| store(mix, token, 0, stream, pre[stream]));
            store(&step.new_post_mix, token, 0, stream, sigmoid(logit(STREAMS + stream)) * settings.post_scale);
            (0..STREAMS).for_each(|to| store(&step.new_comb_mix, token, stream, to, pairs[stream][to]));
        }

        let sum =
            |column| (0..STREAMS).map(|stream| shares[stream] * load(&step.residual, token, stream, column)).sum();
        let sums: Vec<_> = (0..width).map(|column| bf16::from_f32(sum(column)).to_f32()).collect();
        let mean = sums.iter().map(|sum| sum * sum).sum::<f32>() / width as f32;
        let factor = settings.y_scale / (mean + settings.y_epsilon).sqrt();
        for (column, sum) in sums.into_iter().enumerate() {
            store(&step.y, token, 0, column, sum * factor * load(&step.norm_weights, 0, 0, column));
        }
    });
}

/// Sinkhorn's iteration.
fn balanced(logits: [[f32; STREAMS]; STREAMS], settings: &MixSettings) -> [[f32; STREAMS]; STREAMS] {
    let epsilon = settings.sinkhorn_epsilon;
    let shares = |line: [f32; STREAMS], epsilon: f32| line.map(|value| value / (line.iter().sum::<f32>() + epsilon));
    let transposed = |matrix: [[f32; STREAMS]; STREAMS]| from_fn(|row| from_fn(|column| matrix[column][row]));
    let by_columns = |matrix| transposed(transposed(matrix).map(|column| shares(column, epsilon)));
    let softmax = |row: [f32; STREAMS]| {
        let largest = row.into_iter().fold(f32::MIN, f32::max);
        shares(row.map(|logit| (logit - largest).exp()), 0.0).map(|share| share + epsilon)
    };
    (1..settings.sinkhorn_iterations)
        .fold(by_columns(logits.map(softmax)), |matrix, _| by_columns(matrix.map(|row| shares(row, epsilon))))
}
