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
#[derive(Clone)]
pub(crate) struct ReadyLaunch {
    function: CUfunction,
    grid: Grid,
    pub params: Vec<usize>,
    /// A launch needs no alignment of them, and the allocator is slow to give it.
    maps: [[u64; 16]; MOST_MAPS],
}

// SAFETY: a kernel's handle may be used from any thread.
unsafe impl Send for ReadyLaunch {}
// SAFETY: as above.
unsafe impl Sync for ReadyLaunch {}

/// The context that `enter` chose must be current for these.
impl Device {
    pub fn ready(&self, Launch { program, grid, params, maps: specs }: Launch) -> Result<ReadyLaunch> {
        let mut maps = [[0; 16]; MOST_MAPS];
        for (index, spec) in specs.iter().enumerate() {
            let Some(spec) = spec else { continue };
            maps[index] = if index > 0 && specs[index - 1] == Some(*spec) {
                maps[index - 1]
            } else {
                encode(self.driver, spec)?.0
            };
        }
        let grid = Grid { dependent: grid.dependent && self.has_dependent_launch, ..grid };
        Ok(ReadyLaunch { function: self.function(&program)?, grid, params, maps })
    }

    /// Points one of its tensor maps at other memory, which is aligned alike.
    pub fn redirect_map(&self, launch: &mut ReadyLaunch, map: usize, address: usize) -> Result<()> {
        let mut aligned = TensorMap(launch.maps[map]);
        // SAFETY: the pointer is to a local, and the driver does not read the tensor.
        unsafe { call!(self.driver, cuTensorMapReplaceAddress(&mut aligned, address as *mut c_void))? };
        launch.maps[map] = aligned.0;
        Ok(())
    }

    /// # Safety
    /// The memory that the parameters name must stay valid until the stream has run the kernel.
    pub unsafe fn start(&self, launch: &ReadyLaunch, stream: Stream) -> Result<()> {
        let arguments: [*const c_void; 2] = [launch.params.as_ptr().cast(), launch.maps.as_ptr().cast()];
        // SAFETY: the kernel's parameters are generated from ours, and the driver copies them.
        with_config(&launch.grid, stream.0.cast(), |config| unsafe {
            call!(self.driver, cuLaunchKernelEx(config, launch.function, arguments.as_ptr(), ptr::null_mut()))
        })
    }
}
