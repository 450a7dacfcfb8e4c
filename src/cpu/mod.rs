//! The operations on host memory, in plain threaded code.

mod element;
mod gemm;
mod threads;

pub(crate) use gemm::gemm;
