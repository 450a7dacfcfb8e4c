//! Driver calls: finding the card, loading kernels, launching plans.

mod arguments;
mod auxiliary;
mod device;
mod driver;
pub(crate) mod facts;
mod launch;
mod memory;
mod moe;
mod product;
mod tensor_map;

use std::ffi::c_void;

pub(crate) use device::Device;
pub(crate) use driver::Driver;
pub(crate) use memory::check_host_memory;
pub(crate) use product::ProductLaunch;

/// A `CUstream`, which is also a `cudaStream_t`.
#[derive(Clone, Copy, Debug)]
pub struct Stream(pub *mut c_void);

impl Stream {
    /// The legacy default stream. A CPU context ignores the stream.
    pub const DEFAULT: Self = Self(std::ptr::null_mut());
}
