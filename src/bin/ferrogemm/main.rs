//! The `ferrogemm` command.

mod product;
mod run;
mod target;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{Args, Parser};
use ferrogemm::{Context, ErrorKind, Explanation, Options};
use product::Size;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Block-scaled FP8, FP4 and 16-bit matrix products for LLM engines.
#[derive(Parser)]
#[command(name = "ferrogemm", version)]
enum Command {
    /// Show the driver, the cards, the kernels, and what is missing.
    Info,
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
enum Device {
    Cpu,
    Gpu(u32),
}

fn parse_device(text: &str) -> std::result::Result<Device, &'static str> {
    match text {
        "cpu" => Ok(Device::Cpu),
        _ => text.parse().map(Device::Gpu).map_err(|_| "it must be a GPU's ordinal, or cpu"),
    }
}

#[derive(Args)]
struct Call {
    #[command(flatten)]
    size: Size,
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
    fn options(&self) -> Options<'_> {
        let mut options = Options::default();
        options.dependent_launch = true;
        options.batch_invariant = self.batch_invariant;
        options.sm_budget = self.sm_budget;
        options.kernel = self.kernel.as_deref();
        options
    }

    fn explain(&self, context: &Context, out: &mut impl Write) -> Result<Explanation> {
        let explanation = context.explain_gemm(&self.size.gemm([0; 5], self.options()))?;
        writeln!(out, "{} on {}", self.size, context.info().name)?;
        writeln!(out, "Path: {}\nKernel: {}\n{}", explanation.path, explanation.kernel, explanation.text)?;
        Ok(explanation)
    }
}

fn main() -> ExitCode {
    match execute(Command::parse(), &mut io::stdout()) {
        Err(error)
            if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) =>
        {
            eprintln!("ferrogemm: {error}");
            ExitCode::FAILURE
        }
        _ => ExitCode::SUCCESS,
    }
}

fn execute(command: Command, out: &mut impl Write) -> Result<()> {
    match command {
        Command::Info => info(out),
        Command::Explain { call, device, gpu } => {
            let context = match gpu {
                Some(model) => Context::model(&model)?,
                None => {
                    Context::cuda(device).map_err(|error| format!("{error}; to plan without a GPU, pass --gpu h100"))?
                }
            };
            let explanation = call.explain(&context, out)?;
            writeln!(out, "Workspace: {} bytes", explanation.workspace_bytes)?;
            if explanation.estimated_microseconds > 0.0 {
                writeln!(out, "Estimate: {:.1} us", explanation.estimated_microseconds)?;
            }
            Ok(())
        }
        Command::Run { call, device } => {
            let (context, ordinal) = match device {
                Some(Device::Cpu) => (Context::cpu(0), None),
                Some(Device::Gpu(ordinal)) => (Context::cuda(ordinal)?, Some(ordinal)),
                None => match Context::cuda(0) {
                    Err(error) if error.kind() == ErrorKind::NoDevice => {
                        writeln!(out, "Using the CPU context ({error}).")?;
                        (Context::cpu(0), None)
                    }
                    context => (context?, Some(0)),
                },
            };
            call.explain(&context, out)?;
            run::run(&context, &target::Target::new(ordinal)?, call.size, call.options(), out)
        }
    }
}

fn info(out: &mut impl Write) -> Result<()> {
    writeln!(out, "ferrogemm {}", env!("CARGO_PKG_VERSION"))?;
    match ferrogemm::driver_version() {
        Ok((major, minor)) => writeln!(out, "Driver: for CUDA {major}.{minor}")?,
        Err(error) => writeln!(out, "Driver: missing or unusable, so only the CPU context works ({error})")?,
    }
    for device in 0..ferrogemm::device_count().unwrap_or(0) {
        let described = Context::cuda(device).and_then(|context| {
            let (info, (major, minor)) = (context.info(), context.info().compute_capability);
            context.preload()?;
            Ok(format!("{}, compute capability {major}.{minor}, {} SMs, path {}", info.name, info.sm_count, info.path))
        });
        writeln!(out, "GPU {device}: {}", described.unwrap_or_else(|error| format!("not usable: {error}")))?;
    }
    writeln!(out, "CPU: path {}", Context::cpu(0).info().path)?;
    Ok(writeln!(out, "Kernels: {}", ferrogemm::kernel_names().join(" "))?)
}
