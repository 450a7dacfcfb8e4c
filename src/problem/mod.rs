//! Validates each operation's arguments and puts them in one canonical form.
#![forbid(unsafe_code)]

mod gemm;
mod operand;
mod overlap;
mod view;

pub use gemm::Gemm;
pub(crate) use gemm::{GemmProblem, GemmShape};
pub(crate) use operand::{BLOCK_K, ScaledView};
pub(crate) use view::View;
