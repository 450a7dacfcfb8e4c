//! Quantising, its inverse, converting scales, and repacking FP4.

use super::{Context, Explanation, infallible};
use crate::cpu;
use crate::cuda::{Device, Stream};
use crate::plan::CastPlan;
use crate::problem::{CastProblem, ConvertScales, Dequantize, Quantize, RepackFp4, RepackProblem};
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

    /// Rewrites FP4 weights in a layout that the kernels expand faster.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn repack_fp4(&self, args: &RepackFp4, stream: Stream) -> Result<()> {
        let (problem, options) = (&RepackProblem::new(args)?, &args.options);
        // SAFETY: the caller's duty.
        unsafe {
            let on_gpu = |device: &Device, options: &Options| {
                let plan = CastPlan::of_repack(problem, options, &device.gpu)?;
                device.start(&device.prepare_repack_fp4(problem, &plan, options.dependent_launch)?, stream)
            };
            self.execute(problem, options, stream, on_gpu, infallible(|threads| cpu::repack_fp4(problem, threads)))
        }
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`quantize`](Self::quantize).
    pub fn explain_quantize(&self, args: &Quantize) -> Result<Explanation> {
        let problem = CastProblem::quantize(args)?;
        self.explain(&problem, &args.options, |gpu| {
            Ok(Explanation::of_cast(&CastPlan::new(&problem, &args.options, gpu)?, gpu))
        })
    }

    unsafe fn cast(&self, problem: &CastProblem, options: &Options, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe {
            self.execute(
                problem,
                options,
                stream,
                |device, options| {
                    let plan = CastPlan::new(problem, options, &device.gpu)?;
                    match problem.groups {
                        None => device.start(&device.prepare_cast(problem, &plan, options.dependent_launch)?, stream),
                        Some(_) => {
                            device.start(&device.prepare_group_cast(problem, &plan, options.dependent_launch)?, stream)
                        }
                    }
                },
                infallible(|threads| cpu::cast(problem, threads)),
            )
        }
    }
}
