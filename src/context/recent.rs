//! What a GPU's context remembers. An engine makes the same calls at every step, and most of a call's time on the host
//! would go into checking its arguments and turning them into a launch.

use std::hash::{Hash, Hasher};

use super::cache::Cache;
use crate::cuda::ProductLaunch;
use crate::plan::{Plan, Request};
use crate::problem::{Gemm, GemmProblem, HeadSplit};
use crate::types::{Gpu, Operand, Options, Result, Tensor};

pub(super) struct Recent {
    plans: Cache<Request, Plan, 1024>,
    pub calls: Cache<Call, (GemmProblem, ProductLaunch), 256>,
}

impl Recent {
    pub fn new() -> Self {
        Self { plans: Cache::new(), calls: Cache::new() }
    }

    pub fn plan(&self, request: &Request, gpu: &Gpu, forced: Option<&str>) -> Result<Plan> {
        if forced.is_some() {
            return Plan::choose(request, gpu, forced);
        }
        let choose = || Plan::choose(request, gpu, None).inspect(|plan| self.plans.insert(request, plan));
        self.plans.get(request).map_or_else(choose, Ok)
    }
}

/// All that decides the launch of a dense product without workspace.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Call {
    operands: [Operand; 2],
    d: Tensor,
    addends: [Option<Tensor>; 2],
    heads: Option<HeadSplit>,
    flags: [bool; 5],
    sm_budget: u32,
    largest_cluster: Option<u32>,
}

impl Call {
    /// `None` with a forced kernel. The options are the call's, as they suit its stream.
    pub fn of(args: &Gemm, options: &Options) -> Option<Self> {
        // Every field is named, so that a new one cannot be forgotten.
        let Gemm { a, b, d, c, bias, heads, sum_batches, options: _ } = *args;
        let Options {
            dependent_launch,
            batch_invariant,
            unsplit_k,
            constant_weights,
            sm_budget,
            largest_cluster,
            kernel,
            trust_pointers: _,
            workspace: _,
        } = *options;
        let flags = [sum_batches, dependent_launch, batch_invariant, unsplit_k, constant_weights];
        kernel.is_none().then_some(Self {
            operands: [a, b],
            d,
            addends: [c, bias],
            heads,
            flags,
            sm_budget,
            largest_cluster,
        })
    }
}

impl Hash for Call {
    fn hash<H: Hasher>(&self, state: &mut H) {
        for tensor in [&self.operands[0].data, &self.operands[1].data, &self.d] {
            state.write_u64(tensor.address as u64 ^ tensor.shape[0] as u64);
        }
    }
}
