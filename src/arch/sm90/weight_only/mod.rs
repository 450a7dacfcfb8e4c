//! Hopper's kernels for weights that are decoded to BF16: kernels/sm90/weight_only. The build reads kernels.rs, and entry.rs,
//! which is only for it.

mod cost;
pub(in crate::arch) mod kernels;
mod launch;
mod planning;
