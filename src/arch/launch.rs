//! All that the driver needs to start a kernel.

use crate::steps::view::View;

pub(crate) const MOST_MAPS: usize = 5;

pub(crate) struct Launch {
    /// The name of an [`Image`](crate::spec::program::Image).
    pub program: String,
    pub grid: Grid,
    /// A struct of `spec::params`.
    pub params: Box<dyn Send + Sync>,
    /// The second parameter, of the kernels that have one.
    pub maps: [Option<MapSpec>; MOST_MAPS],
}

#[derive(Clone, Copy)]
pub(crate) struct Grid {
    pub blocks: u32,
    pub threads: u32,
    pub cluster: u32,
    pub shared_bytes: u32,
    pub dependent: bool,
}

/// A stack of matrices as TMA is to see it. An axis that broadcasts has extent 1, so its coordinate must be 0.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct MapSpec {
    pub view: View,
    /// Rows and columns. A swizzled box has rows of 32, 64 or 128 bytes.
    pub size: [u32; 2],
    pub is_swizzled: bool,
    /// A miss in L2 brings the next K block too.
    pub fetches_ahead: bool,
}

impl MapSpec {
    pub fn new(view: View, size: [u32; 2], is_swizzled: bool) -> Self {
        Self { view, size, is_swizzled, fetches_ahead: false }
    }
}
