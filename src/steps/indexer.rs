//! The indexer's steps. Keys that are not paged are the one page of one request.

use super::view::View;

const MAX_KEYS: i64 = 1 << 30;

/// Views have the requests for batches and their queries for rows, except for keys and scales, whose batches are pages.
pub(crate) struct Logits {
    /// Its columns are the heads' first elements.
    pub queries: View,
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
}

impl Logits {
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
