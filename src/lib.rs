//! Block-scaled FP8, FP4 and 16-bit matrix products for LLM engines.
//!
//! A call flows one way: arguments, problem, plan, launch. This crate is also the C library; `include/ferrogemm.h`
//! is the reference for what each argument means.
//!
//! ```
//! use ferrogemm::{Context, DType, Gemm, Operand, Stream, Tensor};
//!
//! const E4M3_ONE: u8 = 0x38;
//! let (a, b, scales, mut d) = ([E4M3_ONE; 128], [E4M3_ONE; 2 * 128], [0.5f32], [0f32; 2]);
//! let scales = Tensor::packed(scales.as_ptr(), DType::F32, [1, 1]);
//! let gemm = Gemm::new(
//!     Operand::new(Tensor::packed(a.as_ptr(), DType::E4M3, [1, 128]), scales),
//!     Operand::new(Tensor::packed(b.as_ptr(), DType::E4M3, [2, 128]), scales),
//!     Tensor::packed(d.as_mut_ptr(), DType::F32, [1, 2]),
//! );
//! // SAFETY: each tensor describes a live array, and nothing else uses `d` meanwhile.
//! unsafe { Context::cpu(0).gemm(&gemm, Stream::DEFAULT)? };
//! assert_eq!(d, [32.0, 32.0]);
//! # Ok::<(), ferrogemm::Error>(())
//! ```

mod catalog;
mod context;
mod cpu;
mod cuda;
mod ffi;
mod plan;
mod problem;
mod spec;
mod types;

pub use catalog::kernel_names;
pub use context::{Context, ContextInfo, Explanation, device_count, device_info, driver_version};
pub use cuda::Stream;
#[cfg(feature = "tuning")]
pub use plan::tuning;
pub use problem::{
    ConvertScales, Dequantize, Gemm, GroupLayout, GroupedGemm, HeadSplit, IndexerLogits, IndexerSchedule, KGroupedGemm,
    KGroups, Linear, MaskedGemm, Moe, MoeCombine, MoeGateUp, MoeRoute, PagedIndexerLogits, PrenormGemm, Quantize,
    RepackFp4, Swiglu,
};
pub use types::{DType, Error, ErrorKind, Operand, Options, Packing, Path, Result, Tensor, Workspace};
