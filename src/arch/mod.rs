//! Turns steps into launches for a card. Each architecture has a folder, with its kernels, their plans and its cost model.
//! Nothing here calls the driver, so a test without a GPU can plan for an H100.
#![forbid(unsafe_code)]

mod auxiliary;
mod constants;
mod explain;
mod forced;
mod kernel;
mod last_wave;
mod launch;
mod plan;
mod planner;
mod portable;
mod request;
mod sm120;
mod sm90;
mod steps;
#[cfg(test)]
mod tests;
#[cfg(feature = "tuning")]
pub mod tuning;

pub(crate) use auxiliary::gemv::suits_gemv;
pub(crate) use auxiliary::kernels::AUXILIARY_STATIC_BYTES;
pub(crate) use auxiliary::moe::routing_can_quantize;
pub use explain::Explanation;
pub(crate) use explain::{explain, path_of};
pub(crate) use launch::{Grid, Launch, MOST_MAPS, MapSpec};
pub use planner::kernel_names;
pub(crate) use planner::{Planner, whole_sm_kernel};
pub(crate) use steps::launch_of;
