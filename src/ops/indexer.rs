//! The indexer's logits, and their schedule.

use super::checks::{check_shape, shaped};
use super::declare::operation;
use super::steps::{Operation, Steps};
use crate::abi::Reserved;
use crate::steps::Work;
use crate::steps::indexer::{CutRequests, KeyLists, Logits};
use crate::steps::view::{FLOAT_TYPES, INDEX_TYPES, View};
use crate::types::{DType, Indices, Result, Tensor, invalid, unsupported};

const MAX_HEADS: i64 = 64;
const HEAD_SIZES: [i64; 3] = [32, 64, 128];
const PAGE_GRAIN: i64 = 16;
const MAX_BLOCK_SIZE: u32 = 1024;
const MAX_LISTED: i64 = 1 << 20;
const MAX_PARTS: i64 = 1 << 16;

operation! {
    /// logits[i][j] = key_scales[j] * the sum over h of weights[i][h] * max(0, queries[i][h] . keys[j]), for the
    /// keys of query i's window. Windows are cut to the keys and to the width, and keys outside them may hold any
    /// bits. On a GPU, queries, keys and key_scales need a contiguous last axis, and addresses and other strides
    /// that are multiples of 16 bytes.
    ///
    /// With `query_scales`, the operands are MXFP8 or MXFP4, and every scale applies inside the dot product. Hopper is
    /// quicker at many MXFP4 queries if it gets the workspace that fg_indexer_logits_query asks for.
    IndexerLogits, first_size = 640 {
        /// `[S, H, D]`, FG_E4M3, with H up to 64 and D 32, 64 or 128. With `query_scales` it may be FG_E2M1, with D 64 or 128.
        pub queries: Tensor,
        /// `[keys, D]`, of the same type.
        pub keys: Tensor,
        /// `[keys]`, FG_F32; or with `query_scales`, FG_UE8M0X4.
        pub key_scales: Tensor,
        /// `[S, H]`, FG_F32, FG_BF16 or FG_F16.
        pub weights: Tensor,
        /// Optional: `[S]`, FG_I32 or FG_I64, the first key of each query's window. The default is 0.
        pub starts: Option<Indices> = None,
        /// `[S]`, FG_I32 or FG_I64: the key after each window.
        pub ends: Indices,
        /// The output: `[S, width]`, FG_F32, FG_BF16 or FG_F16.
        pub logits: Tensor => Output,
        /// If set, key j goes in column j - starts[i], and not in column j.
        pub compressed: bool = false,
        /// If set, columns outside the window get -infinity. Otherwise they are not written.
        pub fill: bool = false,
        /// Optional: `[S, H]`, FG_UE8M0X4. A head's word has a scale for each 32 of its values.
        pub query_scales: Option<Tensor> = None,
        /// Optional: `[S, W]`, FG_I32 or FG_I64, for a sparse indexer. If a query's entry j is b, its column j * B + o is for
        /// key b * B + o, and gets -infinity if that is outside the window. Only the first (end - start) / B entries count,
        /// rounded up, and later columns are as those outside a window. It excludes `compressed`.
        pub blocks: Option<Indices> = None,
        /// B, with `blocks`: a power of two, up to 1024.
        pub block_size: u32 = 0,
        /// If set, those keys lie further on by starts[i] % B.
        pub blocks_follow_start: bool = false,
    }
}

operation! {
    /// As fg_indexer_logits, where key j of request b is in slot j % P of page page_table[b][j / P].
    PagedIndexerLogits, first_size = 720 {
        /// `[B, T, H, D]`: T queries for each request.
        pub queries: Tensor,
        /// `[pages, P, D]`, with P a multiple of 16.
        pub keys: Tensor,
        /// `[pages, P]`. They may lie between the pages of `keys`.
        pub key_scales: Tensor,
        /// `[B, T, H]`.
        pub weights: Tensor,
        /// `[B, T]`, FG_I32 or FG_I64: each query sees the keys before this one.
        pub lengths: Indices,
        /// `[B, pages of a request]`, FG_I32 or FG_I64. A page that does not exist gives logits of 0.
        pub page_table: Indices,
        /// Optional, from fg_indexer_schedule. It balances requests of different lengths; whatever it holds, the
        /// logits are the same.
        pub schedule: Option<Indices> = None,
        /// The output: `[B, T, width]`.
        pub logits: Tensor => Output,
        /// As for fg_indexer_logits.
        pub fill: bool = false,
        pub(crate) reserved: Reserved = Reserved,
        /// Optional: `[B, T, H]`, as for fg_indexer_logits.
        pub query_scales: Option<Tensor> = None,
        /// Optional: `[B, T, W]`, as for fg_indexer_logits. It excludes `schedule`.
        pub blocks: Option<Indices> = None,
        /// As for fg_indexer_logits.
        pub block_size: u32 = 0,
        pub(crate) also_reserved: Reserved = Reserved,
    }
}

operation! {
    /// Cuts each request's longest length into segments of 256 keys, and shares them out evenly. Row i of the
    /// schedule is the request and the segment at which part i starts, and the last row is (B, 0). One schedule
    /// serves all layers.
    IndexerSchedule, first_size = 232 {
        /// `[B, T]`, FG_I32 or FG_I64.
        pub lengths: Indices,
        /// The output: `[parts + 1, 2]`, FG_I32. Take a part for each SM.
        pub schedule: Indices => Output,
    }
}

impl Operation for IndexerLogits<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let (&[rows, heads, size], &[keys, _], &[_, width]) =
            (self.queries.shape(), self.keys.shape(), self.logits.shape())
        else {
            return Err(wrong_ranks(&self.queries, &self.keys, &self.logits, "[S, H, D], [keys, D] and [S, width]"));
        };
        check_shape("keys", &self.keys, &[keys, size], "[keys, D]")?;
        check_shape("key_scales", &self.key_scales, &[keys], "[keys]")?;
        check_shape("weights", &self.weights, &[rows, heads], "[S, H]")?;
        check_shape("logits", &self.logits, &[rows, width], "[S, width]")?;
        let edges = |name, tensor| shaped(name, tensor, INDEX_TYPES, &[rows], "[S]").map(|view| view.transposed());
        let logits = of_tensors(
            [&self.queries, &self.keys, &self.key_scales, &self.weights, &self.logits],
            self.query_scales,
            edges("ends", &self.ends)?,
        )?;
        let starts = self.starts.as_ref().map(|starts| edges("starts", starts)).transpose()?;
        let lists = key_lists(self.blocks, self.block_size, &[rows], self.compressed.then_some("compressed"))?;
        if self.blocks_follow_start && lists.is_none() {
            return Err(invalid!("blocks_follow_start is set, but blocks is absent"));
        }
        let lists = lists.map(|lists| KeyLists { follow_start: self.blocks_follow_start, ..lists });
        steps.unpaged_logits(Logits { starts, compressed: self.compressed, fill: self.fill, lists, ..logits })
    }
}

impl Operation for PagedIndexerLogits<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let (&[requests, rows, heads, size], &[pages, page_size, _], &[_, _, width]) =
            (self.queries.shape(), self.keys.shape(), self.logits.shape())
        else {
            return Err(wrong_ranks(
                &self.queries,
                &self.keys,
                &self.logits,
                "[B, T, H, D], [pages, P, D] and [B, T, width]",
            ));
        };
        let table_columns = self.page_table.shape[self.page_table.rank - 1];
        check_shape("keys", &self.keys, &[pages, page_size, size], "[pages, P, D]")?;
        check_shape("key_scales", &self.key_scales, &[pages, page_size], "[pages, P]")?;
        check_shape("weights", &self.weights, &[requests, rows, heads], "[B, T, H]")?;
        check_shape("lengths", &self.lengths, &[requests, rows], "[B, T]")?;
        check_shape("page_table", &self.page_table, &[requests, table_columns], "[B, pages of a request]")?;
        check_shape("logits", &self.logits, &[requests, rows, width], "[B, T, width]")?;
        if page_size <= 0 || page_size % PAGE_GRAIN != 0 {
            return Err(unsupported!("a page has {page_size} keys, but must have a multiple of {PAGE_GRAIN}"));
        }
        let ends = View::vectors("lengths", &self.lengths, INDEX_TYPES)?.transposed();
        let logits = of_tensors(
            [&self.queries, &self.keys, &self.key_scales, &self.weights, &self.logits],
            self.query_scales,
            ends,
        )?;
        let pages = Some(View::vectors("page_table", &self.page_table, INDEX_TYPES)?);
        let schedule = self.schedule.as_ref().map(schedule_view).transpose()?;
        let lists = key_lists(self.blocks, self.block_size, &[requests, rows], schedule.map(|_| "schedule"))?;
        steps.push(Work::Logits(Logits { pages, schedule, fill: self.fill, lists, ..logits }))
    }
}

impl Operation for IndexerSchedule<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        if self.lengths.rank != 2 {
            return Err(invalid!("lengths has shape {:?}, but must be [B, T]", self.lengths.shape()));
        }
        let schedule = schedule_view(&self.schedule)?;
        let lengths = View::vectors("lengths", &self.lengths, INDEX_TYPES)?.transposed();
        steps.push(Work::CutRequests(CutRequests { lengths, schedule }))
    }
}

fn of_tensors(
    [queries, keys, key_scales, weights, logits]: [&Tensor; 5],
    query_scales: Option<Tensor>,
    ends: View,
) -> Result<Logits> {
    let (types, scale_type): (&[_], _) = match query_scales {
        Some(_) => (&[DType::E4M3, DType::E2M1], DType::UE8M0X4),
        None => (&[DType::E4M3], DType::F32),
    };
    let heads_view = View::heads("queries", queries, types)?;
    let (heads, size, step) =
        (heads_view.extents[2], queries.shape[queries.rank - 1], queries.strides[queries.rank - 1]);
    let sizes = &HEAD_SIZES[usize::from(queries.dtype == DType::E2M1)..];
    if heads > MAX_HEADS || !sizes.contains(&size) {
        return Err(unsupported!(
            "queries has {heads} heads of {size}, but up to {MAX_HEADS} heads of one of {sizes:?} are supported"
        ));
    }
    if step != 1 && !heads_view.is_empty() {
        return Err(unsupported!("queries has strides {:?}, but each head must be contiguous", queries.strides()));
    }
    let of_queries =
        |scales| shaped("query_scales", &scales, &[DType::UE8M0X4], weights.shape(), "a word for each head");
    Ok(Logits {
        queries: heads_view,
        query_scales: query_scales.map(of_queries).transpose()?,
        keys: View::codes("keys", keys, &[queries.dtype])?,
        key_scales: View::vectors("key_scales", key_scales, &[scale_type])?,
        weights: View::matrices("weights", weights, FLOAT_TYPES)?,
        starts: None,
        ends,
        pages: None,
        schedule: None,
        logits: View::matrices("logits", logits, FLOAT_TYPES)?,
        compressed: false,
        fill: false,
        lists: None,
        only_if: None,
    })
}

/// `excluded` names an argument that is given, and that no list goes with.
fn key_lists(
    blocks: Option<Tensor>,
    block_size: u32,
    queries: &[i64],
    excluded: Option<&str>,
) -> Result<Option<KeyLists>> {
    let Some(blocks) = blocks else {
        return if block_size == 0 {
            Ok(None)
        } else {
            Err(invalid!("block_size is {block_size}, but blocks is absent"))
        };
    };
    if let Some(name) = excluded {
        return Err(invalid!("blocks is given, which excludes {name}"));
    }
    let listed = blocks.shape[blocks.rank - 1];
    if !block_size.is_power_of_two() || block_size > MAX_BLOCK_SIZE || !(1..=MAX_LISTED).contains(&listed) {
        return Err(unsupported!(
            "a list has {listed} blocks of {block_size} keys, but must have 1 to {MAX_LISTED}, of a power of two up to {MAX_BLOCK_SIZE}"
        ));
    }
    let blocks = shaped("blocks", &blocks, INDEX_TYPES, &[queries, &[listed]].concat(), "a list for each query")?;
    Ok(Some(KeyLists { blocks, block_size, follow_start: false }))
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
