//! Names what a call asks for that no GPU has a kernel for.

use super::Work;
use super::cast::Cast;
use super::moe::{Activate, Activation, Route};
use super::operand::ScaledView;
use super::product::{Fused, Product};
use crate::spec::formats::{Format, Kind};

pub(crate) fn work(work: &Work) -> Option<String> {
    match work {
        Work::Product(Product { a, b, format, fused, .. }) => match fused {
            Fused::Gating { activation, .. } => hidden(activation),
            _ => None,
        }
        .or_else(|| operands(a, b, *format)),
        Work::Activate(Activate { activation, .. }) => hidden(activation),
        Work::Cast(Cast { weights: Some(weights), .. }) => {
            let form = if weights.is_repacked() { "repacked FP4".to_owned() } else { weights.format_in_words() };
            Some(format!("{form} is to be dequantised"))
        }
        Work::Route(Route { sources_are_choices: true, .. }) => {
            Some("a has a row for each choice, while ids has gaps between its rows".to_owned())
        }
        _ => None,
    }
}

pub(crate) fn operands(a: &ScaledView, b: &ScaledView, format: Format) -> Option<String> {
    (format.kind() == Kind::CpuOnly).then(|| {
        let tokens = b.scales.map(|_| format!(", and meets tokens of {}", a.format_in_words())).unwrap_or_default();
        format!("{} has type {}{tokens}", b.data.name, b.format_in_words())
    })
}

fn hidden(Activation { hidden, .. }: &Activation) -> Option<String> {
    let is_other = hidden.scales.is_some() && hidden.formats().next().is_none();
    is_other.then(|| format!("{} has type {}", hidden.data.name, hidden.format_in_words()))
}
