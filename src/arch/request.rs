//! What a plan is made for.

use crate::steps::shape::Shape;
use crate::types::{Gpu, MAX_CLUSTER, Options};

/// Everything besides the card and a forced kernel that decides a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Request {
    pub shape: Shape,
    /// Within the card's count.
    pub sms: u32,
    pub largest_cluster: u32,
    pub batch_invariant: bool,
    pub may_split_k: bool,
    pub dependent_launch: bool,
    pub constant_weights: bool,
}

impl Request {
    pub fn new(shape: Shape, options: &Options, gpu: &Gpu) -> Self {
        Self {
            shape,
            sms: gpu.sms_within(options.sm_budget),
            largest_cluster: options.largest_cluster.unwrap_or(MAX_CLUSTER),
            batch_invariant: options.batch_invariant,
            may_split_k: options.may_split_k(),
            dependent_launch: options.dependent_launch,
            constant_weights: shape.is_written_early
                || (options.constant_weights && options.dependent_launch && !shape.b_is_fresh),
        }
    }
}
