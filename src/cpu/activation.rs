//! The activation and its quantiser.

use super::cast::cast;
use super::element::load;
use super::segments::segments_of;
use super::threads::for_each_task;
use crate::spec::params::groups::GroupKind;
use crate::steps::cast::{Cast, CastKind, ScaleRule};
use crate::steps::groups::Groups;
use crate::steps::moe::{Activate, Activation};
use crate::steps::view::View;
use crate::types::{ActivationKind, DType, Swiglu};

/// Those that the offsets give to experts.
pub(super) unsafe fn live_rows(Activate { gate_up, offsets, .. }: &Activate) -> Vec<usize> {
    let rows = gate_up.extents[1] as usize;
    match offsets.map(|offsets| Groups::new(GroupKind::Offsets, offsets, offsets.sizes()[2] - 1)) {
        // SAFETY: the caller's duty.
        Some(experts) => unsafe { segments_of(&experts, rows) }.into_iter().flat_map(|segment| segment.rows).collect(),
        None => (0..rows).collect(),
    }
}

/// Of a hidden value's gate and up values. Without a gate, both are the up value's.
pub(super) fn columns_of(swiglu: &Swiglu, hidden: usize) -> [usize; 2] {
    let run = swiglu.interleave as usize;
    if swiglu.has_gate() { [0, run].map(|up| hidden + hidden / run * run + up) } else { [hidden; 2] }
}

pub(super) unsafe fn activate(step @ Activate { gate_up, activation, .. }: &Activate, threads: usize) {
    let width = activation.hidden.data.extents[2] as usize;
    // SAFETY: the caller's duty; tasks write different rows.
    unsafe {
        let rows = live_rows(step);
        for_each_task(rows.len(), threads, |task| {
            let row = rows[task];
            let weight = activation.row_weights.map_or(1.0, |weights| load(&weights, 0, 0, row));
            let value = |column: usize| {
                let [gate, up] = columns_of(&activation.swiglu, column).map(|column| load(gate_up, 0, row, column));
                activated(&activation.swiglu, gate, up) * weight
            };
            store_hidden(activation, row, &(0..width).map(value).collect::<Vec<_>>());
        });
    }
}

pub(super) fn sigmoid(value: f32) -> f32 {
    1.0 / (1.0 + (-value).exp())
}

/// As kernels/moe/activation.cuh.
fn activated(&Swiglu { kind, limit, alpha, beta, .. }: &Swiglu, gate: f32, up: f32) -> f32 {
    // Unlike `min` and `max`, `clamp` keeps a NaN.
    let held = |value: f32| value.clamp(f32::NEG_INFINITY, limit);
    let silu = |gate: f32| gate / (1.0 + (-alpha * gate).exp());
    let softly_held = |value: f32, most: f32| if most == 0.0 { value } else { most * (value / most).tanh() };
    let (held_gate, held_up) = (held(gate), up.clamp(-limit, limit) + beta);
    match kind {
        ActivationKind::Silu => silu(held_gate) * held_up,
        ActivationKind::SiluThenClamp => held(silu(gate)) * held_up,
        ActivationKind::Gelu => held_gate * 0.5 * libm::erfcf(-held_gate * std::f32::consts::FRAC_1_SQRT_2) * held_up,
        ActivationKind::GeluTanh => {
            held_gate * sigmoid(1.595_769 * held_gate * (1.0 + 0.044_715 * held_gate * held_gate)) * held_up
        }
        ActivationKind::Situ => softly_held(gate, alpha) * sigmoid(gate) * softly_held(up, beta),
        ActivationKind::Relu2 => up.clamp(0.0, f32::INFINITY).powi(2),
    }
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
