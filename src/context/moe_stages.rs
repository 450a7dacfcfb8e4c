//! The stages of a mixture-of-experts layer, each on its own.

use super::{Context, Explanation, check_workspace, infallible};
use crate::catalog::kernel::Family;
use crate::cpu;
use crate::cuda::{Device, Stream};
use crate::plan::{self, Plan, Request, check_not_forced};
use crate::problem::{
    CombineProblem, GateUpProblem, GateUpSteps, MoeCombine, MoeGateUp, MoeRoute, RouteProblem, Unfused,
};
use crate::types::{Gpu, Options, Result, unsupported};

pub(super) struct GateUpPlan {
    pub steps: GateUpSteps,
    pub plan: Plan,
    pub request: Request,
}

impl Context {
    /// Sorts the tokens' choices into rows by expert, with no padding.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn moe_route(&self, args: &MoeRoute, stream: Stream) -> Result<()> {
        let (problem, options) = (&RouteProblem::new(args)?, &args.options);
        // SAFETY: the caller's duty.
        unsafe {
            let on_gpu = |device: &Device, options: &Options| {
                check_not_forced(options)
                    .and_then(|()| device.start(&device.prepare_route(problem, None, options)?, stream))
            };
            self.execute(problem, options, stream, on_gpu, infallible(|_| cpu::route(problem)))
        }
    }

    /// Multiplies each row's token by its expert's gate and up weights, and writes the activation.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn moe_gate_up(&self, args: &MoeGateUp, stream: Stream) -> Result<()> {
        let (problem, options) = (&GateUpProblem::new(args)?, &args.options);
        // SAFETY: the caller's duty.
        unsafe {
            let on_gpu = |device: &Device, options: &Options| {
                let GateUpPlan { steps, plan, request } =
                    self.plan_gate_up(problem, options, &device.gpu, options.workspace.address)?;
                if steps.bytes > 0 {
                    check_workspace(device, problem, options, steps.bytes, stream)?;
                }
                device.start(&device.prepare_gate_up(problem, &steps, (&plan, &request), options)?, stream)
            };
            self.execute(problem, options, stream, on_gpu, infallible(|threads| cpu::gate_up(problem, threads)))
        }
    }

    /// Writes each token's weighted sum of its rows.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn moe_combine(&self, args: &MoeCombine, stream: Stream) -> Result<()> {
        let (problem, options) = (&CombineProblem::new(args)?, &args.options);
        // SAFETY: the caller's duty.
        unsafe {
            let on_gpu = |device: &Device, options: &Options| {
                check_not_forced(options)
                    .and_then(|()| device.start(&device.prepare_combine(problem, options)?, stream))
            };
            self.execute(problem, options, stream, on_gpu, infallible(|threads| cpu::combine(problem, threads)))
        }
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`moe_gate_up`](Self::moe_gate_up).
    pub fn explain_moe_gate_up(&self, args: &MoeGateUp) -> Result<Explanation> {
        let (problem, options) = (&GateUpProblem::new(args)?, &args.options);
        self.explain(problem, options, |gpu| Ok(self.plan_gate_up(problem, options, gpu, 0)?.explain(gpu)))
    }

    pub(super) fn plan_gate_up(
        &self,
        problem: &GateUpProblem,
        options: &Options,
        gpu: &Gpu,
        workspace: usize,
    ) -> Result<GateUpPlan> {
        let may_be_gated = plan::allows(options, Family::Gated)?;
        let ruled_out =
            if gpu.is_hopper() { (!may_be_gated).then_some(Unfused::Forced) } else { Some(Unfused::Portable) };
        let steps = GateUpSteps::new(problem, ruled_out, workspace)?;
        if let Some(reason) = steps.unfused.filter(|_| options.kernel.is_some() && may_be_gated) {
            return Err(unsupported!("a gated kernel is forced, but {reason}"));
        }
        let (plan, request) = self.plan(steps.product.shape, options, gpu)?;
        Ok(GateUpPlan { steps, plan, request })
    }
}

impl GateUpPlan {
    pub fn explain(&self, gpu: &Gpu) -> Explanation {
        let product = Explanation::of_plan(&self.plan, &self.request, gpu);
        let Some(reason) = self.steps.unfused else { return product };
        let text =
            format!("{}\nGathering and the activation are kernels of their own, because {reason}.", product.text);
        Explanation {
            slow: product.slow || reason != Unfused::Portable,
            workspace_bytes: self.steps.bytes as u64,
            text,
            ..product
        }
    }
}
