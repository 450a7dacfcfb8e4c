//! Products in which each matrix of D sums over its own part of K.

use super::grouped::{Groups, check_group_count, check_ranks};
use super::shape::Runs;
use super::{Gemm, GemmProblem, GroupLayout, ScaledView};
use crate::catalog::format::{Format, ROWS_128};
pub(crate) use crate::spec::params::groups::ScaleLayout;
use crate::types::{DType, Operand, Options, Packing, Result, Tensor, invalid, unsupported};

/// The arguments of `D[g] = A_g·B_gᵀ + C[g]`, where `A_g` and `B_g` are group g's columns.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KGroupedGemm<'a> {
    /// `[M, K]`. E4M3 has 1x128 scales, on the grid or by groups, as `fg_k_grouped_gemm_args` describes.
    pub a: Operand,
    /// `[N, K]`, likewise.
    pub b: Operand,
    /// `[G, M, N]`.
    pub d: Tensor,
    /// Shaped as `d`, and may be `d` itself.
    pub c: Option<Tensor>,
    /// Integers on the context's device.
    pub layout: Tensor,
    /// What `layout` holds: sizes, ends or offsets along K.
    pub layout_kind: GroupLayout,
    /// Of the groups' starts, for ends; 0 for the default, 128.
    pub alignment: u32,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl KGroupedGemm<'_> {
    /// With default settings.
    pub fn new(a: Operand, b: Operand, d: Tensor, layout: Tensor, layout_kind: GroupLayout) -> Self {
        Self { a, b, d, c: None, layout, layout_kind, alignment: 0, options: Options::default() }
    }
}

/// How K is cut into groups.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct KGroups {
    /// Integers on the context's device.
    pub layout: Tensor,
    /// What `layout` holds: sizes, ends or offsets.
    pub layout_kind: GroupLayout,
    /// Of the groups' starts, for ends; 0 for the default, 128.
    pub alignment: u32,
}

impl KGroups {
    /// With the default alignment.
    pub fn new(layout: Tensor, layout_kind: GroupLayout) -> Self {
        Self { layout, layout_kind, alignment: 0 }
    }

    /// By the layout's length.
    pub(super) fn count(&self) -> i64 {
        self.layout.shape[0].saturating_sub((self.layout_kind == GroupLayout::Offsets).into()).max(0)
    }

    /// `counted_by` names the tensor that gives the count.
    pub(super) fn checked(&self, counted_by: &str, count: i64) -> Result<Groups> {
        if self.layout_kind == GroupLayout::Ids {
            return Err(invalid!("the layout holds ids, but groups along K take sizes, ends or offsets"));
        }
        Groups::new(&self.layout, self.layout_kind, self.alignment, check_group_count(counted_by, count)?, 0)
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct GroupScales {
    pub layout: ScaleLayout,
    pub columns: u32,
}

impl GemmProblem {
    pub fn k_grouped(args: &KGroupedGemm) -> Result<Self> {
        check_ranks(&args.a, &args.b, &args.d, [2, 2, 3])?;
        let b = Operand { block_rows: args.b.block_rows.max(u32::from(args.b.scales.is_some())), ..args.b };
        let mut problem = Self::with_any_batches(&Gemm { c: args.c, ..Gemm::new(args.a, b, args.d) }, true)?;
        let KGroupedGemm { layout, layout_kind, alignment, .. } = *args;
        let (groups, k) =
            (KGroups { layout, layout_kind, alignment }.checked("d", problem.d.extents[0])?, problem.shape.k);
        let scales = match problem.shape.format {
            Format::SixteenBit => None,
            ROWS_128 if problem.a.block_rows == 1 => Some(problem.group_scales([args.a.packing, args.b.packing])?),
            _ => return Err(unsupported!("groups along K take 1x128 scales on both a and b")),
        };
        // With no columns, every group is empty, whatever the layout holds.
        if k > 0 {
            (problem.groups, problem.group_scales) = (Some(groups), scales);
            (problem.shape.runs, problem.shape.k) = (Some(Runs::Groups { k }), k.div_ceil(groups.count.max(1)));
        }
        problem.note_layouts();
        Ok(problem)
    }

    fn group_scales(&self, packings: [Packing; 2]) -> Result<GroupScales> {
        let (columns, on_grid) = (self.common_scale_columns()?, self.shape.k_blocks());
        let fits_grid = |operand: &ScaledView| {
            operand.scale_columns() == on_grid.next_multiple_of(if is_packed(operand) { 4 } else { 1 }).into()
        };
        let is_by_groups = packings.iter().any(|each| matches!(each, Packing::ByGroups | Packing::ScalesByGroups));
        let may_be_on_grid = fits_grid(&self.a) && fits_grid(&self.b) && !is_by_groups;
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
        Ok(GroupScales { layout, columns })
    }

    fn common_scale_columns(&self) -> Result<u32> {
        let covers = |longer: &ScaledView, extra: i64| extra <= 0 || (extra < 4 && is_packed(longer));
        match [self.a.scale_columns(), self.b.scale_columns()] {
            [a, b] if a.min(b) > 1 << 23 => {
                Err(unsupported!("a.scales has {a} columns, but the most supported is 2^23"))
            }
            [a, b] if covers(&self.a, a - b) && covers(&self.b, b - a) => Ok(a.min(b) as u32),
            [a, b] => Err(invalid!("a.scales has {a} columns and b.scales {b}, but they cover the same groups")),
        }
    }
}

/// Such scales come in fours.
fn is_packed(operand: &ScaledView) -> bool {
    operand.scales.is_some_and(|scales| scales.dtype == DType::UE8M0X4)
}
