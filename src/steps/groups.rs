//! A layout on the device, which says what rows, or what part of K, belong to each group.

use super::view::View;
use crate::spec::params::groups::{self as params, GroupKind, Listing, Padding, ScaleLayout};
use crate::spec::params::view::Divisor;
use crate::types::DType;

/// Every block reads a whole layout, so its length must stay small beside the work.
pub(crate) const MAX_GROUPS: u32 = 16_384;
/// The longest list that a layout can be: what one warp reads at once.
pub(crate) const MOST_LISTED: i64 = 32;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Groups {
    pub kind: GroupKind,
    /// One row of integers.
    pub layout: View,
    pub count: u32,
    pub alignment: u32,
    pub padding: Padding,
    /// Only a GPU reads lists.
    pub listing: Listing,
}

/// Of E4M3 groups along K.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct GroupScales {
    pub layout: ScaleLayout,
    pub columns: u32,
}

impl Groups {
    pub fn new(kind: GroupKind, layout: View, count: u32) -> Self {
        Self { kind, layout, count, alignment: 1, padding: Padding::Kept, listing: Listing::Unlisted }
    }

    pub fn param(&self) -> params::Groups {
        let length = self.layout.sizes()[2];
        params::Groups {
            layout: self.layout.address,
            stride: self.layout.strides[2],
            kind: self.kind,
            count: self.count,
            zero_padding: self.padding,
            alignment: Divisor::new(self.alignment),
            listing: self.listing,
            listed: match self.listing {
                Listing::Unlisted => 0,
                Listing::Segments => length / 4,
                Listing::Choices => length,
            },
            written_early: 0,
            is_long: (self.layout.dtype == DType::I64).into(),
        }
    }
}

pub(crate) fn along_k(groups: Option<&Groups>, k: u32, scales: GroupScales) -> params::KGroups {
    let groups = groups.map(Groups::param).unwrap_or_default();
    params::KGroups { groups, k, scale_columns: scales.columns, scale_layout: scales.layout, _gap: 0 }
}
