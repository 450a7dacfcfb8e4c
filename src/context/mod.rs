//! The public API: a context for one device, which runs, explains and remembers any operation.

pub(crate) mod arena;
mod backend;
pub(crate) mod call;
mod info;
mod known_answers;
mod opening;
mod operations;
mod run;
pub(crate) mod trial;

pub use backend::Context;
pub use info::{ContextInfo, device_count, device_info, driver_version};
