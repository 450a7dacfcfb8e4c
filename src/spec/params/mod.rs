//! The kernels' parameters. `make generate` turns each file here into its namesake in kernels/params.

pub mod activation;
pub mod cast;
pub mod gemv;
pub mod groups;
pub mod indexer;
pub mod moe;
pub mod prenorm;
pub mod product;
pub mod router;
pub mod staging;
pub mod streams;
pub mod view;
pub mod weight_only;

/// A count below 2^31 or a flag, which a kernel sees as `int`.
pub type Int = u32;
/// A kernel's `char*`.
pub type Address = usize;
/// Stands where C would pad, so that the parameters can be read as words.
pub type Gap = u32;

// kernels/variant.cuh says which variants take each of these for a constant.
type UsuallyZero<T> = T;
type UsuallyOne<T> = T;
type ZeroIfDense<T> = T;
type OneIfSplit<T> = T;
type OneUnlessSplit<T> = T;
type UsualStore<T> = T;
