//! Checks that several operations make. A message names the argument, the value and the rule.

use crate::spec::params::groups::GroupKind;
use crate::steps::groups::{Groups, MAX_GROUPS};
use crate::steps::operand::{ScaledView, Side};
use crate::steps::view::{FLOAT_TYPES, INDEX_TYPES, View};
use crate::types::{DType, GroupLayout, Operand, Result, Tensor, invalid, unsupported};

const DEFAULT_ALIGNMENT: u32 = 128;
const MAX_ALIGNMENT: u32 = 1 << 16;

pub(super) fn check_shape(name: &str, tensor: &Tensor, wanted: &[i64], meaning: &str) -> Result<()> {
    if tensor.shape() == wanted {
        return Ok(());
    }
    Err(invalid!("{name} has shape {:?}, but must be {meaning}, here {wanted:?}", tensor.shape()))
}

pub(super) fn check_rank(name: &str, tensor: &Tensor, rank: usize) -> Result<()> {
    if tensor.rank == rank {
        return Ok(());
    }
    Err(invalid!(
        "{name} has shape {:?}, but must have {rank} {}",
        tensor.shape(),
        if rank == 1 { "axis" } else { "axes" }
    ))
}

pub(super) fn shaped(
    name: &'static str,
    tensor: &Tensor,
    types: &[DType],
    shape: &[i64],
    meaning: &str,
) -> Result<View> {
    check_shape(name, tensor, shape, meaning)?;
    if shape.len() == 1 { View::vectors(name, tensor, types) } else { View::matrices(name, tensor, types) }
}

pub(super) fn matrix(name: &'static str, tensor: &Tensor, types: &[DType]) -> Result<View> {
    check_rank(name, tensor, 2).and_then(|()| View::matrices(name, tensor, types))
}

pub(super) fn vector(name: &'static str, tensor: &Tensor, types: &[DType]) -> Result<View> {
    check_rank(name, tensor, 1).and_then(|()| View::vectors(name, tensor, types))
}

/// A vector for each matrix of the weights.
pub(super) fn biases(name: &'static str, bias: Option<Tensor>, weights: &ScaledView) -> Result<Option<View>> {
    let Some(bias) = &bias else { return Ok(None) };
    check_shape(name, bias, &weights.data.extents[..2], "a value for each row of each group's weights")?;
    View::vectors(name, bias, FLOAT_TYPES).map(Some)
}

pub(super) fn check_group_count(name: &str, count: i64) -> Result<u32> {
    match u32::try_from(count) {
        Ok(count @ ..=MAX_GROUPS) => Ok(count),
        _ => Err(unsupported!("{name} has {count} groups, but the most supported is {MAX_GROUPS}")),
    }
}

/// Of experts, whose number follows from them.
pub(super) fn offsets(tensor: &Tensor) -> Result<View> {
    let offsets = vector("offsets", tensor, INDEX_TYPES)?;
    if offsets.is_empty() {
        return Err(invalid!("offsets is empty, but must hold one offset more than there are experts"));
    }
    check_group_count("offsets", offsets.extents[2] - 1).map(|_| offsets)
}

/// A matrix whose rows have scales of their own, if it has any.
pub(super) fn by_rows(side: &Side, operand: &Operand) -> Result<ScaledView> {
    check_rank(side.data(), &operand.data, 2)?;
    match ScaledView::new(side, operand, false)? {
        view if view.block_rows == 1 => Ok(view),
        view => {
            Err(unsupported!("{}.block_rows is {}, but each row needs scales of its own", view.name(), view.block_rows))
        }
    }
}

pub(super) fn integers(name: &'static str, tensor: &Tensor, length: u32, meaning: &str) -> Result<View> {
    if tensor.shape() != [length.into()] {
        return Err(invalid!("{name} has shape {:?}, but must hold {meaning}: [{length}]", tensor.shape()));
    }
    View::vectors(name, tensor, INDEX_TYPES)
}

/// `rows` is the length of a layout of ids.
pub(super) fn groups(layout: &Tensor, kind: GroupLayout, alignment: u32, count: u32, rows: u32) -> Result<Groups> {
    let stated = if alignment == 0 { DEFAULT_ALIGNMENT } else { alignment };
    if stated > MAX_ALIGNMENT {
        return Err(unsupported!("alignment is {stated}, but the largest supported is {MAX_ALIGNMENT}"));
    }
    let (kind, alignment, length, meaning) = match kind {
        GroupLayout::Ids => (GroupKind::RowIds, stated, rows, "an id for each row"),
        GroupLayout::Ends => (GroupKind::Ends, stated, count, "an end for each group"),
        GroupLayout::Offsets => (GroupKind::Offsets, 1, count + 1, "one offset more than there are groups"),
        GroupLayout::Sizes => (GroupKind::Sizes, 1, count, "a size for each group"),
    };
    Ok(Groups { alignment, ..Groups::new(kind, integers("layout", layout, length, meaning)?, count) })
}
