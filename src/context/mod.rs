//! The public API: a context for one device, and the operations on it.

mod cache;
mod casts;
mod info;
mod products;

use std::num::NonZeroUsize;

use cache::PlanCache;
pub use info::{ContextInfo, Explanation, device_count, device_info, driver_version};

use crate::cuda::Device;
use crate::plan;
use crate::types::{Error, Gpu, Options, Result, invalid, unsupported};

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

    fn explain(
        &self,
        options: &Options,
        is_empty: bool,
        on_gpu: impl FnOnce(&Gpu) -> Result<Explanation>,
    ) -> Result<Explanation> {
        let Some(gpu) = self.gpu() else {
            return check_cpu_options(options).map(|()| Explanation::of_cpu());
        };
        plan::check_card(gpu)?;
        if is_empty { Ok(Explanation::of_nothing()) } else { on_gpu(gpu) }
    }

    fn gpu(&self) -> Option<&Gpu> {
        match &self.0 {
            Backend::Cuda { device, .. } => Some(&device.gpu),
            Backend::Model(gpu) => Some(gpu),
            Backend::Cpu { .. } => None,
        }
    }
}

fn runs_nothing(gpu: &Gpu) -> Error {
    invalid!("the context is a model of an {}, which only answers queries", gpu.name)
}

fn check_cpu_options(options: &Options) -> Result<()> {
    match options.kernel {
        None | Some(info::CPU_PATH) => Ok(()),
        Some(kernel) => Err(unsupported!("the kernel {kernel:?} is forced, but the context is for the CPU")),
    }
}
