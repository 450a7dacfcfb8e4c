//! The kernels that are tuned for Hopper: kernels/sm90. The build reads kernels.rs, and entry.rs, which is only for it.

mod candidates;
mod constants;
mod cost;
mod group_cost;
pub(super) mod kernels;
pub(super) mod launch;
mod memory;
mod mixed_cost;
mod planning;
#[cfg(test)]
pub(super) mod rules;
pub(super) mod weight_only;
