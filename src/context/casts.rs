//! Quantising, its inverse, and converting scales.

use super::{Backend, Context, Explanation, check_cpu_options};
use crate::cpu;
use crate::cuda::{self, Stream};
use crate::plan::{self, CastPlan};
use crate::problem::{CastProblem, ConvertScales, Dequantize, Quantize};
use crate::types::{Options, Result};

impl Context {
    /// Writes a scale for each block of the values, and their codes.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn quantize(&self, args: &Quantize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.cast(&CastProblem::quantize(args)?, &args.options, stream) }
    }

    /// Writes codes times scales.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn dequantize(&self, args: &Dequantize, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.cast(&CastProblem::dequantize(args)?, &args.options, stream) }
    }

    /// Copies scales into another type or layout.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn convert_scales(&self, args: &ConvertScales, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.cast(&CastProblem::convert_scales(args)?, &args.options, stream) }
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`quantize`](Self::quantize).
    pub fn explain_quantize(&self, args: &Quantize) -> Result<Explanation> {
        let problem = CastProblem::quantize(args)?;
        self.explain(&args.options, problem.is_empty(), |gpu| {
            Ok(Explanation::of_cast(&CastPlan::new(&problem, &args.options, gpu)?))
        })
    }

    unsafe fn cast(&self, problem: &CastProblem, options: &Options, stream: Stream) -> Result<()> {
        problem.check_addresses()?;
        let views = problem.touched().filter(|_| !options.trust_pointers);
        match &self.0 {
            Backend::Model(gpu) => Err(super::runs_nothing(gpu)),
            Backend::Cuda { device, .. } if problem.is_empty() => plan::check_card(&device.gpu),
            Backend::Cuda { device, .. } => {
                let plan = plan::check_card(&device.gpu).and_then(|()| CastPlan::new(problem, options, &device.gpu))?;
                // SAFETY: the caller's duty.
                unsafe { device.launch_cast(problem, &plan, options.dependent_launch, views, stream) }
            }
            Backend::Cpu { threads } => {
                check_cpu_options(options).and_then(|()| cuda::check_host_memory(views))?;
                // SAFETY: the caller's duty.
                unsafe { cpu::cast(problem, *threads) };
                Ok(())
            }
        }
    }
}
