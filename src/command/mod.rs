//! The `ferrogemm` command. It is part of the library, so that a package with both holds the kernels once.

mod arguments;
mod check;
mod layer;
mod problems;
mod product;
mod run;
mod target;

use std::ffi::OsString;
use std::io::{self, Write};

use arguments::{Call, Command, Device};
use clap::Parser;
use target::Result;

use crate::arch::{Explanation, kernel_names};
use crate::context::arena::{ALIGNMENT, Arena};
use crate::context::{Context, ContextInfo, device_count, driver_version};
use crate::types::ErrorKind;

/// Runs the `ferrogemm` command, and returns its exit status. The first argument is the program's name.
pub fn run_command(arguments: impl IntoIterator<Item = OsString>) -> u8 {
    let command = match Command::try_parse_from(arguments) {
        Ok(command) => command,
        Err(usage) => return usage.print().map_or(1, |()| usage.exit_code() as u8),
    };
    match execute(command, &mut io::stdout()) {
        Err(error)
            if error.downcast_ref::<io::Error>().is_none_or(|error| error.kind() != io::ErrorKind::BrokenPipe) =>
        {
            eprintln!("ferrogemm: {error}");
            1
        }
        _ => 0,
    }
}

fn explain(call: &Call, context: &Context, out: &mut impl Write) -> Result<Explanation> {
    let (what, explanation) = match call.layer() {
        Some(layer) => {
            (layer.to_string(), context.explain_with(&*layer.problem(&mut Arena::at(ALIGNMENT)), call.options())?)
        }
        None => (call.size.to_string(), context.explain_gemm(&call.size.gemm([0; 5], call.options()))?),
    };
    writeln!(out, "{what} on {}", context.info().name)?;
    writeln!(out, "Path: {}\nKernel: {}\n{}", explanation.path, explanation.kernel, explanation.text)?;
    Ok(explanation)
}

fn execute(command: Command, out: &mut impl Write) -> Result<()> {
    match command {
        Command::Info => info(out),
        Command::Check { device } => {
            versions(out)?;
            let context = Context::cuda(device)?;
            writeln!(out, "GPU {device}: {}", described(&context))?;
            check::check(&context, out)
        }
        Command::Explain { call, device, gpu } => {
            let context = match gpu {
                Some(model) => Context::model(&model)?,
                None => {
                    Context::cuda(device).map_err(|error| format!("{error}; to plan without a GPU, pass --gpu h100"))?
                }
            };
            let explanation = explain(&call, &context, out)?;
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
            let (plan, target) = (explain(&call, &context, out)?, target::Target::new(ordinal)?);
            match call.layer() {
                Some(layer) => run::run_layer(&context, &target, &layer, call.options(), plan.workspace_bytes, out),
                None => run::run(&context, &target, call.size, call.options(), out),
            }
        }
    }
}

fn versions(out: &mut impl Write) -> io::Result<()> {
    writeln!(out, "ferrogemm {}", env!("CARGO_PKG_VERSION"))?;
    match driver_version() {
        Ok((major, minor)) => writeln!(out, "Driver: for CUDA {major}.{minor}"),
        Err(error) => writeln!(out, "Driver: missing or unusable, so only the CPU context works ({error})"),
    }
}

fn described(context: &Context) -> String {
    let ContextInfo { name, path, compute_capability: (major, minor), sm_count, remark } = context.info();
    format!("{name}, compute capability {major}.{minor}, {sm_count} SMs, path {path}\n{remark}").trim_end().to_owned()
}

fn info(out: &mut impl Write) -> Result<()> {
    versions(out)?;
    for device in 0..device_count().unwrap_or(0) {
        let text = Context::cuda(device).and_then(|context| context.preload().map(|()| described(&context)));
        writeln!(out, "GPU {device}: {}", text.unwrap_or_else(|error| format!("not usable: {error}")))?;
    }
    writeln!(out, "CPU: path {}", Context::cpu(0).info().path)?;
    Ok(writeln!(out, "Kernels: {}", kernel_names().join(" "))?)
}
