//! Names what a call asks for that no GPU has a kernel for.

use super::Work;
use super::moe::{Activate, Activation};
use super::operand::ScaledView;
use super::product::{Fused, Product};

pub(crate) fn work(work: &Work) -> Option<String> {
    match work {
        Work::Product(Product { fused: Fused::Gating { activation, .. }, .. })
        | Work::Activate(Activate { activation, .. }) => hidden(activation),
        _ => None,
    }
}

fn hidden(Activation { hidden, .. }: &Activation) -> Option<String> {
    (!is_made_by_kernels(hidden)).then(|| format!("{} has scale blocks of {}", hidden.data.name, hidden.block()))
}

pub(crate) fn is_made_by_kernels(hidden: &ScaledView) -> bool {
    hidden.formats().next().is_some() || hidden.scales.is_none()
}
