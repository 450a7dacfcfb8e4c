//! The parameters of the casts.

use zerocopy::{Immutable, IntoBytes};

use super::groups::KGroups;
use super::view::{Divisor, View};
use super::{Address, Gap, Int};

/// Each kernel says what its pieces of work are; they are numbered by batch, row and place in row.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Cast {
    pub values: View,
    pub data: View,
    pub scales: View,
    pub rows: Int,
    pub columns: Int,
    pub block_rows: Divisor,
    pub block_columns: Divisor,
    pub per_batch: Divisor,
    pub per_row: Divisor,
    pub work: u32,
    /// It makes the tokens of the same call's product, which may then ask for its weights meanwhile.
    pub precedes_product: Int,
    pub power_of_two: Int,
    pub vector: Int,
    pub tile_columns: Int,
    pub row_threads_log2: Int,
    /// That a block is taken to have.
    pub least_magnitude: f32,
    pub scale_by_reciprocal: Int,
    /// Neighbouring rows of the values are nearer in memory than neighbouring columns.
    pub rows_are_near: Int,
    pub _gap: Gap,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct GroupCast {
    pub cast: Cast,
    pub along_k: KGroups,
}

/// Of a product's E4M3 output.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct OutputScales {
    pub view: View,
    pub are_tiled: Int,
    pub least_magnitude: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct OutputCast {
    pub cast: Cast,
    pub scales: OutputScales,
    /// Null, or that of the values past the bound.
    pub count: Address,
    pub bound: f32,
    /// Sixteen neighbouring codes are one aligned store.
    pub stores_runs: Int,
}
