//! Groups along K, and where their scales lie.

use super::checks;
use crate::spec::formats::{BLOCK_BYTES, Format};
use crate::spec::params::groups::ScaleLayout;
use crate::steps::groups::{GroupScales, Groups};
use crate::steps::operand::ScaledView;
use crate::steps::product::Product;
use crate::types::{DType, GroupLayout, Packing, Result, Tensor, invalid, unsupported};

pub(super) fn groups(layout: &Tensor, kind: GroupLayout, alignment: u32, count: u32) -> Result<Groups> {
    if kind == GroupLayout::Ids {
        return Err(invalid!("the layout holds ids, but groups along K take sizes, ends or offsets"));
    }
    checks::groups(layout, kind, alignment, count, 0)
}

/// `None` for 16-bit operands.
pub(super) fn scales(
    Product { a, b, format, extents, .. }: &Product,
    packings: [Packing; 2],
) -> Result<Option<GroupScales>> {
    if *format == Format::SixteenBit {
        return Ok(None);
    }
    if *format != Format::Rows128 || a.block_rows != 1 {
        return Err(unsupported!("groups along K take 1x128 scales on both a and b, or 1x32 on both"));
    }
    let (columns, on_grid) = (common_columns(a, b)?, extents[3].div_ceil(BLOCK_BYTES));
    let fits_grid = |operand: &ScaledView| {
        columns_of(operand) == on_grid.next_multiple_of(if is_packed(operand) { 4 } else { 1 }).into()
    };
    let is_by_groups = packings.iter().any(|each| matches!(each, Packing::ByGroups | Packing::ScalesByGroups));
    let may_be_on_grid = fits_grid(a) && fits_grid(b) && !is_by_groups;
    let layout = match packings.map(|packing| packing == Packing::ScalesOnGrid) {
        [true, true] if may_be_on_grid => ScaleLayout::OnGrid,
        _ if may_be_on_grid => ScaleLayout::Either,
        [false, false] => ScaleLayout::ByGroups,
        _ => {
            return Err(invalid!(
                "an operand's scales are on the grid, so both need {on_grid} columns, not {columns}, and neither may be by groups"
            ));
        }
    };
    Ok(Some(GroupScales { layout, columns }))
}

fn common_columns(first: &ScaledView, second: &ScaledView) -> Result<u32> {
    let covers = |longer: &ScaledView, extra: i64| extra <= 0 || (extra < 4 && is_packed(longer));
    match [columns_of(first), columns_of(second)] {
        [a, b] if a.min(b) > 1 << 23 => Err(unsupported!("a.scales has {a} columns, but the most supported is 2^23")),
        [a, b] if covers(first, a - b) && covers(second, b - a) => Ok(a.min(b) as u32),
        [a, b] => Err(invalid!("a.scales has {a} columns and b.scales {b}, but they cover the same groups")),
    }
}

fn columns_of(operand: &ScaledView) -> i64 {
    operand.scales.map_or(0, |scales| scales.extents[2] * if is_packed(operand) { 4 } else { 1 })
}

/// Such scales come in fours.
fn is_packed(operand: &ScaledView) -> bool {
    operand.scales.is_some_and(|scales| scales.dtype == DType::UE8M0X4)
}
