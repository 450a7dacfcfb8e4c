//! Driver calls: finding the card, loading kernels, starting launches. It knows no operation and no step.

mod config;
mod device;
mod driver;
pub(crate) mod facts;
mod launch;
mod memory;
mod round_trip;
mod stream;
mod tensor_map;

pub(crate) use device::Device;
pub(crate) use driver::Driver;
pub(crate) use launch::ReadyLaunch;
pub(crate) use memory::check_host_memory;
pub use stream::Stream;
