//! What the auxiliary kernels' launches have in common.

use zerocopy::{Immutable, IntoBytes};

use super::kernels::Auxiliary;
use crate::arch::launch::{Grid, Launch, words_of};
use crate::types::{Gpu, Options, Result, unsupported};

/// Enough to keep every SM busy while blocks come and go.
pub(super) fn most_blocks(options: &Options, gpu: &Gpu) -> u32 {
    gpu.most_blocks(options.sm_budget, 64)
}

/// The product of the factors, for a tensor of these extents.
pub(super) fn count_work(factors: [u32; 3], extents: [u32; 3]) -> Result<u32> {
    let work = factors.into_iter().try_fold(1u32, u32::checked_mul).filter(|&work| work <= 1 << 30);
    work.ok_or_else(|| unsupported!("{extents:?} is too large for one call; pass fewer rows at a time"))
}

impl Auxiliary {
    pub(super) fn launch(&self, blocks: u32, options: &Options, params: impl IntoBytes + Immutable) -> Launch {
        let (threads, shared_bytes, dependent) = (self.threads, self.shared_bytes, options.dependent_launch);
        let grid = Grid { blocks, threads, cluster: 1, shared_bytes, dependent };
        Launch { program: self.name.to_owned(), grid, params: words_of(&params), maps: Default::default() }
    }
}
