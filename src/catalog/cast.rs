//! The kernels that quantise, dequantise and convert scales.

pub const CAST_THREADS: u32 = 256;

/// Each is a function and a header in kernels/quantize.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CastKernel {
    QuantizeRows,
    QuantizeBlocks,
    Dequantize,
    ConvertScales,
}

/// In the order of `CastKernel`.
pub const CAST_KERNELS: [&str; 4] = ["quantize_rows", "quantize_blocks", "dequantize", "convert_scales"];
