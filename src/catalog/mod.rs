//! The finite list of kernels and what each needs. The build script reads the same files.
#![forbid(unsafe_code)]

pub(crate) mod auxiliary;
pub(crate) mod format;
pub(crate) mod kernel;
pub(crate) mod memory;
pub(crate) mod params;
pub(crate) mod portable;
pub(crate) mod program;
pub(crate) mod target;
pub(crate) mod variant;

/// The name of every GPU kernel for products, each of which [`Options::kernel`](crate::Options) can force.
pub fn kernel_names() -> Vec<String> {
    kernel::KERNELS.iter().map(kernel::Kernel::to_string).collect()
}
