//! The kernels for RTX Blackwell: kernels/sm120. The build reads kernels.rs, and entry.rs, which is only for it.

mod cost;
pub(super) mod kernels;
mod launch;
mod planning;
