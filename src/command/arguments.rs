//! What the command takes.

use clap::{Args, Parser};

use super::product::Size;
use crate::types::Options;

/// Block-scaled FP8, FP4 and 16-bit matrix products for LLM engines.
#[derive(Parser)]
#[command(name = "ferrogemm", version)]
pub enum Command {
    /// Show the driver, the cards, the kernels, and what is missing.
    Info,
    /// Run a small problem of every operation on a GPU, compare it with the CPU, and print a report to paste into a bug.
    Check {
        /// The GPU's ordinal.
        #[arg(long, default_value_t = 0)]
        device: u32,
    },
    /// Show how D[M, N] = A[M, K] * B[N, K]^T would run in FP8, with dependent launch on.
    Explain {
        #[command(flatten)]
        call: Call,
        /// The GPU's ordinal.
        #[arg(long, default_value_t = 0)]
        device: u32,
        /// Plan for a model of this card, which needs no GPU: a100, rtx3090, l40s, rtx4090, h100, h200, b200, rtx5090,
        /// rtxpro6000 or spark.
        #[arg(long, conflicts_with = "device")]
        gpu: Option<String>,
    },
    /// Compute that product on random data, check it and time it. It may fill a third of the host's memory, and on the
    /// CPU, M x N x K may be 2^39.
    Run {
        #[command(flatten)]
        call: Call,
        /// A GPU's ordinal, or cpu. Without it, GPU 0; a machine with no GPU uses the CPU context, and says so.
        #[arg(long, value_parser = parse_device)]
        device: Option<Device>,
    },
}

#[derive(Clone, Copy)]
pub enum Device {
    Cpu,
    Gpu(u32),
}

fn parse_device(text: &str) -> Result<Device, &'static str> {
    match text {
        "cpu" => Ok(Device::Cpu),
        _ => text.parse().map(Device::Gpu).map_err(|_| "it must be a GPU's ordinal, or cpu"),
    }
}

#[derive(Args)]
pub struct Call {
    #[command(flatten)]
    pub size: Size,
    /// The most SMs to occupy; 0 for all.
    #[arg(long, default_value_t = 0)]
    sm_budget: u32,
    /// Keep a row's bits the same for every M.
    #[arg(long)]
    batch_invariant: bool,
    /// Force a kernel: a name from `info`, or the settings that `explain` prints.
    #[arg(long)]
    kernel: Option<String>,
}

impl Call {
    pub fn options(&self) -> Options<'_> {
        let Self { sm_budget, batch_invariant, .. } = *self;
        Options {
            dependent_launch: true,
            batch_invariant,
            sm_budget,
            kernel: self.kernel.as_deref(),
            ..Options::default()
        }
    }
}
