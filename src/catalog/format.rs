/// What a product's kernel takes: kernels/format/operands.cuh.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    /// E4M3, with a scale for each `block_k` elements of a token, and of `weight_rows` rows of weights.
    Scaled { weight_rows: u32, block_k: u32 },
    /// BF16 or FP16.
    Halves,
}

pub const BLOCKS_128: Format = Format::Scaled { weight_rows: 128, block_k: 128 };
pub const ROWS_128: Format = Format::Scaled { weight_rows: 1, block_k: 128 };
pub const BLOCKS_32: Format = Format::Scaled { weight_rows: 32, block_k: 32 };
pub const ROWS_32: Format = Format::Scaled { weight_rows: 1, block_k: 32 };

impl Format {
    pub fn element_bytes(self) -> u32 {
        if self == Self::Halves { 2 } else { 1 }
    }

    /// The scales of one row in a K block.
    pub fn parts(self) -> u32 {
        if let Self::Scaled { block_k, .. } = self { 128 / block_k } else { 0 }
    }

    pub fn weight_rows(self) -> u32 {
        if let Self::Scaled { weight_rows, .. } = self { weight_rows } else { 128 }
    }

    /// The end of a kernel's name.
    pub fn suffix(self) -> String {
        match self {
            BLOCKS_128 => String::new(),
            Self::Scaled { weight_rows, block_k } => format!("_scales{weight_rows}x{block_k}"),
            Self::Halves => "_16bit".to_owned(),
        }
    }
}
