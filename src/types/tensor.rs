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
    /// As `Plain`, but each zero point is stored as one less, as in GPTQ's first format.
    Gptq,
    /// U4X8 whose words hold eight rows, in the order 0, 2, 4, 6, 1, 3, 5, 7, as AWQ has them. The data is `[N / 8, K]`.
    Awq,
    /// What [`Context::repack`](crate::Context::repack) makes of `Awq`: plain data, and zero points that keep AWQ's order.
    AwqV1,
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
    /// For weights of U4X8 or U8X4, in that type: `[rows / codes in a word, blocks]`, rounded up. Each word holds those of
    /// neighbouring rows.
    pub zero_points: Option<Tensor>,
    /// For weights, `[1]` or `[rows]` after the optional batch axis: a second factor of each scale, as NVFP4 has.
    pub global_scales: Option<Tensor>,
}

impl Operand {
    /// A side of a block that has all the rows, or all of K.
    pub const WHOLE: u32 = u32::MAX;

    /// A scaled operand with the default block size.
    pub fn new(data: Tensor, scales: Tensor) -> Self {
        Self { scales: Some(scales), ..Self::unscaled(data) }
    }

    /// A BF16 or FP16 operand, or GGUF weights, which hold their own scales.
    pub fn unscaled(data: Tensor) -> Self {
        Self {
            data,
            scales: None,
            block_rows: 0,
            block_k: 0,
            packing: Packing::Plain,
            zero_points: None,
            global_scales: None,
        }
    }

    /// In values, where the data counts words.
    pub(crate) fn shape(&self) -> Vec<i64> {
        let (mut shape, from_last) = (self.data.shape().to_vec(), usize::from(self.packing == Packing::Awq));
        if let Some(extent) = shape.iter_mut().nth_back(from_last) {
            *extent = extent.saturating_mul(self.data.dtype.codes_in_word().unwrap_or(1).into());
        }
        shape
    }
}
