//! The kernels besides those for products, and how each cuts up its step. None can be forced. The build reads kernels.rs,
//! and entry.rs, which is only for it.

pub(super) mod cast;
pub(super) mod gemv;
pub(super) mod indexer;
pub(super) mod kernels;
mod launch;
pub(super) mod moe;
pub(super) mod prenorm;
pub(super) mod staging;
pub(super) mod streams;
