//! The operations on host memory, in plain threaded code.

mod element;
mod gemm;
mod quantize;
mod segments;
mod threads;

pub(crate) use gemm::gemm;
pub(crate) use quantize::cast;
