//! The parameters of the thin TF32 product.

use zerocopy::{Immutable, IntoBytes};

use super::Int;
use super::view::{Divisor, View};

/// A cluster's pieces of work are numbered by tile of rows, tile of columns and split. The outputs' batches are the splits.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Prenorm {
    pub a: View,
    pub b: View,
    pub d: View,
    pub squares: View,
    pub m: Int,
    pub n: Int,
    pub k: Int,
    /// Of 64 elements.
    pub split_blocks: Int,
    /// The first so many runs have one block more.
    pub longer_splits: Int,
    /// Of 64 rows in a tile; they share B through L1.
    pub row_groups: Int,
    pub cluster: Int,
    pub work: u32,
    pub splits: Divisor,
    pub column_tiles: Divisor,
}
