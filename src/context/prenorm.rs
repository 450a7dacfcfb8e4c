//! The thin TF32 product.

use super::{Context, Explanation, infallible};
use crate::cpu;
use crate::cuda::Stream;
use crate::plan::PrenormPlan;
use crate::problem::{PrenormGemm, PrenormProblem};
use crate::types::Result;

impl Context {
    /// Writes D = A·Bᵀ with B rounded to TF32, and the sums of squares of A's rows.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn prenorm_gemm(&self, args: &PrenormGemm, stream: Stream) -> Result<()> {
        let (problem, options) = (&PrenormProblem::new(args)?, &args.options);
        // SAFETY: the caller's duty.
        unsafe {
            self.execute(
                problem,
                options,
                stream,
                |device, options| {
                    device.prenorm(
                        problem,
                        &PrenormPlan::new(problem, options, &device.gpu)?,
                        options.dependent_launch,
                        stream,
                    )
                },
                infallible(|threads| cpu::prenorm(problem, threads)),
            )
        }
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`prenorm_gemm`](Self::prenorm_gemm).
    pub fn explain_prenorm_gemm(&self, args: &PrenormGemm) -> Result<Explanation> {
        let problem = PrenormProblem::new(args)?;
        self.explain(&problem, &args.options, |gpu| {
            Ok(Explanation::of_prenorm(&PrenormPlan::new(&problem, &args.options, gpu)?, gpu))
        })
    }
}
