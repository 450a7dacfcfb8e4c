//! Validates each operation's arguments and puts them in one canonical form.
#![forbid(unsafe_code)]

mod cast;
mod gaps;
mod gate_up;
mod gemm;
mod grouped;
mod indexer;
mod indexer_args;
mod k_grouped;
mod layout;
mod linear;
mod moe;
mod moe_args;
mod moe_stages;
mod operand;
mod overlap;
mod prenorm;
mod repack;
mod scratch;
mod shape;
mod staging;
mod view;

pub(crate) use cast::{CastKind, CastProblem, ScaleRule};
pub use cast::{ConvertScales, Dequantize, Quantize};
pub(crate) use gaps::Gaps;
pub use gaps::HeadSplit;
pub(crate) use gate_up::{GateUpSteps, Unfused};
pub use gemm::Gemm;
pub(crate) use gemm::GemmProblem;
pub(crate) use grouped::{GroupKind, Groups, Listing, Padding, SIGNAL_ROWS};
pub use grouped::{GroupLayout, GroupedGemm, MaskedGemm};
pub(crate) use indexer::{IndexerProblem, ScheduleProblem};
pub use indexer_args::{IndexerLogits, IndexerSchedule, PagedIndexerLogits};
pub(crate) use k_grouped::{GroupScales, ScaleLayout};
pub use k_grouped::{KGroupedGemm, KGroups};
pub use linear::Linear;
pub(crate) use linear::LinearProblem;
pub(crate) use moe::MoeProblem;
pub use moe_args::{Moe, MoeCombine, MoeGateUp, MoeRoute, Swiglu};
pub(crate) use moe_stages::{CombineProblem, GateUpProblem, Rescaling, RouteProblem};
pub(crate) use operand::{BLOCK_BYTES, ScaledView};
pub use prenorm::PrenormGemm;
pub(crate) use prenorm::{PrenormProblem, SPLIT_BLOCK};
pub use repack::RepackFp4;
pub(crate) use repack::RepackProblem;
#[cfg(any(test, feature = "tuning"))]
pub(crate) use shape::Grouping;
pub(crate) use shape::{Fusion, GemmShape, Obstacle, Output, Runs};
pub(crate) use staging::Staged;
pub(crate) use view::View;

use crate::types::{DType, Error, ErrorKind, Result, Tensor, Workspace, invalid};

/// Of ids, offsets, counts and the like.
const INDEX_TYPES: [DType; 2] = [DType::I32, DType::I64];

/// The memory of an operation whose shapes agree.
pub(crate) trait Problem {
    /// Whether there is nothing to write.
    fn is_empty(&self) -> bool;
    fn outputs(&self) -> impl Iterator<Item = &View>;
    /// Without any that is exactly an output, and may be.
    fn inputs(&self) -> impl Iterator<Item = &View>;

    /// The views that the call reads or writes.
    fn touched(&self) -> impl Iterator<Item = &View> {
        let is_empty = self.is_empty();
        self.outputs().chain(self.inputs()).filter(move |view| !is_empty && !view.is_empty())
    }

    /// The checks that a query leaves out.
    fn check_addresses(&self) -> Result<()> {
        self.touched().try_for_each(View::check_not_null)?;
        self.outputs().filter(|output| !output.is_empty()).try_for_each(|output| self.check_apart_from(output))
    }

    fn check_apart_from(&self, output: &View) -> Result<()> {
        self.touched()
            .filter(|other| other.name != output.name)
            .try_for_each(|other| overlap::check_apart(output, other))
    }

    /// The part of the workspace that the call writes.
    fn claim_workspace(&self, Workspace { address, bytes }: Workspace, needed: i64) -> Result<View> {
        if address == 0 || bytes < needed as u64 {
            let given = if address == 0 { 0 } else { bytes };
            // The Python package reads the size from this.
            let message =
                format!("the workspace has {given} bytes, but these arguments need {needed}, as their query says");
            return Err(Error::new(ErrorKind::NeedsWorkspace, message));
        }
        if address % 16 != 0 {
            return Err(invalid!("the workspace is at {address:#x}, but must be aligned to 16 bytes"));
        }
        let view = View::bytes("workspace", address, needed);
        self.check_apart_from(&view).map(|()| view)
    }
}

/// An operation in several steps, which pass their results through scratch memory.
pub(crate) trait Steps: Problem {
    fn scratch_bytes(&self) -> i64;
}

fn check_shape(name: &str, tensor: &Tensor, wanted: &[i64], meaning: &str) -> Result<()> {
    if tensor.shape() == wanted {
        return Ok(());
    }
    Err(invalid!("{name} has shape {:?}, but must be {meaning}, here {wanted:?}", tensor.shape()))
}

fn check_rank(name: &str, tensor: &Tensor, rank: usize) -> Result<()> {
    if tensor.rank == rank {
        return Ok(());
    }
    Err(invalid!(
        "{name} has shape {:?}, but must have {rank} {}",
        tensor.shape(),
        if rank == 1 { "axis" } else { "axes" }
    ))
}

fn shaped(name: &'static str, tensor: &Tensor, types: &[DType], shape: &[i64], meaning: &str) -> Result<View> {
    check_shape(name, tensor, shape, meaning)?;
    if shape.len() == 1 { View::vectors(name, tensor, types) } else { View::matrices(name, tensor, types) }
}
