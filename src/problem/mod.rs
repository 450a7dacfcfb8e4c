//! Validates each operation's arguments and puts them in one canonical form.
#![forbid(unsafe_code)]

mod cast;
mod gemm;
mod grouped;
mod operand;
mod overlap;
mod view;

pub(crate) use cast::{CastKind, CastProblem};
pub use cast::{ConvertScales, Dequantize, Quantize};
pub use gemm::Gemm;
pub(crate) use gemm::{GemmProblem, GemmShape};
pub(crate) use grouped::{GroupKind, Grouping, Groups};
pub use grouped::{GroupedGemm, MaskedGemm, RowLayout};
pub(crate) use operand::{BLOCK_K, ScaledView};
pub(crate) use view::View;
