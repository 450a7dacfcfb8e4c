//! The dense and grouped products.

use super::recent::{Call, Recent};
use super::{Backend, Context, Explanation, check_workspace};
use crate::cpu;
use crate::cuda::{Device, Stream};
use crate::plan::{Plan, Request};
use crate::problem::{Gemm, GemmProblem, GroupedGemm, KGroupedGemm, MaskedGemm, Problem, Staged};
use crate::types::{Gpu, Options, Result};

impl Context {
    /// D = A·Bᵀ + bias + C. A CUDA context queues it on `stream`; a CPU context returns when it is done.
    ///
    /// # Safety
    /// Each tensor must describe memory that stays valid until the work is done. Nothing else may write the inputs
    /// or use the output meanwhile. `stream` must be a live stream of this GPU's primary context.
    pub unsafe fn gemm(&self, args: &Gemm, stream: Stream) -> Result<()> {
        let call = Call::of(args);
        if let (Backend::Cuda { device, recent }, Some(call)) = (&self.0, &call)
            && let Some((problem, launch)) = &recent.calls.get(call)
        {
            let _current = device.make_current()?;
            // The memory may have changed hands since.
            device.check_own_memory(problem.touched().filter(|_| !args.options.trust_pointers), stream)?;
            // SAFETY: the caller's duty.
            return unsafe { device.start(launch, stream) };
        }
        // SAFETY: the caller's duty.
        unsafe { self.multiply(&GemmProblem::new(args)?, &args.options, call.as_ref(), stream) }
    }

    /// Multiplies each live row of A by its group's matrix of B.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn grouped_gemm(&self, args: &GroupedGemm, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.multiply(&GemmProblem::grouped(args)?, &args.options, None, stream) }
    }

    /// Multiplies the first rows of each matrix of A by that group's matrix of B.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn masked_gemm(&self, args: &MaskedGemm, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.multiply(&GemmProblem::masked(args)?, &args.options, None, stream) }
    }

    /// Writes each matrix of D as a sum over its own group's part of K.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn k_grouped_gemm(&self, args: &KGroupedGemm, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.multiply(&GemmProblem::k_grouped(args)?, &args.options, None, stream) }
    }

    /// Says whether [`gemm`](Self::gemm) supports these arguments, what workspace it needs and how it would run.
    /// The pointers may be null, which counts as aligned.
    pub fn explain_gemm(&self, args: &Gemm) -> Result<Explanation> {
        self.explain_product(&GemmProblem::new(args)?, &args.options)
    }

    /// The same for [`grouped_gemm`](Self::grouped_gemm).
    pub fn explain_grouped_gemm(&self, args: &GroupedGemm) -> Result<Explanation> {
        self.explain_product(&GemmProblem::grouped(args)?, &args.options)
    }

    /// The same for [`masked_gemm`](Self::masked_gemm).
    pub fn explain_masked_gemm(&self, args: &MaskedGemm) -> Result<Explanation> {
        self.explain_product(&GemmProblem::masked(args)?, &args.options)
    }

    /// The same for [`k_grouped_gemm`](Self::k_grouped_gemm).
    pub fn explain_k_grouped_gemm(&self, args: &KGroupedGemm) -> Result<Explanation> {
        self.explain_product(&GemmProblem::k_grouped(args)?, &args.options)
    }

    unsafe fn multiply(
        &self,
        problem: &GemmProblem,
        options: &Options,
        call: Option<&Call>,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe {
            self.execute(
                problem,
                options,
                stream,
                |device, recent| multiply_on_gpu(device, recent, problem, options, call, stream),
                |threads| cpu::gemm(problem, threads),
            )
        }
    }

    fn explain_product(&self, problem: &GemmProblem, options: &Options) -> Result<Explanation> {
        self.explain(problem, options, |gpu| {
            let (staged, request) = stage(problem, options, gpu);
            let explanation = Explanation::of_plan(&Plan::choose(&request, gpu, options.kernel)?, &request, gpu);
            Ok(staged.iter().fold(explanation, Explanation::with_staging))
        })
    }
}

/// The request is for the product as its kernel will see it.
fn stage(problem: &GemmProblem, options: &Options, gpu: &Gpu) -> (Option<Staged>, Request) {
    let staged = Staged::new(problem, options);
    let request = Request::new(staged.as_ref().map_or(problem.shape, |staged| staged.product.shape), options, gpu);
    (staged, request)
}

unsafe fn multiply_on_gpu(
    device: &Device,
    recent: &Recent,
    problem: &GemmProblem,
    options: &Options,
    call: Option<&Call>,
    stream: Stream,
) -> Result<()> {
    let (staged, request) = stage(problem, options, &device.gpu);
    let plan = recent.plan(&request, &device.gpu, options.kernel)?;
    // SAFETY: the caller's duty.
    unsafe {
        let Some(staged) = &staged else {
            let launch = device.prepare_product(problem, &plan, &request)?;
            call.inspect(|call| recent.calls.insert(call, &(*problem, launch)));
            return device.start(&launch, stream);
        };
        check_workspace(device, problem, options, staged.bytes, stream)?;
        device.multiply_staged(problem, staged, &plan, &request, stream)
    }
}
