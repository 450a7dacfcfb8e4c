//! The list, and the sizes that kernels/sm90/weight_only/shape.cuh lays out. The build asserts that they agree.

use std::fmt;
use std::ops::Deref;
use std::sync::LazyLock;

use crate::spec::formats::{BLOCK_BYTES, Decoder, Format};
use crate::spec::program::Tile;

/// Of either ring.
pub const MOST_STAGES: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(pub Tile);

/// Rows, columns and resident blocks. A tile of 256 columns is gated.
const FOR_CODES: &[(u32, u32, u32)] =
    &[(16, 64, 2), (16, 128, 2), (32, 128, 2), (64, 128, 1), (128, 128, 1), (256, 128, 1), (16, 256, 1), (64, 256, 1)];
/// Its types are many.
const FOR_GGUF: &[(u32, u32, u32)] = &[(16, 64, 2), (128, 128, 1), (256, 128, 1)];

pub static KERNELS: LazyLock<Vec<Kernel>> = LazyLock::new(|| {
    let forms = |&format: &Format| {
        let tiles =
            format.decoder().map_or(&[][..], |decoder| if decoder.run.is_some() { FOR_CODES } else { FOR_GGUF });
        tiles.iter().map(move |&(rows, columns, resident)| Kernel(Tile::new(format, rows, columns, resident)))
    };
    Format::ALL.iter().flat_map(forms).collect()
});

impl Kernel {
    pub fn decoder(&self) -> Decoder {
        self.format.decoder().expect("the list has only formats with one")
    }

    /// Its columns are 128 gate rows and 128 up rows.
    pub fn has_gate(&self) -> bool {
        self.columns == 256
    }

    pub fn warpgroups(&self) -> u32 {
        self.columns / 64 * self.k_ways()
    }

    /// The warpgroups that take a tile's K blocks in turn.
    pub fn k_ways(&self) -> u32 {
        if self.columns == 64 { 2 } else { 1 }
    }

    /// It multiplies the bare codes by mma.sync, and scales their sums. The others round the weights, for wgmma.
    pub fn scales_sums(&self) -> bool {
        self.rows <= 16
    }

    /// After the barriers, a decoder's table, and any second warpgroup's sums.
    pub fn ring_offset(&self) -> u32 {
        2048 + (self.k_ways() - 1) * self.rows * self.columns * 4
    }

    pub fn threads(&self) -> u32 {
        128 * (self.warpgroups() + 1)
    }

    /// Of tokens, in a K block.
    pub fn stages_in_block(&self) -> u32 {
        match self.rows {
            ..=32 => 1,
            33..=64 => self.format.token_blocks() / 2,
            _ => self.format.token_blocks(),
        }
    }

    pub fn token_stage_bytes(&self) -> u32 {
        self.format.token_blocks() / self.stages_in_block() * self.rows * BLOCK_BYTES
    }

    /// Of weights, in a K block.
    pub fn row_bytes(&self) -> u32 {
        self.format.block_elements() / self.format.weight_block().values * self.format.weight_block().bytes
    }

    pub fn panel_bytes(&self) -> u32 {
        let quads = (self.row_bytes() + 31 - self.format.row_alignment()) / 16;
        let pitch = if self.decoder().run.is_some() { BLOCK_BYTES } else { (quads | 1) * 16 };
        let scales = self.decoder().run.map_or(0, |run| self.format.block_elements() / run);
        let has_zero_points = self.format.row().weights.iter().any(|dtype| dtype.codes_in_word().is_some());
        (self.columns * (pitch + 4 * (scales + u32::from(has_zero_points)))).next_multiple_of(1024)
    }

    /// What the stores go through: staging, or a mailbox.
    pub fn scratch_bytes(&self, splits: u32) -> u32 {
        match splits {
            _ if self.has_gate() => 16 * (4 * self.columns + 16),
            1 => 16 * self.columns * 4,
            _ => (self.rows * self.columns / 128).next_multiple_of(splits) * 512,
        }
    }
}

impl Deref for Kernel {
    type Target = Tile;

    fn deref(&self) -> &Tile {
        &self.0
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}_{}", if self.has_gate() { "gated" } else { "mixed" }, self.0)
    }
}
