//! The shapes of the portable kernels, as kernels/portable/shape.cuh lays them out. The build asserts that they agree.

use super::format::{BLOCKS_128, FP4_128, Format};
use super::kernel::{Family, Kernel};

/// The most FP32 tokens that a kernel for GGUF weights rounds itself.
pub const MOST_ROUNDED_ROWS: u32 = 8;
const WARPS: u32 = 8;

impl Kernel {
    /// A portable kernel learns the size of its scale blocks at run time, so one binary serves several formats.
    pub fn compiled_as(&self) -> Self {
        match (self.family, self.format) {
            (Family::Portable, Format::Scaled { .. }) => self.of(BLOCKS_128),
            (Family::Portable, Format::Fp4 { .. }) => self.of(FP4_128),
            _ => *self,
        }
    }

    /// The warps that share K. That is how a few tokens fill a card without clusters.
    pub fn k_warps(&self) -> u32 {
        match (self.family, self.rows) {
            (Family::Portable, ..=16) if self.format.is_gguf() => WARPS,
            (Family::Portable, ..=16) => WARPS / 2,
            _ => 1,
        }
    }

    /// The warps that share the tile's columns. GGUF weights cost most to expand, so there each warp has fewer.
    #[allow(dead_code, reason = "for the build script")]
    pub fn weight_warps(&self) -> u32 {
        match self.rows {
            ..=16 => WARPS / self.k_warps(),
            17..=32 => 4,
            _ if self.format.is_gguf() => 4,
            _ => 2,
        }
    }

    /// The blocks of K in a stage.
    pub fn depth(&self) -> u32 {
        if self.format.is_gguf() && self.rows == 32 { 2 } else { self.k_warps() }
    }

    /// A large tile's stage takes longer than a load does.
    pub fn most_portable_stages(&self) -> u32 {
        if self.rows > 32 { 3 } else { 5 }
    }

    pub fn stage_elements(&self) -> u32 {
        self.depth() * 128 / self.format.element_bytes()
    }

    pub fn rounds_tokens(&self) -> bool {
        self.format.is_gguf() && self.rows == MOST_ROUNDED_ROWS
    }

    pub fn token_row_bytes(&self) -> u32 {
        self.depth() * if self.rounds_tokens() { 256 } else { 128 }
    }

    pub fn weight_panel_bytes(&self) -> u32 {
        self.columns
            * match self.format {
                Format::Gguf(blocks) => (((self.stage_elements() / 32 * blocks.bytes() + 30) / 16) | 1) * 16 + 4,
                Format::Fp4 { .. } => self.depth() * 64,
                _ => self.depth() * 128,
            }
    }

    /// With room for this many tokens.
    pub fn portable_stage_bytes(&self, rows: u32) -> u32 {
        let parts = if self.format.is_fp4() { 4 } else { self.format.parts() };
        let scales = self.depth() * parts * (self.rows + self.columns) * 4;
        self.weight_panel_bytes() + scales + rows * self.token_row_bytes()
    }
}
