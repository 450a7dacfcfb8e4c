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
    struct View { base: u64, batch_stride: i64, row_stride: i64, column_stride: i64, dtype: u32, row_shift: u32 }
    struct Tiling {
        batches: u32, m: u32, n: u32, k: u32, k_blocks: u32,
        cluster_rows: u32, cluster_columns: u32, splits: u32,
        grid_rows: u32, grid_columns: u32, band: u32,
    }
    struct Epilogue { plain: u32, tma_store: u32, d: View, c: View, bias: View, vector: u32 }
    struct Staging {
        weight_policy: u64, stages: u32, ring_offset: u32, scratch_offset: u32,
        early_blocks: u32, prefetch_blocks: u32, late_trigger: u32,
    }
    struct Params { tiling: Tiling, staging: Staging, a: View, b: View, a_scales: View, b_scales: View, epilogue: Epilogue }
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
}

/// L2 cache hints for TMA.
pub const EVICT_NORMAL: u64 = 0x1000_0000_0000_0000;
pub const EVICT_FIRST: u64 = 0x12F0_0000_0000_0000;
