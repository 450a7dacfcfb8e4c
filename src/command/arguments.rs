//! What the command takes.

use clap::{Args, Parser, value_parser};

use super::layer::Layer;
use super::product::Size;
use crate::types::{NamedFormat, Options};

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
    /// Show how D[M, N] = A[M, K] * B[N, K]^T would run in FP8, or a layer in any format, with dependent launch on.
    Explain {
        #[command(flatten)]
        call: Call,
        /// The GPU's ordinal.
        #[arg(long, default_value_t = 0)]
        device: u32,
        /// Plan for a model of this card, which needs no GPU: a100, rtx3090, l40s, rtx4090, h100, h100pcie, h20, h200, b200, rtx5090,
        /// rtxpro6000 or spark.
        #[arg(long, conflicts_with = "device")]
        gpu: Option<String>,
    },
    /// Compute that product on random data, check it and time it. It may fill a third of the host's memory, and on the
    /// CPU, M x N x K may be 2^39. A layer has that limit on a GPU too, as the CPU checks it.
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

fn parse_format(text: &str) -> Result<NamedFormat, String> {
    let names = || NamedFormat::all().into_iter().map(|format| format.name).collect::<Vec<_>>().join(", ");
    let found = NamedFormat::all().into_iter().find(|format| format.name.eq_ignore_ascii_case(text));
    found.ok_or_else(|| format!("it must be one of {}", names()))
}

#[derive(Args)]
pub struct Call {
    #[command(flatten)]
    pub size: Size,
    /// In place of the product, a linear layer from 16-bit tokens, with weights in this format, such as int4_32 or gguf_q4_k.
    #[arg(long, value_parser = parse_format)]
    format: Option<NamedFormat>,
    /// A whole layer of so many gated experts, by default in fp8. K is then the tokens' width, and N an expert's.
    #[arg(long, requires = "top_k", value_parser = value_parser!(u32).range(1..))]
    experts: Option<u32>,
    /// How many of them each token chooses, at random.
    #[arg(long, requires = "experts")]
    top_k: Option<u32>,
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
    /// `None` for the bare product.
    pub fn layer(&self) -> Option<Layer> {
        let experts = self.experts.zip(self.top_k).map(<[u32; 2]>::from);
        let format = self.format.clone().or_else(|| experts.and(parse_format("fp8").ok()))?;
        Some(Layer { size: self.size, format, experts })
    }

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
