//! The product that quantises its own activations.

use super::{Context, Explanation, check_workspace};
use crate::cpu;
use crate::cuda::{Device, Stream};
use crate::plan::{CastPlan, Plan, Request};
use crate::problem::{GemmProblem, Linear, LinearProblem, Staged, Steps};
use crate::types::{Gpu, Options, Result, unsupported};

struct LinearPlan {
    /// Unless the product's kernel quantises, or the weights are 16-bit.
    cast: Option<CastPlan>,
    product: GemmProblem,
    plan: Plan,
    request: Request,
}

impl Context {
    /// D = quantise(A)·Bᵀ + bias + C. If both split K alike, the bits are those of [`quantize`](Self::quantize) and
    /// then [`gemm`](Self::gemm).
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn linear(&self, args: &Linear, stream: Stream) -> Result<()> {
        let options = &args.options;
        // SAFETY: the caller's duty.
        let run = |problem: &LinearProblem| unsafe {
            let on_cpu = |threads| {
                problem.cast.iter().for_each(|cast| cpu::cast(cast, threads));
                cpu::gemm(&problem.product, threads)
            };
            self.execute(
                problem,
                options,
                stream,
                |device, options| self.launch_linear(device, problem, &Linear { options: *options, ..*args }, stream),
                on_cpu,
            )
        };
        self.with_scratch(options, |scratch| LinearProblem::new(args, scratch), run)
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`linear`](Self::linear).
    pub fn explain_linear(&self, args: &Linear) -> Result<Explanation> {
        let (problem, options) = (&LinearProblem::new(args, 0)?, &args.options);
        self.explain(problem, options, |gpu| {
            let LinearPlan { cast, plan, request, .. } = self.plan_linear(problem, options, gpu)?;
            let product = Explanation::of_plan(&plan, &request, gpu);
            Ok(cast.iter().fold(product, |product, cast| product.after_cast(cast, problem.scratch_bytes(), gpu)))
        })
    }

    fn plan_linear(&self, problem: &LinearProblem, options: &Options, gpu: &Gpu) -> Result<LinearPlan> {
        if Staged::new(&problem.product, options).is_some() {
            return Err(unsupported!(
                "b.data is not contiguous along K, as a linear layer's E4M3 weights must be on a GPU"
            ));
        }
        // No kernel that quantises may fit the format, or another may be forced.
        if let Some(product) = problem.fused(gpu.is_hopper())
            && let Ok((plan, request)) = self.plan(product.shape, options, gpu)
        {
            return Ok(LinearPlan { cast: None, product, plan, request });
        }
        let cast = problem.cast.as_ref().map(|cast| CastPlan::new(cast, &Options { kernel: None, ..*options }, gpu));
        let (plan, request) = self.plan(problem.product.shape, options, gpu)?;
        Ok(LinearPlan { cast: cast.transpose()?, product: problem.product, plan, request })
    }

    unsafe fn launch_linear(
        &self,
        device: &Device,
        problem: &LinearProblem,
        args: &Linear,
        stream: Stream,
    ) -> Result<()> {
        let options = &args.options;
        let LinearPlan { cast, product, plan, request } = self.plan_linear(problem, options, &device.gpu)?;
        let cast = problem.cast.as_ref().zip(cast).map(|(cast, plan)| {
            check_workspace(device, problem, options, problem.scratch_bytes(), stream)?;
            device.prepare_cast(cast, &plan, options.dependent_launch)
        });
        let (cast, mut product) = (cast.transpose()?, device.prepare_product(&product, &plan, &request)?);
        product.params.mixed.power_of_two = args.power_of_two_scales.into();
        // SAFETY: the caller's duty.
        unsafe { device.start(&(cast, product), stream) }
    }
}
