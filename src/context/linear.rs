//! The product that quantises its own activations.

use super::recent::Recent;
use super::{Context, Explanation, check_workspace};
use crate::cpu;
use crate::cuda::{Device, Stream};
use crate::plan::{CastPlan, Plan, Request};
use crate::problem::{Linear, LinearProblem, Staged, Steps};
use crate::types::{Gpu, Options, Result, unsupported};

impl Context {
    /// D = quantise(A)·Bᵀ + bias + C, with the bits of [`quantize`](Self::quantize) and then [`gemm`](Self::gemm).
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn linear(&self, args: &Linear, stream: Stream) -> Result<()> {
        let options = &args.options;
        // SAFETY: the caller's duty.
        let run = |problem: &LinearProblem| unsafe {
            let on_cpu = |threads| {
                problem.cast.iter().for_each(|cast| cpu::cast(cast, threads));
                cpu::gemm(&problem.product, threads);
            };
            self.execute(
                problem,
                options,
                stream,
                |device, recent| launch(device, recent, problem, options, stream),
                on_cpu,
            )
        };
        self.with_scratch(options, |scratch| LinearProblem::new(args, scratch), run)
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`linear`](Self::linear).
    pub fn explain_linear(&self, args: &Linear) -> Result<Explanation> {
        let (problem, options) = (&LinearProblem::new(args, 0)?, &args.options);
        self.explain(problem, options, |gpu| {
            let (cast, request) = prepare(problem, options, gpu)?;
            let product = Explanation::of_plan(&Plan::choose(&request, gpu, options.kernel)?, &request);
            Ok(cast.iter().fold(product, |product, cast| product.after_cast(cast, problem.scratch_bytes())))
        })
    }
}

fn prepare(problem: &LinearProblem, options: &Options, gpu: &Gpu) -> Result<(Option<CastPlan>, Request)> {
    if Staged::new(&problem.product, options).is_some() {
        return Err(unsupported!(
            "b.data is not contiguous along K, as a linear layer's E4M3 weights must be on a GPU"
        ));
    }
    // A forced kernel is the product's.
    let cast = problem.cast.as_ref().map(|cast| CastPlan::new(cast, &Options { kernel: None, ..*options }, gpu));
    Ok((cast.transpose()?, Request::new(problem.product.shape, options, gpu)))
}

unsafe fn launch(
    device: &Device,
    recent: &Recent,
    problem: &LinearProblem,
    options: &Options,
    stream: Stream,
) -> Result<()> {
    let (cast_plan, request) = prepare(problem, options, &device.gpu)?;
    let plan = recent.plan(&request, &device.gpu, options.kernel)?;
    // SAFETY: the caller's duty.
    unsafe {
        let Some((cast, cast_plan)) = problem.cast.as_ref().zip(cast_plan) else {
            return device.start(&device.prepare_product(&problem.product, &plan, &request)?, stream);
        };
        check_workspace(device, problem, options, problem.scratch_bytes(), stream)?;
        let product = device.prepare_product(&problem.product, &plan, &request)?;
        device.cast(cast, &cast_plan, options.dependent_launch, stream).and_then(|()| device.start(&product, stream))
    }
}
