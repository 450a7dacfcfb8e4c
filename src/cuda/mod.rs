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
mod stream;
mod tensor_map;

pub(crate) use device::Device;
pub(crate) use driver::Driver;
pub(crate) use memory::check_host_memory;
pub(crate) use product::ProductLaunch;
pub use stream::Stream;
