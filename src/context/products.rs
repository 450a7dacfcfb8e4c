//! The dense and grouped products.

use super::{Backend, Context, Explanation, check_cpu_options};
use crate::cpu;
use crate::cuda::{self, Stream};
use crate::plan::{self, Plan, Request};
use crate::problem::{Gemm, GemmProblem, GroupedGemm, MaskedGemm};
use crate::types::{Options, Result};

impl Context {
    /// D = A·Bᵀ + bias + C. A CUDA context queues it on `stream`; a CPU context returns when it is done.
    ///
    /// # Safety
    /// Each tensor must describe memory that stays valid until the work is done. Nothing else may write the inputs
    /// or use the output meanwhile. `stream` must be a live stream of this GPU's primary context.
    pub unsafe fn gemm(&self, args: &Gemm, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.multiply(&GemmProblem::new(args)?, &args.options, stream) }
    }

    /// Multiplies each live row of A by its group's matrix of B.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn grouped_gemm(&self, args: &GroupedGemm, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.multiply(&GemmProblem::grouped(args)?, &args.options, stream) }
    }

    /// Multiplies the first rows of each matrix of A by that group's matrix of B.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn masked_gemm(&self, args: &MaskedGemm, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.multiply(&GemmProblem::masked(args)?, &args.options, stream) }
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

    unsafe fn multiply(&self, problem: &GemmProblem, options: &Options, stream: Stream) -> Result<()> {
        problem.check_addresses()?;
        let to_locate = problem.touched().filter(|_| !options.trust_pointers);
        match &self.0 {
            Backend::Cuda { device, plans } => {
                plan::check_card(&device.gpu)?;
                if problem.shape.is_empty() {
                    return Ok(());
                }
                let request = Request::new(problem.shape, options, &device.gpu);
                let choose = || Plan::choose(&request, &device.gpu, options.kernel);
                let plan = if options.kernel.is_some() { choose()? } else { plans.get_or_plan(&request, choose)? };
                // SAFETY: the caller's duty.
                unsafe { device.launch(problem, &plan, &request, to_locate, stream) }
            }
            Backend::Cpu { threads } => {
                check_cpu_options(options)?;
                cuda::check_host_memory(to_locate)?;
                // SAFETY: the caller's duty.
                unsafe { cpu::gemm(problem, *threads) };
                Ok(())
            }
            Backend::Model(gpu) => Err(super::runs_nothing(gpu)),
        }
    }

    fn explain_product(&self, problem: &GemmProblem, options: &Options) -> Result<Explanation> {
        self.explain(options, problem.shape.is_empty(), |gpu| {
            let request = Request::new(problem.shape, options, gpu);
            Ok(Explanation::of_plan(&Plan::choose(&request, gpu, options.kernel)?, &request))
        })
    }
}
