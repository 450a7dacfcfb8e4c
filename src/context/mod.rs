//! The public API: a context for one device, and the operations on it.

mod cache;
mod casts;
mod indexer;
mod info;
mod linear;
mod moe;
mod moe_stages;
mod prenorm;
mod products;
mod recent;

use std::num::NonZeroUsize;

pub use info::{ContextInfo, Explanation, device_count, device_info, driver_version};
use recent::Recent;

use crate::cuda::{self, Device, Stream};
use crate::plan::{self, Plan, Request};
use crate::problem::{GemmShape, Problem, Steps};
use crate::types::{Gpu, Options, Path, Result, invalid, unsupported};

/// Where operations run: one GPU, or the CPU. Any thread may use it at any time.
pub struct Context(Backend);

enum Backend {
    Cuda { device: Device, recent: Recent },
    Cpu { threads: usize },
    Model(Gpu),
}

impl Context {
    /// A context on the primary CUDA context of a GPU, which is the one that the CUDA runtime and PyTorch use, and on
    /// its green contexts.
    /// It takes the path that `FERROGEMM_PATH` names, or else the card's best.
    pub fn cuda(device: u32) -> Result<Self> {
        Self::open(device, Path::from_environment()?)
    }

    /// The same on this path, whatever the environment says.
    pub fn cuda_on_path(device: u32, path: Path) -> Result<Self> {
        Self::open(device, Some(path))
    }

    fn open(device: u32, path: Option<Path>) -> Result<Self> {
        Ok(Self(Backend::Cuda { device: Device::open(device, path)?, recent: Recent::new() }))
    }

    /// A context that computes on host memory, with up to `threads` threads; 0 for one on each core.
    pub fn cpu(threads: usize) -> Self {
        let threads = NonZeroUsize::new(threads).or_else(|| std::thread::available_parallelism().ok());
        Self(Backend::Cpu { threads: threads.map_or(1, NonZeroUsize::get) })
    }

    /// A context that answers queries as a card of this model would, and runs nothing. The models are `a100`, `rtx3090`,
    /// `l40s`, `rtx4090`, `h100`, `h200`, `b200`, `rtx5090`, `rtxpro6000` and `spark`.
    pub fn model(gpu: &str) -> Result<Self> {
        Ok(Self(Backend::Model(Gpu::model(gpu)?.on_path(Path::from_environment()?)?)))
    }

    /// The same on this path, whatever the environment says.
    pub fn model_on_path(gpu: &str, path: Path) -> Result<Self> {
        Ok(Self(Backend::Model(Gpu::model(gpu)?.on_path(Some(path))?)))
    }

    /// Loads every kernel now, so that no later call has to. Loading can wait for running kernels.
    pub fn preload(&self) -> Result<()> {
        match &self.0 {
            Backend::Cuda { device, .. } => plan::check_card(&device.gpu).and_then(|()| device.preload()),
            _ => Ok(()),
        }
    }

    /// Makes the checks that every operation needs. `on_gpu` runs in the stream's CUDA context, with options that suit
    /// its SMs, and `on_cpu` gets the number of threads. Neither is called if there is nothing to write.
    fn execute(
        &self,
        problem: &impl Problem,
        options: &Options,
        stream: Stream,
        on_gpu: impl FnOnce(&Device, &Options) -> Result<()>,
        on_cpu: impl FnOnce(usize) -> Result<()>,
    ) -> Result<()> {
        problem.check_addresses()?;
        match &self.0 {
            Backend::Model(gpu) => {
                Err(invalid!("the context is a model of the {}, which only answers queries", gpu.name))
            }
            Backend::Cuda { device, .. } if problem.is_empty() => plan::check_card(&device.gpu),
            Backend::Cuda { device, .. } => {
                plan::check_card(&device.gpu)?;
                let (_current, options) = device.enter(stream, options)?;
                check_memory(device, problem, &options, stream).and_then(|()| on_gpu(device, &options))
            }
            Backend::Cpu { threads } => {
                check_cpu_options(options)?;
                cuda::check_host_memory(problem.touched().filter(|_| !options.trust_pointers))?;
                if problem.is_empty() { Ok(()) } else { on_cpu(*threads) }
            }
        }
    }

    /// Lays the steps out in scratch memory, and runs them. On a GPU that is the caller's workspace.
    fn with_scratch<P: Steps>(
        &self,
        options: &Options,
        lay_out: impl Fn(usize) -> Result<P>,
        run: impl FnOnce(&P) -> Result<()>,
    ) -> Result<()> {
        if self.gpu().is_some() {
            return run(&lay_out(options.workspace.address)?);
        }
        let (bytes, mut memory) = (lay_out(0)?.scratch_bytes() as usize, Vec::<u128>::new());
        let no_room = |_| unsupported!("these arguments need {bytes} bytes of scratch memory, which the host lacks");
        memory.try_reserve_exact(bytes.div_ceil(size_of::<u128>())).map_err(no_room)?;
        memory.resize(memory.capacity(), 0);
        run(&lay_out(memory.as_mut_ptr().expose_provenance())?)
    }

    fn explain(
        &self,
        problem: &impl Problem,
        options: &Options,
        on_gpu: impl FnOnce(&Gpu) -> Result<Explanation>,
    ) -> Result<Explanation> {
        let Some(gpu) = self.gpu() else {
            return check_cpu_options(options).map(|()| Explanation::of_cpu());
        };
        plan::check_card(gpu)?;
        if problem.is_empty() { Ok(Explanation::of_nothing()) } else { on_gpu(gpu) }
    }

    /// The context is not for the CPU.
    fn plan(&self, shape: GemmShape, options: &Options, gpu: &Gpu) -> Result<(Plan, Request)> {
        let request = Request::new(shape, options, gpu);
        let plan = match &self.0 {
            Backend::Cuda { recent, .. } => recent.plan(&request, gpu, options.kernel),
            _ => Plan::choose(&request, gpu, options.kernel),
        };
        Ok((plan?, request))
    }

    fn gpu(&self) -> Option<&Gpu> {
        match &self.0 {
            Backend::Cuda { device, .. } => Some(&device.gpu),
            Backend::Model(gpu) => Some(gpu),
            Backend::Cpu { .. } => None,
        }
    }
}

/// Within `Device::enter`.
fn check_memory(device: &Device, problem: &impl Problem, options: &Options, stream: Stream) -> Result<()> {
    if options.trust_pointers { Ok(()) } else { device.check_reach(problem, stream) }
}

/// Likewise.
fn check_workspace(
    device: &Device,
    problem: &impl Problem,
    options: &Options,
    bytes: i64,
    stream: Stream,
) -> Result<()> {
    let workspace = problem.claim_workspace(options.workspace, bytes)?;
    if options.trust_pointers { Ok(()) } else { device.check_view(&workspace, true, stream) }
}

/// For work on the CPU that has nothing to refuse.
fn infallible(work: impl FnOnce(usize)) -> impl FnOnce(usize) -> Result<()> {
    |threads| {
        work(threads);
        Ok(())
    }
}

fn check_cpu_options(options: &Options) -> Result<()> {
    match options.kernel {
        None | Some(info::CPU_PATH) => Ok(()),
        Some(kernel) => Err(unsupported!("the kernel {kernel:?} is forced, but the context is for the CPU")),
    }
}
