//! Sizes the shared memory that kernels/sm90/pipeline.cuh lays out. The build asserts that the two agree.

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
    pub slab_bytes: u32,
    /// Only of a portable kernel.
    pub stage_bytes: u32,
    pub bytes: u32,
}

impl Kernel {
    pub fn stage_bytes(&self) -> u32 {
        (self.format.token_blocks() * self.rows + self.columns) * 128
    }

    /// Runs of columns that each lie in one block of weight scales, wherever the tile starts.
    pub fn scale_runs(&self) -> u32 {
        self.columns >> self.columns.trailing_zeros().min(self.format.weight_rows().ilog2())
    }

    pub fn scale_bytes(&self) -> u32 {
        let parts = self.format.parts();
        match (self.is_mixed(), self.format.is_fp4()) {
            (true, true) => parts * self.rows * 4 + 16 * self.columns + 16,
            (true, false) => parts * (self.rows + self.columns / 16) * 4,
            (false, _) => parts * (self.rows + self.scale_runs().next_multiple_of(4)) * 4,
        }
    }

    /// The width of one TMA store from a wide kernel's staging.
    pub fn store_box_columns(&self, is_fp32: bool) -> u32 {
        match (self.mma_width(), is_fp32) {
            (width, true) if width > 32 && width.is_multiple_of(32) => 32,
            (_, true) => 16,
            (width, false) if width.is_multiple_of(64) => 64,
            (width, false) => width,
        }
    }

    /// A warp's share of an unsplit wide tile's staging: the least, or for FP32 whole boxes up to its 16 rows.
    fn slab_bytes(&self, is_fp32: bool, room: u32) -> u32 {
        let (least, box_bytes) = (16 * self.mma_width() * 2, 16 * self.store_box_columns(true) * 4);
        if is_fp32 {
            (room / box_bytes * box_bytes).clamp(least.next_multiple_of(box_bytes), 16 * self.columns * 4)
        } else {
            least
        }
    }

    /// What the stores go through: staging, or a mailbox.
    pub fn scratch_bytes(&self, splits: u32) -> u32 {
        let fragments = self.rows * self.columns / (16 * 8);
        match (self.family, splits) {
            (Family::Wide, 1) => self.rows * self.mma_width() * 2,
            (Family::Mixed, 1) => fragments.min(8 * self.warpgroups()) * FRAGMENT_BYTES,
            (Family::Gated, _) => (if self.rows <= 32 { 4 * self.warpgroups() } else { 16 }) * (4 * self.columns + 16),
            _ => fragments.next_multiple_of(splits) * FRAGMENT_BYTES,
        }
    }

    /// `fp32_room` is the memory that a block with FP32 output may fill.
    pub fn shared_layout(&self, stages: u32, splits: u32, fp32_room: Option<u32>) -> SharedLayout {
        let ring_offset = (CONTROL_BYTES + stages * self.scale_bytes()).next_multiple_of(TILE_ALIGNMENT);
        let (ring_end, warps) = (ring_offset + stages * self.stage_bytes(), self.rows / 16);
        let after_ring = SharedLayout {
            ring_offset,
            scratch_offset: ring_end,
            slab_bytes: 0,
            stage_bytes: 0,
            bytes: ring_end + self.scratch_bytes(splits),
        };
        match (self.family, splits) {
            (Family::Wide, 1) => {
                let slab_bytes =
                    self.slab_bytes(fp32_room.is_some(), fp32_room.unwrap_or(0).saturating_sub(ring_end) / warps);
                SharedLayout { slab_bytes, bytes: ring_end + warps * slab_bytes, ..after_ring }
            }
            // A large mailbox reuses the ring, for the price of a wait for the whole cluster.
            (Family::Wide | Family::Mixed, 2..) if self.scratch_bytes(splits) > 20 << 10 => SharedLayout {
                scratch_offset: ring_offset,
                bytes: ring_end.max(ring_offset + self.scratch_bytes(splits)),
                ..after_ring
            },
            _ => after_ring,
        }
    }
}
