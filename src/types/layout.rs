//! How groups and heads lie in their tensors.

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

/// The columns of one head of the output: `left` from the product, `gap` that are not written, and `right` more.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(missing_docs, reason = "described above")]
pub struct HeadSplit {
    pub left: u32,
    pub gap: u32,
    pub right: u32,
}
