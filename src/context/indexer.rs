//! The indexer's logits, and their schedule.

use super::{Context, Explanation, infallible};
use crate::cpu;
use crate::cuda::Stream;
use crate::plan::{self, IndexerPlan};
use crate::problem::{IndexerLogits, IndexerProblem, IndexerSchedule, PagedIndexerLogits, ScheduleProblem};
use crate::types::{Options, Result};

impl Context {
    /// Writes the logits of each query against its window of the keys.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn indexer_logits(&self, args: &IndexerLogits, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.logits(&IndexerProblem::new(args)?, &args.options, stream) }
    }

    /// Writes the logits of each query against its request's pages of keys.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn paged_indexer_logits(&self, args: &PagedIndexerLogits, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe { self.logits(&IndexerProblem::paged(args)?, &args.options, stream) }
    }

    /// Writes a schedule for [`paged_indexer_logits`](Self::paged_indexer_logits).
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn indexer_schedule(&self, args: &IndexerSchedule, stream: Stream) -> Result<()> {
        let (problem, options) = (&ScheduleProblem::new(args)?, &args.options);
        // SAFETY: the caller's duty.
        unsafe {
            self.execute(
                problem,
                options,
                stream,
                |device, options| {
                    plan::check_not_forced(options)
                        .and_then(|()| device.indexer_schedule(problem, options.dependent_launch, stream))
                },
                infallible(|_| cpu::indexer_schedule(problem)),
            )
        }
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`indexer_logits`](Self::indexer_logits).
    pub fn explain_indexer_logits(&self, args: &IndexerLogits) -> Result<Explanation> {
        self.explain_logits(&IndexerProblem::new(args)?, &args.options)
    }

    /// The same for [`paged_indexer_logits`](Self::paged_indexer_logits).
    pub fn explain_paged_indexer_logits(&self, args: &PagedIndexerLogits) -> Result<Explanation> {
        self.explain_logits(&IndexerProblem::paged(args)?, &args.options)
    }

    unsafe fn logits(&self, problem: &IndexerProblem, options: &Options, stream: Stream) -> Result<()> {
        // SAFETY: the caller's duty.
        unsafe {
            self.execute(
                problem,
                options,
                stream,
                |device, options| {
                    device.indexer_logits(
                        problem,
                        &IndexerPlan::new(problem, options, &device.gpu)?,
                        options.dependent_launch,
                        stream,
                    )
                },
                infallible(|threads| cpu::indexer_logits(problem, threads)),
            )
        }
    }

    fn explain_logits(&self, problem: &IndexerProblem, options: &Options) -> Result<Explanation> {
        self.explain(problem, options, |gpu| {
            Ok(Explanation::of_indexer(&IndexerPlan::new(problem, options, gpu)?, gpu))
        })
    }
}
