//! The few kinds of step that every operation is lowered to. Each is complete: it names the caller's tensors and parts of
//! the workspace, and nothing changes it afterwards.
#![forbid(unsafe_code)]

pub mod cast;
pub mod epilogue;
pub mod gaps;
pub mod gemv;
pub mod groups;
pub mod indexer;
pub mod moe;
pub mod operand;
pub mod overlap;
pub mod prenorm;
pub mod product;
pub mod router;
pub mod scratch;
pub mod shape;
pub mod staging;
pub mod view;

use crate::spec::formats::Kind;
use crate::types::Options;

pub(crate) struct Step<'a> {
    pub work: Work,
    /// The call's, as they apply to this step.
    pub options: Options<'a>,
}

#[allow(clippy::large_enum_variant, reason = "a list has a few, and most are products")]
pub(crate) enum Work {
    Product(product::Product),
    Restage(staging::Restage),
    AddPartials(staging::AddPartials),
    Cast(cast::Cast),
    Repack(cast::Repack),
    Choose(router::Choose),
    Route(moe::Route),
    Gather(moe::Gather),
    Activate(moe::Activate),
    Combine(moe::Combine),
    GemvGateUp(Box<gemv::Gemv>),
    GemvDown(Box<gemv::Gemv>),
    Logits(indexer::Logits),
    CutRequests(indexer::CutRequests),
    Prenorm(prenorm::Prenorm),
}

impl Work {
    /// What it asks for that no GPU has a kernel for.
    pub fn cpu_only(&self) -> Option<String> {
        match self {
            Self::Product(product::Product { b, format, .. }) if format.kind() == Kind::CpuOnly => {
                Some(format!("{} has type {}", b.data.name, b.data.dtype))
            }
            Self::Cast(cast::Cast { kind: cast::CastKind::Dequantize, data: Some(data), scales: None, .. }) => {
                Some(format!("{} of {} is to be dequantised", data.name, data.dtype))
            }
            Self::Cast(cast::Cast { is_repacked: true, .. }) => Some("repacked FP4 is to be dequantised".to_owned()),
            Self::Route(moe::Route { sources_are_choices: true, .. }) => {
                Some("a has a row for each choice, while ids has gaps between its rows".to_owned())
            }
            _ => None,
        }
    }

    /// Whether it has nothing to write.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Product(product) | Self::Restage(staging::Restage { product, .. }) => product.is_empty(),
            Self::AddPartials(step) => step.epilogue.d.is_empty(),
            Self::Cast(cast) => cast.extents.contains(&0),
            Self::Repack(step) => step.output.is_empty(),
            Self::Choose(step) => step.ids.is_empty(),
            Self::Gather(step) => step.sources.is_empty(),
            Self::Activate(step) => step.activation.hidden.data.is_empty(),
            Self::Combine(step) => step.output.is_empty(),
            Self::Logits(step) => step.logits.is_empty(),
            Self::Prenorm(step) => step.squares.is_empty(),
            Self::Route(_) | Self::CutRequests(_) | Self::GemvGateUp(_) | Self::GemvDown(_) => false,
        }
    }
}
