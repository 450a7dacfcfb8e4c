//! The parameters of the indexer's kernels.

use zerocopy::{Immutable, IntoBytes};

use super::view::{Divisor, View};
use super::{Address, Gap, Int};

/// Keys are multiplied a slab at a time.
pub const SLAB_KEYS: Int = 64;
/// A schedule cuts between segments.
pub const SEGMENT_KEYS: Int = 256;
/// Of all the queries that a portable kernel takes at once: in E4M3, and widened from MX formats.
pub const PORTABLE_HEADS: Int = 256;
pub const MX_HEADS: Int = 128;
/// The flags that each fold of FP4 writes.
pub const FOLD_FLAGS: Int = 1024;

/// A view's batches are the requests, and its rows their queries. Keys that are not paged are one long page.
///
/// A unit is as many queries of one request as a block takes at once. Work is numbered by item and then by part: an item
/// is a unit, or with a schedule what lies between two of its cuts, and each part takes an equal share of the keys.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Indexer {
    /// Its columns are the heads.
    pub queries: View,
    pub weights: View,
    pub starts: View,
    pub ends: View,
    pub logits: View,
    pub pages: View,
    pub schedule: View,
    /// Only with MX formats.
    pub query_scales: View,
    pub key_policy: u32,
    pub _gap: Gap,
    /// From one slab of a warpgroup to its next.
    pub logit_step: i64,
    pub requests: Int,
    pub rows: Int,
    pub heads: Int,
    pub head_bytes: Int,
    /// Of the logits.
    pub width: Int,
    /// That a request can have.
    pub keys: Int,
    pub compressed: Int,
    pub fill: Int,
    /// Each warpgroup has queries of its own, and not slabs of its own.
    pub shares_keys: Int,
    pub unit_rows: Int,
    pub items: Int,
    /// To pull into L2 before the prior kernel has ended.
    pub early_slabs: Int,
    /// In one TMA load: 16, 32 or 64.
    pub box_keys: Int,
    pub units_in_request: Divisor,
    pub parts: Divisor,
    pub page_size: Divisor,
}

/// For the portable kernel, which has no tensor maps. The keys' batches are the pages.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct PortableIndexer {
    pub indexer: Indexer,
    pub keys: View,
    pub scales: View,
    /// Absent, or each query's list. A unit is then one query, and tasks count columns in place of keys.
    pub blocks: View,
    /// Null, or the flags of two folds. If none is set, there is nothing to do.
    pub only_if: Address,
    pub pages: u32,
    pub listed: Int,
    pub block_shift: Int,
    pub blocks_follow_start: Int,
}

/// The views' rows are queries or keys, and their columns heads. `work` counts blocks of 32 codes.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct FoldFp4 {
    pub codes: View,
    pub scales: View,
    /// Absent for ones.
    pub factors: View,
    pub folded: View,
    /// Of each factor and its head's common scale.
    pub products: View,
    pub flags: Address,
    pub work: u32,
    pub blocks_in_head: Divisor,
    pub heads: Divisor,
    pub _gap: Gap,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct IndexerCuts {
    pub lengths: View,
    pub schedule: View,
    pub requests: Int,
    pub rows: Int,
    pub parts: Int,
    pub _gap: Gap,
}
