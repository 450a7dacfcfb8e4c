//! Products whose rows belong to different matrices of B.

use super::gemm::FLOAT_TYPES;
use super::shape::Grouping;
use super::{Gemm, GemmProblem, INDEX_TYPES, ScaledView, View, check_rank};
use crate::catalog::auxiliary::MAX_GROUPS;
pub(crate) use crate::spec::params::groups::{GroupKind, Listing, Padding};
use crate::types::{DType, Operand, Options, Result, Tensor, invalid, unsupported};

const DEFAULT_ALIGNMENT: u32 = 128;
const MAX_ALIGNMENT: u32 = 1 << 16;
/// What one warp reads at once.
pub(super) const LISTED_SEGMENTS: u32 = 32;
pub(crate) const SIGNAL_ROWS: u32 = 64;

/// How a layout tensor says which rows belong to which group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum GroupLayout {
    /// `[M]`: the group of each row. A row whose id is not a group's, such as -1, is dead.
    Ids,
    /// `[G]`: where each group ends. It starts at the end of the one before, rounded up to the alignment.
    Ends,
    /// `[G + 1]`: group g has the rows from `offsets[g]` up to `offsets[g + 1]`.
    Offsets,
    /// `[G]`: the size of each group. They follow each other from 0.
    Sizes,
}

/// The arguments of a product in which each row of A meets its group's matrix of B.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct GroupedGemm<'a> {
    /// `[M, K]`.
    pub a: Operand,
    /// `[G, N, K]`.
    pub b: Operand,
    /// `[M, N]`. Dead rows are not written.
    pub d: Tensor,
    /// Integers on the context's device.
    pub layout: Tensor,
    /// What `layout` holds.
    pub layout_kind: GroupLayout,
    /// Of the groups' first rows; 0 for the default, 128. Offsets and sizes have none. With ids, `u32::MAX` makes
    /// `zero_padding` reach every dead row.
    pub alignment: u32,
    /// Zero the dead rows that share an aligned block with a live one.
    pub zero_padding: bool,
    /// A hint: the rows of a typical group, or 0.
    pub expected_rows: u32,
    /// `[G, N]`.
    pub bias: Option<Tensor>,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl GroupedGemm<'_> {
    /// With default settings.
    pub fn new(a: Operand, b: Operand, d: Tensor, layout: Tensor, layout_kind: GroupLayout) -> Self {
        Self {
            a,
            b,
            d,
            layout,
            layout_kind,
            alignment: 0,
            zero_padding: false,
            expected_rows: 0,
            bias: None,
            options: Options::default(),
        }
    }
}

/// The arguments of a batch of products, of each of which only the first rows are live.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct MaskedGemm<'a> {
    /// `[G, capacity, K]`.
    pub a: Operand,
    /// `[G, N, K]`.
    pub b: Operand,
    /// `[G, capacity, N]`. Rows past a group's count are not written.
    pub d: Tensor,
    /// `[G]`: integers on the context's device. They are clamped to the capacity and to 0.
    pub counts: Tensor,
    /// A hint: a typical count, or 0.
    pub expected_rows: u32,
    /// `[G * ceil(capacity / 64)]` or longer: a counter for each 64 rows, to which N is added as they are stored.
    pub signal: Option<Tensor>,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl MaskedGemm<'_> {
    /// With default settings.
    pub fn new(a: Operand, b: Operand, d: Tensor, counts: Tensor) -> Self {
        Self { a, b, d, counts, expected_rows: 0, signal: None, options: Options::default() }
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub kind: GroupKind,
    /// One row of integers.
    pub layout: View,
    pub count: u32,
    pub alignment: u32,
    pub padding: Padding,
    /// For a GPU only.
    pub listing: Listing,
}

impl Groups {
    /// `rows` is the length of a layout of ids.
    pub(super) fn new(layout: &Tensor, kind: GroupLayout, alignment: u32, count: u32, rows: u32) -> Result<Self> {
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
        Ok(Self {
            kind,
            layout: integers("layout", layout, length, meaning)?,
            count,
            alignment,
            padding: Padding::Kept,
            listing: Listing::Unlisted,
        })
    }
}

impl GemmProblem {
    pub fn grouped(args: &GroupedGemm) -> Result<Self> {
        let (mut problem, count) = Self::with_groups_in_b(args.a, args.b, args.d, args.options, 2)?;
        problem.bias = biases("bias", args.bias, &problem.b)?;
        let is_one_block = args.layout_kind == GroupLayout::Ids && args.alignment == u32::MAX;
        let alignment = if is_one_block { 0 } else { args.alignment };
        let groups = Groups::new(&args.layout, args.layout_kind, alignment, count, problem.shape.m)?;
        let share = problem.shape.m.div_ceil(count.max(1));
        let guess = share.saturating_sub(groups.alignment / 2).max(share / 2);
        let zeroed = if is_one_block { Padding::AllZeroed } else { Padding::Zeroed };
        let groups = Groups { padding: if args.zero_padding { zeroed } else { Padding::Kept }, ..groups };
        Ok(problem.with(groups, if args.expected_rows == 0 { guess } else { args.expected_rows }))
    }

    pub fn masked(args: &MaskedGemm) -> Result<Self> {
        let (mut problem, count) = Self::with_groups_in_b(args.a, args.b, args.d, args.options, 3)?;
        if let Some(view) = [&problem.a.data, &problem.d].into_iter().find(|view| view.extents[0] != count.into()) {
            return Err(invalid!("{} has {} groups, but b.data has {count}", view.name, view.extents[0]));
        }
        let counters = i64::from(count) * i64::from(problem.shape.m.div_ceil(SIGNAL_ROWS));
        problem.signal = args.signal.as_ref().map(|signal| signal_view(signal, counters)).transpose()?;
        let layout = integers("counts", &args.counts, count, "a count for each group")?;
        let groups = Groups {
            kind: GroupKind::Counts,
            layout,
            count,
            alignment: 1,
            padding: Padding::Kept,
            listing: Listing::Unlisted,
        };
        Ok(problem.with(groups, if args.expected_rows == 0 { problem.shape.m / 2 } else { args.expected_rows }))
    }

    fn with_groups_in_b(a: Operand, b: Operand, d: Tensor, options: Options, rank: usize) -> Result<(Self, u32)> {
        check_ranks(&a, &b, &d, [rank, 3, rank])?;
        let problem = Self::with_any_batches(&Gemm { options, ..Gemm::new(a, b, d) }, false)?;
        Ok((problem, check_group_count("b.data", problem.b.data.extents[0])?))
    }

    fn with(mut self, groups: Groups, expected_rows: u32) -> Self {
        let with_rows = if groups.kind == GroupKind::Counts { groups.count } else { groups.count.min(self.shape.m) };
        self.shape.grouping =
            Some(Grouping { groups: with_rows, expected_rows: expected_rows.min(self.shape.m).max(1) });
        self.groups = Some(groups);
        self.note_layouts();
        self
    }
}

/// A vector for each matrix of the weights.
pub(super) fn biases(name: &'static str, bias: Option<Tensor>, weights: &ScaledView) -> Result<Option<View>> {
    let Some(bias) = &bias else { return Ok(None) };
    super::check_shape(name, bias, &weights.data.extents[..2], "a value for each row of each group's weights")?;
    View::vectors(name, bias, &FLOAT_TYPES).map(Some)
}

pub(super) fn check_ranks(a: &Operand, b: &Operand, d: &Tensor, ranks: [usize; 3]) -> Result<()> {
    let tensors = [("a.data", &a.data), ("b.data", &b.data), ("d", d)];
    tensors.into_iter().zip(ranks).try_for_each(|((name, tensor), rank)| check_rank(name, tensor, rank))
}

pub(super) fn check_group_count(name: &str, count: i64) -> Result<u32> {
    match u32::try_from(count) {
        Ok(count @ ..=MAX_GROUPS) => Ok(count),
        _ => Err(unsupported!("{name} has {count} groups, but the most supported is {MAX_GROUPS}")),
    }
}

fn signal_view(tensor: &Tensor, counters: i64) -> Result<View> {
    let view = View::vectors("signal", tensor, &[DType::I32])?;
    if tensor.rank != 1 || view.extents[2] < counters || !view.is_packed() {
        return Err(invalid!(
            "signal has shape {:?} and strides {:?}, but must be {counters} or more counters side by side",
            tensor.shape(),
            tensor.strides()
        ));
    }
    Ok(view)
}

pub(super) fn integers(name: &'static str, tensor: &Tensor, length: u32, meaning: &str) -> Result<View> {
    if tensor.shape() != [length.into()] {
        return Err(invalid!("{name} has shape {:?}, but must hold {meaning}: [{length}]", tensor.shape()));
    }
    View::vectors(name, tensor, &INDEX_TYPES)
}
