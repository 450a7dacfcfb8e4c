//! The formats of weights that the command and the benchmark know by name.

use super::tensor::{Operand, Packing};
use crate::spec::formats::DType;

#[doc(hidden)]
#[derive(Clone, Debug)]
pub struct NamedFormat {
    pub name: String,
    pub dtype: DType,
    /// Their type, and the rows and columns of their blocks.
    pub scales: Option<(DType, [u32; 2])>,
    pub packing: Packing,
    /// It meets BF16 tokens, though it could meet FP8 ones.
    pub weight_only: bool,
}

#[doc(hidden)]
impl NamedFormat {
    pub fn all() -> Vec<Self> {
        use DType::{BF16, E2M1, E4M3, F16, F32, I8, U4X8, UE8M0};
        let format = |name: &str, dtype, scales| Self {
            name: name.to_owned(),
            dtype,
            scales,
            packing: Packing::Plain,
            weight_only: false,
        };
        let for_fp8_tokens = [
            format("fp8", E4M3, Some((F32, [128, 128]))),
            format("fp8_32x32", E4M3, Some((F32, [32, 32]))),
            format("fp8_channel", E4M3, Some((F32, [1, Operand::WHOLE]))),
            format("mxfp8", E4M3, Some((UE8M0, [1, 32]))),
            Self { packing: Packing::Fp4V1, ..format("mxfp4", E2M1, Some((UE8M0, [1, 32]))) },
        ];
        let weight_only = for_fp8_tokens.clone().map(|Self { name, dtype, scales, .. }| Self {
            weight_only: true,
            ..format(&format!("{name}_a16"), dtype, scales)
        });
        let others = [
            format("bf16", BF16, None),
            format("f16", F16, None),
            format("nvfp4", E2M1, Some((E4M3, [1, 16]))),
            format("int8", I8, Some((BF16, [1, Operand::WHOLE]))),
        ];
        let integers = [32, 64, 128].map(|group| format(&format!("int4_{group}"), U4X8, Some((BF16, [1, group]))));
        let gguf = DType::ALL.iter().map(|&dtype| format(&dtype.to_string().to_lowercase(), dtype, None));
        let gguf = gguf.filter(|format| format.name.starts_with("gguf_"));
        for_fp8_tokens.into_iter().chain(weight_only).chain(others).chain(integers).chain(gguf).collect()
    }
}
