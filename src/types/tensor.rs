use crate::spec::formats::DType;

pub(crate) const MAX_RANK: usize = 4;

/// Describes memory that the caller owns. Extents and strides count elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tensor {
    pub(crate) address: usize,
    pub(crate) dtype: DType,
    pub(crate) rank: usize,
    pub(crate) shape: [i64; MAX_RANK],
    pub(crate) strides: [i64; MAX_RANK],
}

/// A tensor of `I32` or `I64`: ids, offsets, counts and the like.
pub type Indices = Tensor;

impl Tensor {
    /// A tensor with any strides. `data` is a device pointer for a CUDA context.
    pub fn strided<T, const RANK: usize>(
        data: *const T,
        dtype: DType,
        shape: [i64; RANK],
        strides: [i64; RANK],
    ) -> Self {
        const { assert!(RANK >= 1 && RANK <= MAX_RANK) };
        let padded = |values: [i64; RANK]| std::array::from_fn(|axis| values.get(axis).copied().unwrap_or(0));
        Self { address: data.expose_provenance(), dtype, rank: RANK, shape: padded(shape), strides: padded(strides) }
    }

    /// A row-major tensor without gaps.
    pub fn packed<T, const RANK: usize>(data: *const T, dtype: DType, shape: [i64; RANK]) -> Self {
        let stride = |axis: usize| shape[axis + 1..].iter().fold(1i64, |size, &extent| size.saturating_mul(extent));
        Self::strided(data, dtype, shape, std::array::from_fn(stride))
    }

    /// The extents.
    pub fn shape(&self) -> &[i64] {
        &self.shape[..self.rank]
    }

    /// The strides.
    pub fn strides(&self) -> &[i64] {
        &self.strides[..self.rank]
    }
}

/// How an operand's data lies in memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Packing {
    /// Where the strides say.
    Plain,
    /// For groups along K: a group that starts at column k is a row-major matrix of its own, `rows * k` elements in.
    ByGroups,
    /// E2M1 as [`Context::repack_fp4`](crate::Context::repack_fp4) writes it, in version 1 of that format.
    Fp4V1,
    /// As `Plain`, and says to a product grouped along K that the scales' blocks are counted from column 0.
    ScalesOnGrid,
    /// As `Plain`, and says to a product grouped along K that each group starts a column of scales.
    ScalesByGroups,
}

/// An input of a product: a value is its element of `data` times its block's element of `scales`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Operand {
    /// `[rows, K]`, after an optional batch axis.
    pub data: Tensor,
    /// One for each block; none for 16-bit data and GGUF.
    pub scales: Option<Tensor>,
    /// Rows in a block; 0 for the default, which is `block_k` for an E4M3 B and otherwise 1.
    pub block_rows: u32,
    /// Columns in a block; 0 for the default, 128, or 32 for E2M1.
    pub block_k: u32,
    /// Of `data`.
    pub packing: Packing,
}

impl Operand {
    /// A scaled operand with the default block size.
    pub fn new(data: Tensor, scales: Tensor) -> Self {
        Self { scales: Some(scales), ..Self::unscaled(data) }
    }

    /// A BF16 or FP16 operand, or GGUF weights, which hold their own scales.
    pub fn unscaled(data: Tensor) -> Self {
        Self { data, scales: None, block_rows: 0, block_k: 0, packing: Packing::Plain }
    }
}
