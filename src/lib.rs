//! Block-scaled FP8, FP4 and 16-bit matrix products for LLM engines.
//!
//! A call flows one way: arguments, steps, launches. This crate is also the C library, and the operations are described in
//! its names: `fg_gemm` is [`Context::gemm`], and `FG_E4M3` is [`DType::E4M3`].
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

mod abi;
mod arch;
mod command;
mod context;
mod cpu;
mod cuda;
mod ffi;
mod ops;
mod spec;
mod steps;
mod types;

#[cfg(feature = "tuning")]
pub use arch::tuning;
pub use arch::{Explanation, kernel_names};
pub use command::run_command;
pub use context::{Context, ContextInfo, device_count, device_info, driver_version};
pub use cuda::Stream;
pub use ops::arguments::*;
pub use types::{
    ActivationKind, DType, Error, ErrorKind, GroupLayout, HeadSplit, Indices, Operand, Options, Packing, Path, Result,
    Router, Scoring, Swiglu, Tensor, Workspace,
};

/// What tools/generate reads. It is no stable interface.
#[doc(hidden)]
pub mod declarations {
    pub use crate::ffi::OPERATIONS;
    pub use crate::ops::{Declaration, FieldDeclaration, Role};
    pub use crate::types::NamedFormat;
}
