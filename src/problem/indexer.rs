//! The canonical form of the indexer's operations. Keys that are not paged are the one page of one request.

use super::gemm::FLOAT_TYPES;
use super::layout::tma_obstacle;
use super::{INDEX_TYPES, IndexerLogits, IndexerSchedule, PagedIndexerLogits, Problem, View, check_shape, overlap};
use crate::types::{DType, Result, Tensor, invalid, unsupported};

const MAX_HEADS: i64 = 64;
const HEAD_SIZES: [i64; 3] = [32, 64, 128];
const PAGE_GRAIN: i64 = 16;
const MAX_KEYS: i64 = 1 << 30;
const MAX_PARTS: i64 = 1 << 16;

/// Views have the requests for batches and their queries for rows, except for keys and scales, whose batches are pages.
pub(crate) struct IndexerProblem {
    /// Its columns are the heads' first elements.
    pub queries: View,
    /// The bytes that the queries span.
    query_bytes: View,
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

impl IndexerProblem {
    pub fn new(args: &IndexerLogits) -> Result<Self> {
        let (&[rows, heads, size], &[keys, _], &[_, width]) =
            (args.queries.shape(), args.keys.shape(), args.logits.shape())
        else {
            return Err(wrong_ranks(&args.queries, &args.keys, &args.logits, "[S, H, D], [keys, D] and [S, width]"));
        };
        check_shape("keys", &args.keys, &[keys, size], "[keys, D]")?;
        check_shape("key_scales", &args.key_scales, &[keys], "[keys]")?;
        check_shape("weights", &args.weights, &[rows, heads], "[S, H]")?;
        check_shape("logits", &args.logits, &[rows, width], "[S, width]")?;
        let edges =
            |name, tensor| super::shaped(name, tensor, &INDEX_TYPES, &[rows], "[S]").map(|view| view.transposed());
        let problem = Self::of_tensors(
            [&args.queries, &args.keys, &args.key_scales, &args.weights, &args.logits],
            edges("ends", &args.ends)?,
        )?;
        let starts = args.starts.as_ref().map(|starts| edges("starts", starts)).transpose()?;
        Ok(Self { starts, compressed: args.compressed, fill: args.fill, ..problem })
    }

    pub fn paged(args: &PagedIndexerLogits) -> Result<Self> {
        let (&[requests, rows, heads, size], &[pages, page_size, _], &[_, _, width]) =
            (args.queries.shape(), args.keys.shape(), args.logits.shape())
        else {
            return Err(wrong_ranks(
                &args.queries,
                &args.keys,
                &args.logits,
                "[B, T, H, D], [pages, P, D] and [B, T, width]",
            ));
        };
        let table_columns = args.page_table.shape[args.page_table.rank - 1];
        check_shape("keys", &args.keys, &[pages, page_size, size], "[pages, P, D]")?;
        check_shape("key_scales", &args.key_scales, &[pages, page_size], "[pages, P]")?;
        check_shape("weights", &args.weights, &[requests, rows, heads], "[B, T, H]")?;
        check_shape("lengths", &args.lengths, &[requests, rows], "[B, T]")?;
        check_shape("page_table", &args.page_table, &[requests, table_columns], "[B, pages of a request]")?;
        check_shape("logits", &args.logits, &[requests, rows, width], "[B, T, width]")?;
        if page_size <= 0 || page_size % PAGE_GRAIN != 0 {
            return Err(unsupported!("a page has {page_size} keys, but must have a multiple of {PAGE_GRAIN}"));
        }
        let ends = View::vectors("lengths", &args.lengths, &INDEX_TYPES)?.transposed();
        let problem =
            Self::of_tensors([&args.queries, &args.keys, &args.key_scales, &args.weights, &args.logits], ends)?;
        let pages = Some(View::vectors("page_table", &args.page_table, &INDEX_TYPES)?);
        Ok(Self { pages, schedule: args.schedule.as_ref().map(schedule_view).transpose()?, fill: args.fill, ..problem })
    }

    fn of_tensors([queries, keys, key_scales, weights, logits]: [&Tensor; 5], ends: View) -> Result<Self> {
        let heads_view = View::matrices("queries", &Tensor { rank: queries.rank - 1, ..*queries }, &[DType::E4M3])?;
        let (heads, size, step) =
            (heads_view.extents[2], queries.shape[queries.rank - 1], queries.strides[queries.rank - 1]);
        if heads > MAX_HEADS || !HEAD_SIZES.contains(&size) {
            return Err(unsupported!(
                "queries has {heads} heads of {size}, but up to {MAX_HEADS} heads of one of {HEAD_SIZES:?} are supported"
            ));
        }
        if step != 1 && !heads_view.is_empty() {
            return Err(unsupported!("queries has strides {:?}, but each head must be contiguous", queries.strides()));
        }
        let span = heads_view.span();
        let length = if heads_view.is_empty() { 0 } else { (span.end - span.start) as i64 + size - 1 };
        let logits = View::matrices("logits", logits, &FLOAT_TYPES)?;
        overlap::check_distinct_elements(&logits)?;
        Ok(Self {
            queries: heads_view,
            query_bytes: View::bytes("queries", if queries.address == 0 { 0 } else { span.start as usize }, length),
            keys: View::matrices("keys", keys, &[DType::E4M3])?,
            key_scales: View::vectors("key_scales", key_scales, &[DType::F32])?,
            weights: View::matrices("weights", weights, &FLOAT_TYPES)?,
            starts: None,
            ends,
            pages: None,
            schedule: None,
            logits,
            compressed: false,
            fill: false,
        })
    }

    /// The most that one request can see.
    pub fn key_capacity(&self) -> i64 {
        let pages = self.pages.map_or(1, |table| table.extents[2]);
        if self.keys.is_empty() { 0 } else { (pages * self.keys.extents[1]).min(MAX_KEYS) }
    }

    /// A GPU has only the one kernel, which copies 16 bytes at a time.
    pub fn check_alignment(&self) -> Result<()> {
        let steps_on = |view: &View| view.extents[0] == 1 || view.strides[0] > 0;
        let bad_keys = [&self.keys, &self.key_scales]
            .into_iter()
            .find(|view| !view.is_empty() && (tma_obstacle('k', view).is_some() || !steps_on(view)));
        let bad_queries =
            (!self.queries.rows_are_aligned(16) || self.queries.strides[2] % 16 != 0).then_some(&self.queries);
        match bad_keys.or(bad_queries) {
            None => Ok(()),
            Some(View { name, address, strides, .. }) => Err(unsupported!(
                "{name} is at {address:#x} with byte strides {strides:?}, but a GPU needs its last axis contiguous, \
                 and its address and other strides positive multiples of 16"
            )),
        }
    }
}

impl Problem for IndexerProblem {
    fn is_empty(&self) -> bool {
        self.logits.is_empty()
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.logits)
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        let always = [&self.query_bytes, &self.keys, &self.key_scales, &self.weights, &self.ends];
        always.into_iter().chain(&self.starts).chain(&self.pages).chain(&self.schedule)
    }
}

pub(crate) struct ScheduleProblem {
    pub lengths: View,
    pub schedule: View,
}

impl ScheduleProblem {
    pub fn new(args: &IndexerSchedule) -> Result<Self> {
        if args.lengths.rank != 2 {
            return Err(invalid!("lengths has shape {:?}, but must be [B, T]", args.lengths.shape()));
        }
        let schedule = schedule_view(&args.schedule)?;
        overlap::check_distinct_elements(&schedule)?;
        Ok(Self { lengths: View::vectors("lengths", &args.lengths, &INDEX_TYPES)?.transposed(), schedule })
    }
}

impl Problem for ScheduleProblem {
    fn is_empty(&self) -> bool {
        false
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.schedule)
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.lengths)
    }
}

fn schedule_view(tensor: &Tensor) -> Result<View> {
    match tensor.shape() {
        [cuts, 2] if (2..=MAX_PARTS + 1).contains(cuts) => View::matrices("schedule", tensor, &[DType::I32]),
        shape => Err(invalid!("schedule has shape {shape:?}, but must be [parts + 1, 2], for 1 to {MAX_PARTS} parts")),
    }
}

fn wrong_ranks(queries: &Tensor, keys: &Tensor, logits: &Tensor, wanted: &str) -> crate::types::Error {
    let [queries, keys, logits] = [queries, keys, logits].map(Tensor::shape);
    invalid!("queries has shape {queries:?}, keys {keys:?} and logits {logits:?}, but they must be {wanted}")
}
