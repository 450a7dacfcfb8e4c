//! The public API: a context for one device, and the operations on it.

mod cache;
mod info;

use std::num::NonZeroUsize;

use cache::PlanCache;
pub use info::{ContextInfo, Explanation, device_count, device_info, driver_version};

use crate::cpu;
use crate::cuda::{self, Device, Stream};
use crate::plan::{self, Plan, Request};
use crate::problem::{Gemm, GemmProblem};
use crate::types::{Gpu, Options, Result, invalid, unsupported};

/// Where operations run: one GPU, or the CPU. Any thread may use it at any time.
pub struct Context(Backend);

enum Backend {
    Cuda { device: Device, plans: PlanCache },
    Cpu { threads: usize },
    Model(Gpu),
}

impl Context {
    /// A context on the primary CUDA context of a GPU, which is the one that the CUDA runtime and PyTorch use.
    pub fn cuda(device: u32) -> Result<Self> {
        Ok(Self(Backend::Cuda { device: Device::open(device)?, plans: PlanCache::new() }))
    }

    /// A context that computes on host memory, with up to `threads` threads; 0 for one on each core.
    pub fn cpu(threads: usize) -> Self {
        let threads = NonZeroUsize::new(threads).or_else(|| std::thread::available_parallelism().ok());
        Self(Backend::Cpu { threads: threads.map_or(1, NonZeroUsize::get) })
    }

    /// A context that answers queries as a card of this model would (`h100` or `h200`), and runs nothing.
    pub fn model(gpu: &str) -> Result<Self> {
        Ok(Self(Backend::Model(Gpu::model(gpu)?)))
    }

    /// Loads every kernel now, so that no later call has to. Loading can wait for running kernels.
    pub fn preload(&self) -> Result<()> {
        match &self.0 {
            Backend::Cuda { device, .. } => plan::check_card(&device.gpu).and_then(|()| device.preload()),
            _ => Ok(()),
        }
    }

    /// D = A·Bᵀ + bias + C. A CUDA context queues it on `stream`; a CPU context returns when it is done.
    ///
    /// # Safety
    /// Each tensor must describe memory that stays valid until the work is done. Nothing else may write the inputs
    /// or use `d` meanwhile. `stream` must be a live stream of this GPU's primary context.
    pub unsafe fn gemm(&self, args: &Gemm, stream: Stream) -> Result<()> {
        let (problem, options) = (GemmProblem::new(args)?, &args.options);
        problem.check_addresses()?;
        let to_locate = problem.touched().filter(|_| !options.trust_pointers);
        match &self.0 {
            Backend::Cuda { device, plans } => {
                plan::check_card(&device.gpu)?;
                if problem.shape.is_empty() {
                    return Ok(());
                }
                let request = Request::new(problem.shape, options, &device.gpu);
                let choose = || Plan::choose(&request, &device.gpu, options.kernel);
                let plan = if options.kernel.is_some() { choose()? } else { plans.get_or_plan(&request, choose)? };
                // SAFETY: the caller's duty.
                unsafe { device.launch(&problem, &plan, &request, to_locate, stream) }
            }
            Backend::Cpu { threads } => {
                check_cpu_options(options)?;
                cuda::check_host_memory(to_locate)?;
                // SAFETY: the caller's duty.
                unsafe { cpu::gemm(&problem, *threads) };
                Ok(())
            }
            Backend::Model(gpu) => {
                Err(invalid!("the context is a model of an {}, which only answers queries", gpu.name))
            }
        }
    }

    /// Says whether [`gemm`](Self::gemm) supports these arguments, what workspace it needs and how it would run.
    /// The pointers may be null, which counts as aligned.
    pub fn explain_gemm(&self, args: &Gemm) -> Result<Explanation> {
        let shape = GemmProblem::new(args)?.shape;
        let Some(gpu) = self.gpu() else {
            return check_cpu_options(&args.options).map(|()| Explanation::of_cpu());
        };
        plan::check_card(gpu)?;
        if shape.is_empty() {
            return Ok(Explanation::of_nothing());
        }
        let request = Request::new(shape, &args.options, gpu);
        Ok(Explanation::of_plan(&Plan::choose(&request, gpu, args.options.kernel)?, &request))
    }

    fn gpu(&self) -> Option<&Gpu> {
        match &self.0 {
            Backend::Cuda { device, .. } => Some(&device.gpu),
            Backend::Model(gpu) => Some(gpu),
            Backend::Cpu { .. } => None,
        }
    }
}

fn check_cpu_options(options: &Options) -> Result<()> {
    match options.kernel {
        None | Some(info::CPU_PATH) => Ok(()),
        Some(kernel) => Err(unsupported!("the kernel {kernel:?} is forced, but the context is for the CPU")),
    }
}
