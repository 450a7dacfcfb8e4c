//! The tables of element types, and of the formats in which a product takes its operands. Validation, sizes, messages,
//! the portable kernels, and the constants of C and Python all follow from these rows.

use std::fmt;

use super::params::view::ElementType::{self, Bf16, E2m1, E4m3, Fp16, Fp32, Int32, Int64, Ue8m0, Ue8m0x4};

macro_rules! table {
    ($(#[$meta:meta])* enum $name:ident: $row:ty { $($(#[doc = $doc:literal])* $variant:ident = $value:expr,)* }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub enum $name { $($(#[doc = $doc])* $variant,)* }

        #[doc(hidden)]
        impl $name {
            pub const ALL: &[Self] = &[$(Self::$variant),*];
            #[allow(dead_code, reason = "for tools/generate")]
            pub const DOCS: &[&[&str]] = &[$(&[$($doc),*]),*];

            pub const fn row(self) -> &'static $row {
                const ROWS: &[$row] = &[$($value),*];
                &ROWS[self as usize]
            }
        }
    };
}

table! {
    /// The type of a tensor's elements.
    #[non_exhaustive]
    enum DType: Element {
        /// IEEE single precision.
        F32 = scalar(1, "F32", 32, Fp32),
        /// bfloat16.
        BF16 = scalar(2, "BF16", 16, Bf16),
        /// IEEE half precision.
        F16 = scalar(3, "F16", 16, Fp16),
        /// 8-bit float with 4 exponent bits, no infinity and a maximum of 448 (float8_e4m3fn).
        E4M3 = scalar(4, "E4M3", 8, E4m3),
        /// A scale byte e that stands for 2^(e - 127); 255 is NaN.
        UE8M0 = scalar(5, "UE8M0", 8, Ue8m0),
        /// A 32-bit word of four FG_UE8M0 scales that follow each other along K, the first in the lowest byte.
        /// The word is the element: extents and strides count words.
        UE8M0X4 = scalar(6, "UE8M0X4", 32, Ue8m0x4),
        /// 32-bit signed integer.
        I32 = scalar(7, "I32", 32, Int32),
        /// 4-bit float with the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. Its last axis is contiguous and of even extent.
        E2M1 = Element { block: Some(Block { values: 2, bytes: 1 }), ..scalar(8, "E2M1", 4, E2m1) },
        /// 64-bit signed integer. It serves for FG_I32 everywhere but in a signal and in the indexer's schedule.
        I64 = scalar(9, "I64", 64, Int64),
        /// Weights as GGUF's Q8_0: each 32 of a row are an FG_F16 scale and 32 signed bytes. They have no scales tensor.
        /// Extents and strides still count values, so K and the strides between rows are multiples of 32, and the last is 1.
        GgufQ8_0 = gguf(10, "GGUF_Q8_0", 8, Block { values: 32, bytes: 34 }, 2),
        /// The same for GGUF's MXFP4: an FG_UE8M0 scale and 16 bytes, where byte j has the FG_E2M1 codes j and, in its high
        /// bits, j + 16.
        GgufMxfp4 = gguf(11, "GGUF_MXFP4", 4, Block { values: 32, bytes: 17 }, 1),
        /// The same for GGUF's Q4_0: an FG_F16 scale and 16 bytes of codes in that order, each 8 more than its value.
        GgufQ4_0 = gguf(12, "GGUF_Q4_0", 4, Block { values: 32, bytes: 18 }, 2),
        /// A byte, which is true unless it is 0.
        Bool = scalar(13, "BOOL", 8, Ue8m0),
        /// GGUF's Q4_1, in blocks of 32.
        GgufQ4_1 = gguf(14, "GGUF_Q4_1", 4, Block { values: 32, bytes: 20 }, 2),
        /// GGUF's Q5_0, in blocks of 32.
        GgufQ5_0 = gguf(15, "GGUF_Q5_0", 5, Block { values: 32, bytes: 22 }, 2),
        /// GGUF's Q5_1, in blocks of 32.
        GgufQ5_1 = gguf(16, "GGUF_Q5_1", 5, Block { values: 32, bytes: 24 }, 2),
        /// GGUF's Q2_K, in blocks of 256.
        GgufQ2K = gguf(17, "GGUF_Q2_K", 2, Block { values: 256, bytes: 84 }, 2),
        /// GGUF's Q3_K, in blocks of 256.
        GgufQ3K = gguf(18, "GGUF_Q3_K", 3, Block { values: 256, bytes: 110 }, 2),
        /// GGUF's Q4_K, in blocks of 256.
        GgufQ4K = gguf(19, "GGUF_Q4_K", 4, Block { values: 256, bytes: 144 }, 2),
        /// GGUF's Q5_K, in blocks of 256.
        GgufQ5K = gguf(20, "GGUF_Q5_K", 5, Block { values: 256, bytes: 176 }, 2),
        /// GGUF's Q6_K, in blocks of 256.
        GgufQ6K = gguf(21, "GGUF_Q6_K", 6, Block { values: 256, bytes: 210 }, 2),
        /// GGUF's IQ4_NL, in blocks of 32.
        GgufIq4Nl = gguf(22, "GGUF_IQ4_NL", 4, Block { values: 32, bytes: 18 }, 2),
        /// GGUF's IQ4_XS, in blocks of 256.
        GgufIq4Xs = gguf(23, "GGUF_IQ4_XS", 4, Block { values: 256, bytes: 136 }, 2),
        /// GGUF's IQ2_XXS, in blocks of 256.
        GgufIq2Xxs = gguf(24, "GGUF_IQ2_XXS", 2, Block { values: 256, bytes: 66 }, 2),
        /// Weights as signed bytes.
        I8 = scalar(25, "I8", 8, Ue8m0),
        /// A 32-bit word of eight unsigned 4-bit codes of weights, the first in the lowest bits. Extents and strides count
        /// words. A weight is its code less its zero point, by default 8.
        U4X8 = scalar(26, "U4X8", 32, Int32),
        /// The same for four 8-bit codes, whose zero point is by default 128.
        U8X4 = scalar(27, "U8X4", 32, Int32),
    }
}

table! {
    /// A product's weights, and the tokens that they meet. A type's first row has its default blocks.
    enum Format: Operands {
        Blocks128 = e4m3("", (128, 128)),
        SixteenBit = unscaled("_16bit", Kind::SixteenBit, &[DType::BF16, DType::F16], Tokens::AsWeights),
        Rows128 = e4m3("_scales1x128", (1, 128)),
        Blocks32 = e4m3("_scales32x32", (32, 32)),
        Rows32 = e4m3("_scales1x32", (1, 32)),
        Fp4 = fp4("_fp4", 128),
        Fp4By32 = fp4("_fp4x32", 32),
        E4m3Only = codes("_e4m3", "E4m3Codes", &[DType::E4M3], 32, 7),
        Int8 = codes("_int8", "Int8Codes", &[DType::I8, DType::U8X4], 32, 10),
        Int4 = codes("_int4", "Int4Codes", &[DType::U4X8], 32, 7),
        Mxfp4Only = codes("_mxfp4", "Mxfp4Codes", &[DType::E2M1], 32, 8),
        Nvfp4 = codes("_nvfp4", "Nvfp4Codes", &[DType::E2M1], 16, 8),
        GgufQ8_0 = blocks("_ggufq8", "Q8_0", &[DType::GgufQ8_0], 8).portably_as("Q8Block"),
        GgufMxfp4 = blocks("_gguffp4", "GgufMxfp4", &[DType::GgufMxfp4], 12).portably_as("Mxfp4Block"),
        GgufQ4_0 = blocks("_ggufq4", "Q4_0", &[DType::GgufQ4_0], 8).portably_as("Q4Block"),
        GgufQ4_1 = blocks("_ggufq41", "Q4_1", &[DType::GgufQ4_1], 8),
        GgufQ5_0 = blocks("_ggufq5", "Q5_0", &[DType::GgufQ5_0], 11),
        GgufQ5_1 = blocks("_ggufq51", "Q5_1", &[DType::GgufQ5_1], 11),
        GgufQ2K = blocks("_ggufq2k", "Q2K", &[DType::GgufQ2K], 11),
        GgufQ3K = blocks("_ggufq3k", "Q3K", &[DType::GgufQ3K], 12),
        GgufQ4K = blocks("_ggufq4k", "Q4K", &[DType::GgufQ4K], 10),
        GgufQ5K = blocks("_ggufq5k", "Q5K", &[DType::GgufQ5K], 11),
        GgufQ6K = blocks("_ggufq6k", "Q6K", &[DType::GgufQ6K], 11),
        GgufIq4Nl = blocks("_ggufiq4nl", "Iq4Nl", &[DType::GgufIq4Nl], 10),
        GgufIq4Xs = blocks("_ggufiq4xs", "Iq4Xs", &[DType::GgufIq4Xs], 11),
        GgufIq2Xxs = blocks("_ggufiq2xxs", "Iq2Xxs", &[DType::GgufIq2Xxs], 16),
    }
}

#[doc(hidden)]
pub struct Element {
    /// The value of its constant in C, which is `FG_` and the name.
    pub code: u32,
    pub name: &'static str,
    /// Without any scale.
    pub bits: u32,
    /// For a type whose rows are seen as bytes.
    pub block: Option<Block>,
    pub alignment: u32,
    pub in_kernels: ElementType,
}

#[doc(hidden)]
#[derive(Clone, Copy)]
pub struct Block {
    pub values: u32,
    pub bytes: u32,
}

const fn scalar(code: u32, name: &'static str, bits: u32, in_kernels: ElementType) -> Element {
    Element { code, name, bits, block: None, alignment: bits.div_ceil(8), in_kernels }
}

/// A kernel for GGUF is compiled for its blocks, and sees only bytes.
const fn gguf(code: u32, name: &'static str, bits: u32, block: Block, alignment: u32) -> Element {
    Element { block: Some(block), alignment, ..scalar(code, name, bits, E4m3) }
}

pub struct Operands {
    /// The end of a kernel's name.
    pub suffix: &'static str,
    pub kind: Kind,
    pub weights: &'static [DType],
    /// The rows and columns of weights that share an element of their scales, if they have a tensor of those.
    pub scale_block: Option<(u32, u32)>,
    pub tokens: Tokens,
}

/// The formats that share main loops: kernels/formats/operands.cuh.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    ScaledE4m3,
    Fp4,
    SixteenBit,
    /// The weights are decoded to BF16.
    WeightOnly(Decoder),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Decoder {
    /// In kernels/formats/codes.cuh or gguf.cuh. Its twin is in src/cpu/.
    pub name: &'static str,
    /// The fewest weights of a row that share an element of their scales; `None` where blocks hold their own.
    pub run: Option<u32>,
    /// For two weights, about. Plans go by it.
    pub instructions: u32,
    /// In kernels/portable/gguf_blocks.cuh, for a type that has portable kernels of its own.
    pub portable: Option<&'static str>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tokens {
    /// With a scale for each `block_k` of a row.
    E4m3 {
        block_k: u32,
    },
    AsWeights,
    /// Other types are rounded to it.
    Bf16,
}

const fn unscaled(suffix: &'static str, kind: Kind, weights: &'static [DType], tokens: Tokens) -> Operands {
    Operands { suffix, kind, weights, scale_block: None, tokens }
}

const fn e4m3(suffix: &'static str, block: (u32, u32)) -> Operands {
    let tokens = Tokens::E4m3 { block_k: block.1 };
    Operands { scale_block: Some(block), ..unscaled(suffix, Kind::ScaledE4m3, &[DType::E4M3], tokens) }
}

const fn fp4(suffix: &'static str, block_k: u32) -> Operands {
    Operands { scale_block: Some((1, 32)), ..unscaled(suffix, Kind::Fp4, &[DType::E2M1], Tokens::E4m3 { block_k }) }
}

const fn codes(
    suffix: &'static str,
    name: &'static str,
    weights: &'static [DType],
    run: u32,
    instructions: u32,
) -> Operands {
    let kind = Kind::WeightOnly(Decoder { name, run: Some(run), instructions, portable: None });
    Operands { scale_block: Some((1, 128)), ..unscaled(suffix, kind, weights, Tokens::Bf16) }
}

const fn blocks(suffix: &'static str, name: &'static str, weights: &'static [DType], instructions: u32) -> Operands {
    unscaled(suffix, Kind::WeightOnly(Decoder { name, run: None, instructions, portable: None }), weights, Tokens::Bf16)
}

impl Operands {
    const fn portably_as(mut self, block: &'static str) -> Self {
        if let Kind::WeightOnly(decoder) = &mut self.kind {
            decoder.portable = Some(block);
        }
        self
    }
}

/// Of each row of weights, in one K block.
pub const BLOCK_BYTES: u32 = 128;

impl DType {
    /// The size of one element, without any scale.
    pub const fn bits(self) -> u32 {
        self.row().bits
    }

    pub(crate) const fn bytes(self) -> i64 {
        self.bits().div_ceil(8) as i64
    }

    pub(crate) fn formats(self) -> impl Iterator<Item = Format> {
        Format::ALL.iter().copied().filter(move |format| format.row().weights.contains(&self))
    }

    /// For a type that is a word of unsigned codes.
    pub(crate) fn codes_in_word(self) -> Option<u32> {
        match self {
            Self::U4X8 => Some(8),
            Self::U8X4 => Some(4),
            _ => None,
        }
    }

    /// As GGUF's blocks do.
    pub(crate) fn holds_scales(self) -> bool {
        self.row().block.is_some() && self.scale_block().is_none()
    }

    /// Of a weight's scales, by default.
    pub(crate) fn scale_block(self) -> Option<(u32, u32)> {
        self.formats().next()?.row().scale_block
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.row().name)
    }
}

impl Format {
    pub fn kind(self) -> Kind {
        self.row().kind
    }

    pub fn decoder(self) -> Option<Decoder> {
        if let Kind::WeightOnly(decoder) = self.kind() { Some(decoder) } else { None }
    }

    /// A K block is about `BLOCK_BYTES` of each row of weights, and this many times as much of each token.
    pub fn token_blocks(self) -> u32 {
        let Block { values, bytes } = self.weight_block();
        match self.kind() {
            Kind::ScaledE4m3 | Kind::SixteenBit => 1,
            Kind::Fp4 => 2,
            Kind::WeightOnly(_) => {
                if bytes >= values {
                    2
                } else {
                    4
                }
            }
        }
    }

    pub fn token_bytes(self) -> u32 {
        match self.row().tokens {
            Tokens::E4m3 { .. } => 1,
            Tokens::AsWeights | Tokens::Bf16 => 2,
        }
    }

    /// Of a row, in one K block.
    pub fn block_elements(self) -> u32 {
        BLOCK_BYTES * self.token_blocks() / self.token_bytes()
    }

    /// The scales of one token in a K block.
    pub fn parts(self) -> u32 {
        match self.row().tokens {
            Tokens::E4m3 { block_k } => self.block_elements() / block_k,
            Tokens::AsWeights | Tokens::Bf16 => 0,
        }
    }

    /// Those that share a scale. Without any, a whole tile's do.
    pub fn weight_rows(self) -> u32 {
        self.row().scale_block.map_or(128, |block| block.0)
    }

    /// What the address of each row must be a multiple of, for a weight-only kernel on Hopper.
    pub fn row_alignment(self) -> u32 {
        let holds_scales = self.row().weights[0].holds_scales();
        if holds_scales { 1 << self.weight_block().bytes.trailing_zeros().min(4) } else { 16 }
    }

    /// The weights as they are stored.
    pub fn weight_block(self) -> Block {
        let dtype = self.row().weights[0];
        dtype.row().block.unwrap_or(Block { values: dtype.codes_in_word().unwrap_or(1), bytes: dtype.bits() / 8 })
    }
}
