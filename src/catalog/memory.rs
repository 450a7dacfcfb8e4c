//! Sizes the shared memory that kernels/hopper/pipeline.cuh lays out. The build asserts that the two agree.

use super::kernel::{Family, Kernel};

pub const MAX_STAGES: u32 = 16;
pub const CONTROL_BYTES: u32 = 512;
/// The 128-byte swizzle repeats every 1024 bytes.
const TILE_ALIGNMENT: u32 = 1024;
const FRAGMENT_BYTES: u32 = 16 * 8 * 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SharedLayout {
    pub ring_offset: u32,
    pub scratch_offset: u32,
    pub bytes: u32,
}

impl Kernel {
    pub fn stage_bytes(&self) -> u32 {
        (self.rows + self.columns) * 128
    }

    /// Runs of columns that each lie in one block of weight scales, wherever the tile starts.
    pub fn scale_runs(&self) -> u32 {
        self.columns >> self.columns.trailing_zeros().min(7)
    }

    pub fn scale_bytes(&self) -> u32 {
        (self.rows + self.scale_runs().next_multiple_of(4)) * 4
    }

    /// The width of one TMA store from a wide kernel's staging.
    pub fn store_box_columns(&self) -> u32 {
        if self.mma_width().is_multiple_of(64) { 64 } else { self.mma_width() }
    }

    /// The output staging of an unsplit wide tile; otherwise the mailbox.
    pub fn scratch_bytes(&self, splits: u32) -> u32 {
        if self.family == Family::Wide && splits == 1 {
            self.rows * self.mma_width() * 2
        } else {
            (self.rows * self.columns / (16 * 8)).next_multiple_of(splits) * FRAGMENT_BYTES
        }
    }

    pub fn shared_layout(&self, stages: u32, splits: u32) -> SharedLayout {
        let ring_offset = (CONTROL_BYTES + stages * self.scale_bytes()).next_multiple_of(TILE_ALIGNMENT);
        let (ring, scratch) = (stages * self.stage_bytes(), self.scratch_bytes(splits));
        // A large mailbox reuses the ring, for the price of a wait for the whole cluster.
        if self.family == Family::Wide && splits > 1 && scratch > 20 << 10 {
            SharedLayout { ring_offset, scratch_offset: ring_offset, bytes: ring_offset + ring.max(scratch) }
        } else {
            SharedLayout { ring_offset, scratch_offset: ring_offset + ring, bytes: ring_offset + ring + scratch }
        }
    }
}
