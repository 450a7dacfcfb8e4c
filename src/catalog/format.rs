/// What a product's kernel takes: kernels/formats/operands.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// E4M3, with a scale for each `block_k` elements of a token, and of `weight_rows` rows of weights.
    Scaled { weight_rows: u32, block_k: u32 },
    /// E2M1 weights with a scale for each 32, and E4M3 tokens with one for each `block_k`.
    Fp4 { block_k: u32 },
    /// BF16 or FP16.
    SixteenBit,
    /// Weights in GGUF's blocks of 32, and BF16 tokens.
    Gguf(GgufBlocks),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum GgufBlocks {
    Q8,
    Mxfp4,
}

impl GgufBlocks {
    pub const VALUES: u32 = 32;

    /// Of one block, with its scale.
    pub const fn bytes(self) -> u32 {
        match self {
            Self::Q8 => 34,
            Self::Mxfp4 => 17,
        }
    }
}

pub const BLOCKS_128: Format = Format::Scaled { weight_rows: 128, block_k: 128 };
pub const ROWS_128: Format = Format::Scaled { weight_rows: 1, block_k: 128 };
pub const BLOCKS_32: Format = Format::Scaled { weight_rows: 32, block_k: 32 };
pub const ROWS_32: Format = Format::Scaled { weight_rows: 1, block_k: 32 };
pub const FP4_128: Format = Format::Fp4 { block_k: 128 };
pub const FP4_32: Format = Format::Fp4 { block_k: 32 };
pub const GGUF_Q8: Format = Format::Gguf(GgufBlocks::Q8);
pub const GGUF_FP4: Format = Format::Gguf(GgufBlocks::Mxfp4);

impl Format {
    pub fn is_gguf(self) -> bool {
        matches!(self, Self::Gguf(_))
    }

    pub fn is_fp4(self) -> bool {
        matches!(self, Self::Fp4 { .. })
    }

    /// A K block is 128 bytes of each row of weights, and this many times as much of each token.
    pub fn token_blocks(self) -> u32 {
        1 + u32::from(self.is_fp4())
    }

    /// Of the tokens.
    pub fn element_bytes(self) -> u32 {
        if self == Self::SixteenBit || self.is_gguf() { 2 } else { 1 }
    }

    /// The scales of one token in a K block.
    pub fn parts(self) -> u32 {
        if let Self::Scaled { block_k, .. } | Self::Fp4 { block_k } = self {
            128 * self.token_blocks() / block_k
        } else {
            0
        }
    }

    pub fn weight_rows(self) -> u32 {
        match self {
            Self::Scaled { weight_rows, .. } => weight_rows,
            Self::Fp4 { .. } | Self::Gguf(_) => 1,
            Self::SixteenBit => 128,
        }
    }

    /// The end of a kernel's name.
    pub fn suffix(self) -> String {
        match self {
            BLOCKS_128 => String::new(),
            Self::Scaled { weight_rows, block_k } => format!("_scales{weight_rows}x{block_k}"),
            FP4_128 => "_fp4".to_owned(),
            Self::Fp4 { block_k } => format!("_fp4x{block_k}"),
            Self::SixteenBit => "_16bit".to_owned(),
            GGUF_Q8 => "_ggufq8".to_owned(),
            GGUF_FP4 => "_gguffp4".to_owned(),
        }
    }
}
