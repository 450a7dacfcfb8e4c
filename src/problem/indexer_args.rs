//! The arguments of the indexer's operations. A logit is its key's scale times the sum over heads of
//! weight · max(0, query · key).

use crate::types::{Options, Tensor};

/// The logits of S queries, each against a window of the same keys.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct IndexerLogits<'a> {
    /// `[S, H, D]`, E4M3.
    pub queries: Tensor,
    /// `[keys, D]`, E4M3.
    pub keys: Tensor,
    /// `[keys]`, FP32.
    pub key_scales: Tensor,
    /// `[S, H]`.
    pub weights: Tensor,
    /// `[S]`: the first key of each window. Without it they start at 0.
    pub starts: Option<Tensor>,
    /// `[S]`: the key after each window.
    pub ends: Tensor,
    /// `[S, width]`.
    pub logits: Tensor,
    /// Column 0 is the window's first key, and not key 0.
    pub compressed: bool,
    /// Write -∞ outside the windows, where otherwise nothing is written.
    pub fill: bool,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl IndexerLogits<'_> {
    /// With windows from key 0, and default settings.
    pub fn new(
        queries: Tensor,
        keys: Tensor,
        key_scales: Tensor,
        weights: Tensor,
        ends: Tensor,
        logits: Tensor,
    ) -> Self {
        let options = Options::default();
        Self { queries, keys, key_scales, weights, starts: None, ends, logits, compressed: false, fill: false, options }
    }
}

/// The logits of B requests with T queries each, against each request's own pages of keys.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PagedIndexerLogits<'a> {
    /// `[B, T, H, D]`, E4M3.
    pub queries: Tensor,
    /// `[pages, P, D]`, E4M3.
    pub keys: Tensor,
    /// `[pages, P]`, FP32.
    pub key_scales: Tensor,
    /// `[B, T, H]`.
    pub weights: Tensor,
    /// `[B, T]`: the keys that each query sees.
    pub lengths: Tensor,
    /// `[B, pages of a request]`. A page that does not exist reads as zeros.
    pub page_table: Tensor,
    /// From an [`IndexerSchedule`]. It only balances the work.
    pub schedule: Option<Tensor>,
    /// `[B, T, width]`.
    pub logits: Tensor,
    /// Write -∞ past the lengths, where otherwise nothing is written.
    pub fill: bool,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl PagedIndexerLogits<'_> {
    /// Without a schedule, and with default settings.
    pub fn new(
        queries: Tensor,
        keys: Tensor,
        key_scales: Tensor,
        weights: Tensor,
        lengths: Tensor,
        page_table: Tensor,
        logits: Tensor,
    ) -> Self {
        let options = Options::default();
        Self { queries, keys, key_scales, weights, lengths, page_table, schedule: None, logits, fill: false, options }
    }
}

/// Cuts the keys of paged requests into equal parts.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct IndexerSchedule<'a> {
    /// `[B, T]`.
    pub lengths: Tensor,
    /// The output: `[parts + 1, 2]`, with a part for each SM.
    pub schedule: Tensor,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl IndexerSchedule<'_> {
    /// With default options.
    pub fn new(lengths: Tensor, schedule: Tensor) -> Self {
        Self { lengths, schedule, options: Options::default() }
    }
}
