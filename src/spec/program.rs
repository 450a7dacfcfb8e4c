//! What an architecture lists, and what the build makes of it.

use std::fmt;

use super::formats::{Format, Kind};
use super::target::{Needs, Target};

/// What every product's kernel is compiled for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tile {
    pub format: Format,
    /// Along M.
    pub rows: u32,
    /// Along N.
    pub columns: u32,
    /// Blocks that an SM's registers hold at once; the compiler is held to it.
    pub resident: u32,
}

impl Tile {
    pub const fn new(format: Format, rows: u32, columns: u32, resident: u32) -> Self {
        Self { format, rows, columns, resident }
    }

    pub fn is_fp4(&self) -> bool {
        self.format.kind() == Kind::Fp4
    }
}

impl fmt::Display for Tile {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{}{}", self.rows, self.columns, self.format.row().suffix)
    }
}

/// Dynamic shared memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "kernels"), allow(dead_code, reason = "only the table of images has them"))]
pub enum Shared {
    UpTo(u32),
    /// A ring of stages, for which the SM gives up all the L1 that it can.
    Stages,
}

/// One function, as the build embeds it.
pub struct Image {
    /// The function's is `fg_` and this.
    pub name: &'static str,
    pub needs: Needs,
    pub shared: Shared,
    /// A compressed cubin or PTX for each target of this build.
    pub binaries: &'static [(Target, &'static [u8])],
}

/// The upper words of L2 cache hints for TMA.
pub const EVICT_NORMAL: u32 = 0x1000_0000;
pub const EVICT_FIRST: u32 = 0x12F0_0000;
