//! The gradients of the activation, as kernels/moe/activate_backward.cuh has them.

use std::f32::consts::FRAC_1_SQRT_2;

use super::activation::{columns_of, live_rows, sigmoid};
use super::element::{load, store};
use super::threads::for_each_task;
use crate::steps::moe::{Activate, ActivateBackward};
use crate::types::{ActivationKind, Swiglu};

pub(super) unsafe fn activate_backward(step: &ActivateBackward, threads: usize) {
    let Activate { gate_up, activation, .. } = &step.forward;
    // SAFETY: the caller's duty.
    let (rows, swiglu) = (unsafe { live_rows(&step.forward) }, &activation.swiglu);
    // SAFETY: the caller's duty; tasks write different rows.
    for_each_task(rows.len(), threads, |task| unsafe {
        let (row, mut of_weight) = (rows[task], 0.0);
        let weight = activation.row_weights.map_or(1.0, |weights| load(&weights, 0, 0, row));
        for column in 0..step.of_hidden.extents[2] as usize {
            let ([gate_at, up_at], of_hidden) = (columns_of(swiglu, column), load(&step.of_hidden, 0, row, column));
            let (gate, gate_slope) = gate_factor(swiglu, load(gate_up, 0, row, gate_at));
            let (up, up_slope) = up_factor(swiglu, load(gate_up, 0, row, up_at));
            // Without a gate, the second replaces the first.
            store(&step.of_gate_up, 0, row, gate_at, of_hidden * weight * gate_slope * up);
            store(&step.of_gate_up, 0, row, up_at, of_hidden * weight * gate * up_slope);
            if step.writes_hidden {
                store(&activation.hidden.data, 0, row, column, gate * up * weight);
            }
            of_weight += of_hidden * (gate * up);
        }
        step.of_weights.iter().for_each(|gradients| store(gradients, 0, 0, row, of_weight));
    });
}

/// A value and its slope.
fn gate_factor(&Swiglu { kind, limit, alpha, .. }: &Swiglu, gate: f32) -> (f32, f32) {
    let held = gate.clamp(f32::NEG_INFINITY, limit);
    let silu = |value: f32| {
        let share = sigmoid(alpha * value);
        (value * share, share * (1.0 + alpha * value * (1.0 - share)))
    };
    let (value, slope) = match kind {
        ActivationKind::Relu2 => (1.0, 0.0),
        ActivationKind::Silu => silu(held),
        ActivationKind::SiluThenClamp => {
            let (value, slope) = silu(gate);
            return if value > limit { (limit, 0.0) } else { (value, slope) };
        }
        ActivationKind::Situ => {
            let (soft, share) = ((gate / alpha).tanh(), sigmoid(gate));
            (alpha * soft * share, share * (1.0 - soft * soft + alpha * soft * (1.0 - share)))
        }
        ActivationKind::Gelu => {
            let share = 0.5 * libm::erfcf(-held * FRAC_1_SQRT_2);
            (held * share, share + 0.398_942_3 * held * (-0.5 * held * held).exp())
        }
        ActivationKind::GeluTanh => {
            let share = sigmoid(1.595_769 * held * (1.0 + 0.044_715 * held * held));
            (held * share, share + 1.595_769 * held * share * (1.0 - share) * (1.0 + 0.134_145 * held * held))
        }
    };
    (value, if gate > limit { 0.0 } else { slope })
}

fn up_factor(&Swiglu { kind, limit, beta, .. }: &Swiglu, up: f32) -> (f32, f32) {
    match kind {
        ActivationKind::Relu2 => (up.clamp(0.0, f32::INFINITY).powi(2), 2.0 * up.clamp(0.0, f32::INFINITY)),
        ActivationKind::Situ if beta == 0.0 => (up, 1.0),
        ActivationKind::Situ => (beta * (up / beta).tanh(), 1.0 - (up / beta).tanh().powi(2)),
        _ => (up.clamp(-limit, limit) + beta, if up.abs() > limit { 0.0 } else { 1.0 }),
    }
}
