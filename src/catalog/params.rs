//! The launch parameters, as kernels/params.cuh and each folder's arguments.cuh declare and explain them.

macro_rules! mirrored {
    ($(struct $name:ident { $($field:ident: $type:ty),* $(,)? })*) => {
        $(
            #[repr(C)]
            #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
            pub struct $name { $(pub $field: $type),* }
        )*

        /// Each struct with its size and its fields' offsets.
        #[allow(dead_code, reason = "the build script asserts these in the kernels")]
        pub const LAYOUTS: &[(&str, usize, &[(&str, usize)])] = &[$((
            stringify!($name),
            size_of::<$name>(),
            &[$((stringify!($field), std::mem::offset_of!($name, $field))),*],
        )),*];
    };
}

type FloatBits = u32;

mirrored! {
    struct View {
        base: u64, batch_stride: i64, row_stride: i64, column_stride: i64, stride_of_32_rows: i64,
        dtype: u32, row_shift: u32,
    }
    struct Divisor { value: u32, multiplier: u32, shift: u32 }
    struct Tiling {
        m: u32, n: u32, k: u32, k_blocks: u32,
        cluster_rows: u32, cluster_columns: u32, splits: u32, sharing_blocks: u32,
        split_blocks: u32, longer_splits: u32,
        split_reciprocal: u32, work: u32, full_raster_groups: u32, last_column: u32,
        summed_blocks: u32, blocks_in_batch: Divisor,
        per_batch: Divisor, per_raster_group: Divisor, raster_height: Divisor, last_raster_height: Divisor,
        clusters: Divisor,
    }
    struct Groups { layout: u64, stride: i64, kind: u32, count: u32, zero_padding: u32, alignment: Divisor, listing: u32, listed: u32, written_early: u32, is_long: u32 }
    struct Gaps { width: u32, right: u32, period: Divisor }
    struct Epilogue {
        plain: u32, store: u32, signal: u64, gaps: Gaps, vector: u32, adds_early: u32, adds_to_d: u32,
        batch_mask: u32, d: View, c: View, bias: View,
    }
    struct Boxes { rows: u32, short_rows: u32, transposed: u32, batched: u32 }
    struct Pipeline {
        token_policy: u32, weight_policy: u32, output_policy: u32,
        stages: u32, ring_offset: u32, scratch_offset: u32, slab_bytes: u32,
        early_blocks: u32, prefetch_end: u32, prefetches_c: u32, late_trigger: u32,
        a: Boxes, b: Boxes, scale_quads: u32,
    }
    struct Mixed { sources: View, tokens: u32, power_of_two: u32, scale_unit: u32 }
    struct Activation {
        scales: View, row_weights: View, limit: FloatBits, alpha: FloatBits, beta: FloatBits,
        width: u32, scale_block: u32, power_of_two: u32, vector: u32, apart: u32, run: Divisor,
    }
    struct Portable { stage_bytes: u32, token_parts: u32, simple_scales: u32 }
    struct Params {
        pipeline: Pipeline, tiling: Tiling, groups: Groups, a_scales: View, b_scales: View, epilogue: Epilogue,
        k_groups: Groups, group_maps: u64, a: View, b: View, mixed: Mixed, activation: Activation,
        portable: Portable,
    }
    struct Cast {
        values: View, data: View, scales: View, rows: u32, columns: u32,
        block_rows: Divisor, block_columns: Divisor, per_batch: Divisor, per_row: Divisor,
        work: u32, power_of_two: u32, vector: u32, tile_columns: u32, row_threads_log2: u32,
        least_magnitude: FloatBits, scale_by_reciprocal: u32,
    }
    struct KGroups { groups: Groups, k: u32, scale_columns: u32, scale_layout: u32 }
    struct GroupCast { cast: Cast, along_k: KGroups, rows_are_near: u32 }
    struct RestagedOperand { from: View, to: View, rows: u32, by_groups: u32, work: u32, blocks: u32, row_tiles: Divisor }
    struct Restage { a: RestagedOperand, b: RestagedOperand, group_maps: u64, runs: u64, along_k: KGroups, k_blocks: Divisor }
    struct PartialSums { epilogue: Epilogue, partials: View, parts: u32, n: u32, quads: u32, quads_in_row: Divisor }
    struct Prenorm {
        a: View, b: View, d: View, squares: View, m: u32, n: u32, k: u32, split_blocks: u32, longer_splits: u32,
        row_groups: u32, cluster: u32, work: u32, splits: Divisor, column_tiles: Divisor,
    }
    struct Indexer {
        queries: View, weights: View, starts: View, ends: View, logits: View, pages: View, schedule: View,
        key_policy: u32, logit_step: i64, requests: u32, rows: u32, heads: u32, head_bytes: u32, width: u32, keys: u32,
        compressed: u32, fill: u32, shares_keys: u32, unit_rows: u32, items: u32, early_slabs: u32, box_keys: u32,
        units_in_request: Divisor, parts: Divisor, page_size: Divisor,
    }
    struct Route {
        ids: View, expert_map: View, weights: View, offsets: View, sources: View, places: View, row_weights: View,
        segments: u64, choices: u32, experts: u32, maps_ids: u32, mapped_ids: u32, blocks: u32, chunk: u32,
        in_layer: u32, top_k: Divisor, tokens: Cast,
    }
    struct Combine {
        rows: View, places: View, weights: View, output: View,
        row_count: u32, top_k: u32, width: u32, vector: u32, experts: u32, written_early: u32, work: u32, per_token: Divisor,
        row_scales: View, bias: View, ids: View, expert_map: View,
    }
    struct Gather {
        sources: View, data: View, scales: View, data_to: View, scales_to: View,
        rows: u32, tokens: u32, columns: u32, scale_columns: u32, vector: u32,
    }
    struct Activate {
        activation: Activation, sums: View, hidden: View, offsets: View, rows: u32, experts: u32, work: u32,
        per_row: Divisor,
    }
    struct IndexerKeys { data: View, scales: View, pages: u32 }
    struct IndexerCuts { lengths: View, schedule: View, requests: u32, rows: u32, parts: u32 }
}

impl Divisor {
    /// `value` is from 1 to 2^31.
    pub fn new(value: u32) -> Self {
        let shift = value.next_power_of_two().ilog2();
        let multiplier = (((1u64 << shift) - u64::from(value)) << 32) / u64::from(value) + 1;
        Self { value, multiplier: multiplier as u32, shift }
    }
}

/// The values of the kernels' `ElementType`, in order.
#[derive(Clone, Copy)]
pub enum ElementType {
    Fp32,
    Bf16,
    Fp16,
    Ue8m0,
    Ue8m0x4,
    E4m3,
    E2m1,
    Int32,
    Int64,
    RepackedE2m1,
}

/// The values of the kernels' `StoreKind`, in order.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum StoreKind {
    ByQuads,
    Overlapped,
    Staged,
}

/// The upper words of L2 cache hints for TMA.
pub const EVICT_NORMAL: u32 = 0x1000_0000;
pub const EVICT_FIRST: u32 = 0x12F0_0000;
