//! A router's choice, as kernels/moe/choose.cuh makes it.

use std::cmp::Ordering;

use super::activation::sigmoid;
use super::element::{load, store, store_integer_at};
use super::threads::for_each_task;
use crate::steps::router::Choose;
use crate::types::Scoring;

pub(super) unsafe fn choose(step: &Choose, threads: usize) {
    let ([_, tokens, experts], top_k) = (step.logits.extents.map(|x| x as usize), step.ids.extents[2] as usize);
    // SAFETY: the caller's duty; tasks write different tokens.
    for_each_task(tokens, threads, |token| unsafe {
        let logits: Vec<_> = (0..experts).map(|expert| load(&step.logits, 0, token, expert)).collect();
        let scores = scores_of(step.scoring, &logits);
        // Without a bias, the logits have the same order, and no ties that rounding made.
        let merits = step.correction_bias.map_or(logits, |bias| {
            scores.iter().enumerate().map(|(expert, score)| score + load(&bias, 0, token, expert)).collect()
        });
        let (in_group, counted) = (experts / step.groups as usize, 1 + usize::from(step.correction_bias.is_some()));
        let merit_of = |group: &[f32]| best_first(group).iter().take(counted).map(|&expert| group[expert]).sum();
        let groups = best_first(&merits.chunks(in_group).map(merit_of).collect::<Vec<f32>>());
        let is_open = |expert: &usize| groups[..step.top_groups as usize].contains(&(expert / in_group));
        let chosen: Vec<_> = best_first(&merits).into_iter().filter(is_open).take(top_k).collect();
        let total =
            if step.renormalize { chosen.iter().map(|&expert| scores[expert]).sum::<f32>() + 1e-20 } else { 1.0 };
        let is_padding = step.is_padding.is_some_and(|flags| load(&flags, 0, 0, token) != 0.0);
        for (slot, &expert) in chosen.iter().enumerate() {
            let (id, weight) =
                if is_padding { (-1, 0.0) } else { (expert as i32, scores[expert] / total * step.scale) };
            store_integer_at(&step.ids, token, slot, id);
            store(&step.weights, 0, token, slot, weight);
        }
    });
}

fn scores_of(scoring: Scoring, logits: &[f32]) -> Vec<f32> {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    let total: f32 = logits.iter().map(|logit| (logit - largest).exp()).sum();
    let score = |&logit: &f32| match scoring {
        Scoring::Softmax => (logit - largest).exp() / total,
        Scoring::Sigmoid => sigmoid(logit),
        Scoring::SqrtSoftplus => if logit > 20.0 { logit } else { logit.exp().ln_1p() }.sqrt(),
    };
    logits.iter().map(score).collect()
}

/// NaN is best, and of equals the first.
fn best_first(merits: &[f32]) -> Vec<usize> {
    let compare = |a: f32, b: f32| -> Ordering { a.partial_cmp(&b).unwrap_or(a.is_nan().cmp(&b.is_nan())) };
    let mut order: Vec<_> = (0..merits.len()).collect();
    order.sort_by(|&first, &second| compare(merits[second], merits[first]));
    order
}
