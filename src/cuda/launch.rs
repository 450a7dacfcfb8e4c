//! Starts launches.

use std::ffi::c_void;
use std::ptr;

use cudarc::driver::sys::CUfunction;

use super::config::with_config;
use super::device::Device;
use super::driver::{TensorMap, call};
use super::stream::Stream;
use super::tensor_map::encode;
use crate::arch::{Grid, Launch, MOST_MAPS};
use crate::types::Result;

/// A loaded kernel with all that it takes. A call readies each of its launches before it starts the first, so that a
/// failure leaves nothing launched.
pub(crate) struct ReadyLaunch {
    function: CUfunction,
    grid: Grid,
    params: Box<dyn Send + Sync>,
    maps: [TensorMap; MOST_MAPS],
}

// SAFETY: a kernel's handle may be used from any thread.
unsafe impl Send for ReadyLaunch {}
// SAFETY: as above.
unsafe impl Sync for ReadyLaunch {}

/// The context that `enter` chose must be current for these.
impl Device {
    pub fn ready(&self, Launch { program, grid, params, maps: specs }: Launch) -> Result<ReadyLaunch> {
        let mut maps = [TensorMap::default(); MOST_MAPS];
        for (index, spec) in specs.iter().enumerate() {
            let Some(spec) = spec else { continue };
            maps[index] =
                if index > 0 && specs[index - 1] == Some(*spec) { maps[index - 1] } else { encode(self.driver, spec)? };
        }
        let grid = Grid { dependent: grid.dependent && self.has_dependent_launch, ..grid };
        Ok(ReadyLaunch { function: self.function(&program)?, grid, params, maps })
    }

    /// # Safety
    /// The memory that the parameters name must stay valid until the stream has run the kernel.
    pub unsafe fn start(&self, launch: &ReadyLaunch, stream: Stream) -> Result<()> {
        let arguments: [*const c_void; 2] = [ptr::from_ref(&*launch.params).cast(), launch.maps.as_ptr().cast()];
        // SAFETY: the kernel's parameters are generated from ours, and the driver copies them.
        with_config(&launch.grid, stream.0.cast(), |config| unsafe {
            call!(self.driver, cuLaunchKernelEx(config, launch.function, arguments.as_ptr(), ptr::null_mut()))
        })
    }
}
