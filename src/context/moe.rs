//! A mixture-of-experts layer and its stages. Only the CPU context runs them so far.

use super::{Context, Explanation};
use crate::cpu;
use crate::cuda::Stream;
use crate::problem::{
    CombineProblem, GateUpProblem, Moe, MoeCombine, MoeGateUp, MoeProblem, MoeRoute, Problem, RouteProblem,
    only_on_the_cpu,
};
use crate::types::{Options, Result};

const LAYER: &str = "a mixture-of-experts layer or its stages";

impl Context {
    /// Writes each token's weighted sum over its experts of down(swiglu(gate_up(token))). The bits are those of the
    /// stages, with a [`grouped_gemm`](Self::grouped_gemm) into the output's type as the second product.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn moe(&self, args: &Moe, stream: Stream) -> Result<()> {
        let run = |problem: &MoeProblem| {
            // SAFETY: the caller's duty.
            self.on_cpu(problem, &args.options, stream, |threads| unsafe { cpu::moe(problem, threads) })
        };
        self.with_scratch(&args.options, |scratch| MoeProblem::new(args, scratch), run)
    }

    /// Sorts the tokens' choices into rows by expert, with no padding.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn moe_route(&self, args: &MoeRoute, stream: Stream) -> Result<()> {
        let problem = &RouteProblem::new(args)?;
        // SAFETY: the caller's duty.
        self.on_cpu(problem, &args.options, stream, |_| unsafe { cpu::route(problem) })
    }

    /// Multiplies each row's token by its expert's gate and up weights, and writes the activation.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn moe_gate_up(&self, args: &MoeGateUp, stream: Stream) -> Result<()> {
        let problem = &GateUpProblem::new(args)?;
        // SAFETY: the caller's duty.
        self.on_cpu(problem, &args.options, stream, |threads| unsafe { cpu::gate_up(problem, threads) })
    }

    /// Writes each token's weighted sum of its rows.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn moe_combine(&self, args: &MoeCombine, stream: Stream) -> Result<()> {
        let problem = &CombineProblem::new(args)?;
        // SAFETY: the caller's duty.
        self.on_cpu(problem, &args.options, stream, |threads| unsafe { cpu::combine(problem, threads) })
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`moe`](Self::moe).
    pub fn explain_moe(&self, args: &Moe) -> Result<Explanation> {
        MoeProblem::new(args, 0)?;
        if self.gpu().is_some() {
            return Err(only_on_the_cpu(LAYER));
        }
        super::check_cpu_options(&args.options).map(|()| Explanation::of_cpu())
    }

    fn on_cpu(&self, problem: &impl Problem, options: &Options, stream: Stream, run: impl FnOnce(usize)) -> Result<()> {
        self.execute(problem, options, stream, |_, _| Err(only_on_the_cpu(LAYER)), run)
    }
}
