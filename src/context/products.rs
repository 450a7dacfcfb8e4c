//! The dense and grouped products.

use super::recent::Call;
use super::{Backend, Context, Explanation, check_memory, check_workspace};
use crate::cpu;
use crate::cuda::{Device, Stream};
use crate::problem::{Gemm, GemmProblem, GemmShape, GroupedGemm, KGroupedGemm, MaskedGemm, Staged};
use crate::types::{Options, Result};

impl Context {
    /// D = A·Bᵀ + bias + C. A CUDA context queues it on `stream`; a CPU context returns when it is done.
    ///
    /// # Safety
    /// Each tensor must describe memory that stays valid until the work is done. Nothing else may write the inputs
    /// or use the output meanwhile. `stream` must be a live stream.
    pub unsafe fn gemm(&self, args: &Gemm, stream: Stream) -> Result<()> {
        // The arguments are judged before the stream, so an error of the stream's waits for `multiply`.
        if let Backend::Cuda { device, recent } = &self.0
            && let Ok((_current, options)) = device.enter(stream, &args.options)
            && let Some((problem, launch)) = &Call::of(args, &options).and_then(|call| recent.calls.get(&call))
        {
            // The memory may have changed hands since.
            check_memory(device, problem, &options, stream)?;
            // SAFETY: the caller's duty.
            return unsafe { device.start(launch, stream) };
        }
        // SAFETY: the caller's duty.
        unsafe { self.multiply(&GemmProblem::new(args)?, &args.options, Some(args), stream) }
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

    /// The launch of `to_remember` goes into the cache, unless it takes workspace.
    unsafe fn multiply(
        &self,
        problem: &GemmProblem,
        options: &Options,
        to_remember: Option<&Gemm>,
        stream: Stream,
    ) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe {
            let on_gpu = |device: &Device, options: &Options| {
                let staged = Staged::new(problem, options);
                let (plan, request) = self.plan(shape_of(problem, &staged), options, &device.gpu)?;
                if let Some(staged) = &staged {
                    check_workspace(device, problem, options, staged.bytes, stream)?;
                    return device.multiply_staged(problem, staged, &plan, &request, stream);
                }
                let launch = device.prepare_product(problem, &plan, &request)?;
                if let (Backend::Cuda { recent, .. }, Some(call)) =
                    (&self.0, to_remember.and_then(|args| Call::of(args, options)))
                {
                    recent.calls.insert(&call, &(*problem, launch));
                }
                device.start(&launch, stream)
            };
            self.execute(problem, options, stream, on_gpu, |threads| cpu::gemm(problem, threads))
        }
    }

    fn explain_product(&self, problem: &GemmProblem, options: &Options) -> Result<Explanation> {
        self.explain(problem, options, |gpu| {
            let staged = Staged::new(problem, options);
            let (plan, request) = self.plan(shape_of(problem, &staged), options, gpu)?;
            Ok(staged.iter().fold(Explanation::of_plan(&plan, &request, gpu), Explanation::with_staging))
        })
    }
}

/// As the product's kernel will see it.
fn shape_of(problem: &GemmProblem, staged: &Option<Staged>) -> GemmShape {
    staged.as_ref().map_or(problem.shape, |staged| staged.product.shape)
}
