//! Makes a context on a GPU.

use super::backend::{Backend, Card, Context};
use crate::arch::Planner;
use crate::cuda::{Device, facts};
use crate::types::{Cache, Error, Path, Result};

impl Context {
    /// A context on the primary CUDA context of a GPU, which is the one that the CUDA runtime and PyTorch use, and on
    /// its green contexts.
    /// It takes the path that `FERROGEMM_PATH` names, or else the card's best. For [`Path::Sm120`] it first runs a few
    /// small products, and takes [`Path::Portable`] if one is wrong.
    pub fn cuda(device: u32) -> Result<Self> {
        Self::open(device, Path::from_environment()?)
    }

    /// The same on this path, whatever the environment says.
    pub fn cuda_on_path(device: u32, path: Path) -> Result<Self> {
        Self::open(device, Some(path))
    }

    fn open(ordinal: u32, path: Option<Path>) -> Result<Self> {
        let opened = Device::open(ordinal, path).map(Self::on_device);
        if !facts::of_card(ordinal, path).is_ok_and(|gpu| gpu.path == Some(Path::Sm120)) {
            return opened;
        }
        let checked = opened
            .map_err(|error| error.to_string())
            .and_then(|context| context.check_known_answers().map(|()| context));
        checked.or_else(|why| {
            let why = format!("sm120 failed its check on this card: {why}");
            // After a fault, or with no memory left, the portable path is no remedy either.
            Self::demoted(ordinal, &why).map_err(|error| {
                Error::new(
                    error.kind(),
                    format!("{why}; and then {error}. FERROGEMM_PATH=portable leaves out that check"),
                )
            })
        })
    }

    fn demoted(ordinal: u32, why: &str) -> Result<Self> {
        let mut device = Device::open(ordinal, Some(Path::Portable))?;
        device.round_trip(&mut [0], |_, _| Ok(()))?;
        device.gpu.demotion = Some(format!("The path is portable, because {why}."));
        Ok(Self::on_device(device))
    }

    fn on_device(device: Device) -> Self {
        Self(Backend::Cuda(Box::new(Card { planner: Planner::new(device.gpu.clone()), device, recent: Cache::new() })))
    }
}
