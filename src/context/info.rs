//! What the library tells about itself and a context.

use super::backend::Context;
use crate::arch::path_of;
use crate::cuda::{Driver, facts};
use crate::types::{Gpu, Path, Result};

pub(super) const CPU_PATH: &str = "cpu";

/// The number of GPUs. This starts the driver, so do not call it before a fork.
pub fn device_count() -> Result<u32> {
    Driver::start()?.device_count()
}

/// The newest CUDA version that the driver runs, as major and minor. This starts the driver.
pub fn driver_version() -> Result<(u32, u32)> {
    Driver::start()?.version()
}

/// Describes a GPU without making a context on it, which would take some of its memory. This starts the driver.
pub fn device_info(device: u32) -> Result<ContextInfo> {
    Ok(ContextInfo::of_gpu(&facts::of_card(device, Path::from_environment()?)?))
}

/// The device behind a context.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContextInfo {
    /// The card's name, or `CPU`.
    pub name: String,
    /// Its kernels: the name of a [`Path`], `cpu`, or `none` for a card that is not supported.
    pub path: &'static str,
    /// Major and minor; zeros for the CPU.
    pub compute_capability: (u32, u32),
    /// 0 for the CPU.
    pub sm_count: u32,
    /// Why a context has not the path that its card should have. Else it is empty.
    pub remark: String,
}

impl ContextInfo {
    fn of_gpu(gpu: &Gpu) -> Self {
        let (name, remark) = (gpu.name.clone(), gpu.demotion.clone().unwrap_or_default());
        Self { name, path: path_of(gpu), compute_capability: gpu.capability, sm_count: gpu.sms, remark }
    }
}

impl Context {
    /// Describes the device.
    pub fn info(&self) -> ContextInfo {
        let cpu = || ContextInfo {
            name: "CPU".to_owned(),
            path: CPU_PATH,
            compute_capability: (0, 0),
            sm_count: 0,
            remark: String::new(),
        };
        self.planner().map_or_else(cpu, |planner| ContextInfo::of_gpu(&planner.gpu))
    }
}
