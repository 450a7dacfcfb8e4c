//! The few kinds of step that every operation is lowered to. Each is complete: it names the caller's tensors and parts of
//! the workspace, and nothing changes it afterwards.
#![forbid(unsafe_code)]

pub mod cast;
pub mod cpu_only;
pub mod epilogue;
pub mod gaps;
pub mod gemv;
pub mod groups;
pub mod indexer;
pub mod moe;
pub mod operand;
pub mod operand_checks;
pub mod overlap;
pub mod prenorm;
pub mod product;
pub mod router;
pub mod scratch;
pub mod shape;
pub mod staging;
pub mod streams;
pub mod view;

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
    QuantizeOutput(cast::QuantizeOutput),
    ZeroCount(view::View),
    Repack(cast::Repack),
    Choose(router::Choose),
    Route(moe::Route),
    Gather(moe::Gather),
    Activate(moe::Activate),
    ActivateBackward(moe::ActivateBackward),
    Combine(moe::Combine),
    GemvGateUp(Box<gemv::Gemv>),
    GemvDown(Box<gemv::Gemv>),
    Logits(indexer::Logits),
    FoldFp4(indexer::FoldFp4),
    CutRequests(indexer::CutRequests),
    Prenorm(prenorm::Prenorm),
    MixStreams(streams::MixStreams),
    CollapseStreams(streams::CollapseStreams),
}

impl Work {
    /// Whether it has nothing to write.
    pub fn is_empty(&self) -> bool {
        match self {
            Self::Product(product) | Self::Restage(staging::Restage { product, .. }) => product.is_empty(),
            Self::AddPartials(step) => step.epilogue.d.is_empty(),
            Self::Cast(cast) | Self::QuantizeOutput(cast::QuantizeOutput { cast, .. }) => cast.extents.contains(&0),
            Self::Repack(step) => step.output.is_empty(),
            Self::Choose(step) => step.ids.is_empty(),
            Self::Gather(step) => step.sources.is_empty(),
            Self::Activate(step) => step.activation.hidden.data.is_empty(),
            Self::Combine(step) => step.output.is_empty(),
            Self::Logits(step) => step.logits.is_empty(),
            Self::Prenorm(step) => step.squares.is_empty(),
            Self::ActivateBackward(step) => step.of_hidden.extents[1] == 0,
            Self::MixStreams(step) => step.x.is_empty(),
            Self::CollapseStreams(step) => step.y.is_empty(),
            Self::ZeroCount(_)
            | Self::FoldFp4(_)
            | Self::Route(_)
            | Self::CutRequests(_)
            | Self::GemvGateUp(_)
            | Self::GemvDown(_) => false,
        }
    }
}
