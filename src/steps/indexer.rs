//! The indexer's steps. Keys that are not paged are the one page of one request.

use super::view::View;

const MAX_KEYS: i64 = 1 << 30;

/// Views have the requests for batches and their queries for rows, except for keys and scales, whose batches are pages.
#[derive(Clone, Copy)]
pub(crate) struct Logits {
    /// Its columns are the heads' first elements.
    pub queries: View,
    /// With these, both kinds of scales are a word of UE8M0 for each head.
    pub query_scales: Option<View>,
    /// E2M1 is seen as bytes.
    pub keys: View,
    pub key_scales: View,
    pub weights: View,
    pub starts: Option<View>,
    pub ends: View,
    pub pages: Option<View>,
    pub schedule: Option<View>,
    pub logits: View,
    pub compressed: bool,
    pub fill: bool,
    pub lists: Option<KeyLists>,
    /// On a GPU: the flags of two folds. If none is set, the step before has written the logits.
    pub only_if: Option<View>,
}

/// The blocks of keys that each query sees.
#[derive(Clone, Copy)]
pub(crate) struct KeyLists {
    pub blocks: View,
    pub block_size: u32,
    pub follow_start: bool,
}

/// As its parameters, in src/spec/params/indexer.rs.
pub(crate) struct FoldFp4 {
    pub codes: View,
    pub scales: View,
    pub factors: Option<View>,
    pub folded: View,
    pub products: View,
    pub flags: usize,
    pub head_size: u32,
}

impl Logits {
    pub fn head_size(&self) -> u32 {
        self.keys.sizes()[2] * 8 / self.keys.dtype.bits()
    }

    /// The most that one request can see.
    pub fn key_capacity(&self) -> i64 {
        let pages = self.pages.map_or(1, |table| table.extents[2]);
        if self.keys.is_empty() { 0 } else { (pages * self.keys.extents[1]).min(MAX_KEYS) }
    }
}

/// Writes the schedule of paged logits.
pub(crate) struct CutRequests {
    pub lengths: View,
    pub schedule: View,
}
