//! The launch parameters, as kernels/params.cuh declares and explains them.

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
        split_reciprocal: u32, work: u32, full_bands: u32, last_column: u32,
        per_batch: Divisor, per_band: Divisor, band_height: Divisor, last_band_height: Divisor,
        clusters: Divisor,
    }
    struct Groups { layout: u64, stride: i64, kind: u32, count: u32, zero_padding: u32, alignment: Divisor }
    struct Epilogue { plain: u32, tma_store: u32, d: View, c: View, bias: View, vector: u32 }
    struct Boxes { rows: u32, short_rows: u32, batched: u32 }
    struct Staging {
        token_policy: u64, weight_policy: u64, output_policy: u64,
        stages: u32, ring_offset: u32, scratch_offset: u32,
        early_blocks: u32, prefetch_end: u32, late_trigger: u32,
        a: Boxes, b: Boxes, token_scale_quads: u32,
    }
    struct Params {
        staging: Staging, tiling: Tiling, groups: Groups,
        a: View, b: View, a_scales: View, b_scales: View, epilogue: Epilogue,
    }
    struct Cast {
        values: View, data: View, scales: View, rows: u32, columns: u32,
        block_rows: Divisor, block_columns: Divisor, per_batch: Divisor, per_row: Divisor,
        work: u32, power_of_two: u32, vector: u32, tile_columns: u32, row_threads_log2: u32,
    }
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
}

/// L2 cache hints for TMA.
pub const EVICT_NORMAL: u64 = 0x1000_0000_0000_0000;
pub const EVICT_FIRST: u64 = 0x12F0_0000_0000_0000;
