//! What the host and the kernels agree on. The build script reads the same files.
#![forbid(unsafe_code)]

pub mod formats;
pub mod params;
pub mod program;
pub mod target;
