//! All that the driver needs to start a kernel.

use zerocopy::{Immutable, IntoBytes};

use crate::steps::view::View;

pub(crate) const MOST_MAPS: usize = 5;

pub(crate) struct Launch {
    /// The name of an [`Image`](crate::spec::program::Image).
    pub program: String,
    pub grid: Grid,
    /// As [`words_of`] gives them.
    pub params: Vec<usize>,
    /// The second parameter, of the kernels that have one.
    pub maps: [Option<MapSpec>; MOST_MAPS],
}

/// Of a struct of `spec::params`. Each address in it is one of them.
pub(super) fn words_of(params: &(impl IntoBytes + Immutable)) -> Vec<usize> {
    let bytes = params.as_bytes();
    let mut words = vec![0; bytes.len().div_ceil(size_of::<usize>())];
    words.as_mut_bytes()[..bytes.len()].copy_from_slice(bytes);
    words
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
