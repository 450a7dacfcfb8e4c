//! Which rows belong to which matrix of B, or which part of K to which matrix of D.

use zerocopy::{Immutable, IntoBytes};

use super::view::Divisor;
use super::{Address, Gap, Int, ZeroIfDense};

#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Immutable, IntoBytes)]
pub enum GroupKind {
    #[default]
    Ungrouped,
    RowIds,
    Ends,
    Offsets,
    Counts,
    Sizes,
}

/// In place of its kind, a layout may be a short list: of segments, each as four words with a group, a first row and
/// rows; or of one token's choices, as ids, each of which has a row.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Listing {
    #[default]
    Unlisted,
    Segments,
    Choices,
}

/// Which dead rows are zeroed: none, those that share an aligned block with a live one, or with ids all of them.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
pub enum Padding {
    #[default]
    Kept,
    Zeroed,
    AllZeroed,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Groups {
    pub layout: Address,
    pub stride: i64,
    pub kind: ZeroIfDense<GroupKind>,
    pub count: Int,
    pub zero_padding: ZeroIfDense<Padding>,
    pub alignment: Divisor,
    pub listing: Listing,
    /// The length of such a list, up to 32.
    pub listed: Int,
    /// The kernel that wrote it has ended before this one starts.
    pub written_early: Int,
    /// Its integers have 64 bits.
    pub is_long: Int,
}

/// Whether each group along K starts a column of scales of its own, or the scales' blocks are counted from column 0.
/// Scales whose shape fits both are on the grid if the groups would run out of columns; otherwise the two must agree.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
pub enum ScaleLayout {
    #[default]
    ByGroups,
    OnGrid,
    Either,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct KGroups {
    pub groups: Groups,
    pub k: Int,
    pub scale_columns: Int,
    pub scale_layout: ScaleLayout,
    pub _gap: Gap,
}
