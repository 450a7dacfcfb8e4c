use std::fmt;

/// The type of a tensor's elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// bfloat16.
    BF16,
    /// IEEE half precision.
    F16,
    /// 8-bit float with 4 exponent bits, no infinity and a maximum of 448.
    E4M3,
    /// A scale byte `e` that stands for 2^(e - 127); 255 is NaN.
    UE8M0,
    /// A 32-bit word of four UE8M0 scales that follow each other along K, the first in the lowest byte.
    UE8M0X4,
    /// 32-bit signed integer.
    I32,
    /// 4-bit float with the magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6. An even column is in the low bits of its byte.
    E2M1,
    /// 64-bit signed integer.
    I64,
    /// Weights as GGUF's Q8_0: each 32 of a row are an F16 scale and 32 signed bytes.
    GgufQ8_0,
    /// Weights as GGUF's MXFP4: each 32 of a row are a UE8M0 scale and 16 bytes. Byte j has the E2M1 codes j and, in its
    /// high bits, j + 16.
    GgufMxfp4,
}

impl DType {
    /// The size of one element, without any scale.
    pub const fn bits(self) -> u32 {
        match self {
            Self::I64 => 64,
            Self::F32 | Self::UE8M0X4 | Self::I32 => 32,
            Self::BF16 | Self::F16 => 16,
            Self::E4M3 | Self::UE8M0 | Self::GgufQ8_0 => 8,
            Self::E2M1 | Self::GgufMxfp4 => 4,
        }
    }

    pub(crate) const fn bytes(self) -> i64 {
        self.bits().div_ceil(8) as i64
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::GgufQ8_0 => f.write_str("GGUF_Q8_0"),
            Self::GgufMxfp4 => f.write_str("GGUF_MXFP4"),
            _ => fmt::Debug::fmt(self, f),
        }
    }
}
