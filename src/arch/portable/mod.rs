//! The kernels for any card since sm_80, which make no demands on layout: kernels/portable. The build reads kernels.rs, and
//! entry.rs, which is only for it.

mod cost;
pub(super) mod kernels;
mod planning;
