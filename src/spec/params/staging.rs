//! The parameters of the kernels that run before or after a product, on its workspace.

use zerocopy::{Immutable, IntoBytes};

use super::groups::KGroups;
use super::product::Epilogue;
use super::view::{Divisor, View};
use super::{Address, Gap, Int};

/// Its tiles of 128 x 128 are numbered by batch, K block and row, and dealt to `blocks` blocks.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct RestagedOperand {
    pub from: View,
    pub to: View,
    pub rows: Int,
    /// Each group is a row-major matrix of its own.
    pub by_groups: Int,
    pub work: u32,
    pub blocks: u32,
    pub row_tiles: Divisor,
    pub _gap: Gap,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Restage {
    pub a: RestagedOperand,
    pub b: RestagedOperand,
    /// Null, or room for the InputMaps of each group.
    pub group_maps: Address,
    /// Two words for each group: its first column of scales, and how many it has.
    pub runs: Address,
    pub along_k: KGroups,
    pub k_blocks: Divisor,
    pub _gap: Gap,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct PartialSums {
    pub epilogue: Epilogue,
    pub partials: View,
    pub parts: Int,
    pub n: Int,
    pub quads: u32,
    pub quads_in_row: Divisor,
}
