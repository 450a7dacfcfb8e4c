//! The kinds of context.

use std::num::NonZeroUsize;
use std::sync::Arc;

use super::call::{Call, Relocation};
use crate::arch::Planner;
use crate::cuda::{Device, ReadyLaunch};
use crate::types::{Cache, Gpu, Path, Result};

/// Where operations run: one GPU, or the CPU. Any thread may use it at any time.
pub struct Context(pub(super) Backend);

pub(super) enum Backend {
    Cuda(Box<Card>),
    Cpu { threads: usize },
    Model(Planner),
}

pub(super) struct Card {
    pub device: Device,
    pub planner: Planner,
    /// An engine makes the same calls at every step, and most of a call's time on the host would go into checking its
    /// arguments and turning them into launches. They are found by their key's words.
    pub recent: Cache<Vec<u64>, Arc<Remembered>, 256>,
}

pub(super) struct Remembered {
    pub call: Call<ReadyLaunch>,
    /// Those of its key.
    pub addresses: Vec<usize>,
    /// Worked out once the call has come with other addresses.
    pub relocations: Option<Vec<Relocation>>,
    /// They were sought, and not found.
    pub is_immovable: bool,
}

impl Context {
    /// A context that computes on host memory, with up to `threads` threads; 0 for one on each core.
    pub fn cpu(threads: usize) -> Self {
        let threads = NonZeroUsize::new(threads).or_else(|| std::thread::available_parallelism().ok());
        Self(Backend::Cpu { threads: threads.map_or(1, NonZeroUsize::get) })
    }

    /// A context that answers queries as a card of this model would, and runs nothing. The models are `a100`, `rtx3090`,
    /// `l40s`, `rtx4090`, `h100`, `h100pcie`, `h20`, `h200`, `b200`, `rtx5090`, `rtxpro6000` and `spark`.
    pub fn model(gpu: &str) -> Result<Self> {
        Ok(Self(Backend::Model(Planner::new(Gpu::model(gpu)?.on_path(Path::from_environment()?)?))))
    }

    /// The same on this path, whatever the environment says.
    pub fn model_on_path(gpu: &str, path: Path) -> Result<Self> {
        Ok(Self(Backend::Model(Planner::new(Gpu::model(gpu)?.on_path(Some(path))?))))
    }

    /// Loads every kernel now, so that no later call has to. Loading can wait for running kernels.
    pub fn preload(&self) -> Result<()> {
        match &self.0 {
            Backend::Cuda(card) => card.device.gpu.check_supported().and_then(|()| card.device.preload()),
            _ => Ok(()),
        }
    }

    /// `None` for the CPU.
    pub(super) fn planner(&self) -> Option<&Planner> {
        match &self.0 {
            Backend::Cuda(card) => Some(&card.planner),
            Backend::Model(planner) => Some(planner),
            Backend::Cpu { .. } => None,
        }
    }
}
