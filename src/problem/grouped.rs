//! Products whose rows belong to different matrices of B.

use super::{Gemm, GemmProblem, View};
use crate::types::{DType, Operand, Options, Result, Tensor, invalid, unsupported};

/// Every block reads the whole layout, so its length must stay small beside the work.
const MAX_GROUPS: i64 = 16_384;
const DEFAULT_ALIGNMENT: u32 = 128;
const MAX_ALIGNMENT: u32 = 1 << 16;

/// How a layout tensor says which rows belong to which group.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum RowLayout {
    /// `[M]`: the group of each row. A row whose id is not a group's, such as -1, is dead.
    Ids,
    /// `[G]`: where each group ends. It starts at the end of the one before, rounded up to the alignment.
    Ends,
    /// `[G + 1]`: group g has the rows from `offsets[g]` up to `offsets[g + 1]`.
    Offsets,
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
    /// 32-bit integers on the context's device.
    pub layout: Tensor,
    /// What `layout` holds.
    pub layout_kind: RowLayout,
    /// Of the groups' first rows; 0 for the default, 128. Offsets have none.
    pub alignment: u32,
    /// Zero the dead rows that share an aligned block with a live one.
    pub zero_padding: bool,
    /// A hint: the rows of a typical group, or 0.
    pub expected_rows: u32,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl GroupedGemm<'_> {
    /// With default settings.
    pub fn new(a: Operand, b: Operand, d: Tensor, layout: Tensor, layout_kind: RowLayout) -> Self {
        Self {
            a,
            b,
            d,
            layout,
            layout_kind,
            alignment: 0,
            zero_padding: false,
            expected_rows: 0,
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
    /// `[G]`: 32-bit integers on the context's device. They are clamped to the capacity and to 0.
    pub counts: Tensor,
    /// A hint: a typical count, or 0.
    pub expected_rows: u32,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl MaskedGemm<'_> {
    /// With default settings.
    pub fn new(a: Operand, b: Operand, d: Tensor, counts: Tensor) -> Self {
        Self { a, b, d, counts, expected_rows: 0, options: Options::default() }
    }
}

/// The values of the kernels' `GroupKind`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum GroupKind {
    Ids = 1,
    Ends,
    Offsets,
    Counts,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub kind: GroupKind,
    /// One row of integers.
    pub layout: View,
    pub count: u32,
    pub alignment: u32,
    pub zero_padding: bool,
}

/// What a plan can know of the groups, whose sizes are on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grouping {
    pub groups: u32,
    pub expected_rows: u32,
}

impl GemmProblem {
    pub fn grouped(args: &GroupedGemm) -> Result<Self> {
        let (problem, count) = Self::with_groups_in_b(args.a, args.b, args.d, args.options, 2)?;
        let (m, stated) = (problem.shape.m, if args.alignment == 0 { DEFAULT_ALIGNMENT } else { args.alignment });
        if stated > MAX_ALIGNMENT {
            return Err(unsupported!("alignment is {stated}, but the largest supported is {MAX_ALIGNMENT}"));
        }
        let (kind, alignment, length, meaning) = match args.layout_kind {
            RowLayout::Ids => (GroupKind::Ids, stated, m, "an id for each row"),
            RowLayout::Ends => (GroupKind::Ends, stated, count, "an end for each group"),
            RowLayout::Offsets => (GroupKind::Offsets, 1, count + 1, "one offset more than there are groups"),
        };
        let layout = integers("layout", &args.layout, length, meaning)?;
        let share = m.div_ceil(count.max(1));
        let guess = share.saturating_sub(alignment / 2).max(share / 2);
        let groups = Groups { kind, layout, count, alignment, zero_padding: args.zero_padding };
        Ok(problem.with(groups, if args.expected_rows == 0 { guess } else { args.expected_rows }))
    }

    pub fn masked(args: &MaskedGemm) -> Result<Self> {
        let (problem, count) = Self::with_groups_in_b(args.a, args.b, args.d, args.options, 3)?;
        if let Some(view) = [&problem.a.data, &problem.d].into_iter().find(|view| view.extents[0] != count.into()) {
            return Err(invalid!("{} has {} groups, but b.data has {count}", view.name, view.extents[0]));
        }
        let layout = integers("counts", &args.counts, count, "a count for each group")?;
        let groups = Groups { kind: GroupKind::Counts, layout, count, alignment: 1, zero_padding: false };
        Ok(problem.with(groups, if args.expected_rows == 0 { problem.shape.m / 2 } else { args.expected_rows }))
    }

    fn with_groups_in_b(a: Operand, b: Operand, d: Tensor, options: Options, rank: usize) -> Result<(Self, u32)> {
        for (name, tensor, rank) in [("a.data", &a.data, rank), ("b.data", &b.data, 3), ("d", &d, rank)] {
            if tensor.rank != rank {
                return Err(invalid!("{name} has shape {:?}, but must have {rank} axes", tensor.shape()));
            }
        }
        let problem = Self::with_any_batches_in_b(&Gemm { options, ..Gemm::new(a, b, d) })?;
        match problem.b.data.extents[0] {
            count @ ..=MAX_GROUPS => Ok((problem, count as u32)),
            count => Err(unsupported!("b.data has {count} groups, but the most supported is {MAX_GROUPS}")),
        }
    }

    fn with(mut self, groups: Groups, expected_rows: u32) -> Self {
        self.shape.grouping =
            Some(Grouping { groups: groups.count, expected_rows: expected_rows.min(self.shape.m).max(1) });
        Self { groups: Some(groups), ..self }
    }
}

fn integers(name: &'static str, tensor: &Tensor, length: u32, meaning: &str) -> Result<View> {
    if tensor.shape() != [length.into()] {
        return Err(invalid!("{name} has shape {:?}, but must hold {meaning}: [{length}]", tensor.shape()));
    }
    View::vectors(name, tensor, &[DType::I32])
}
