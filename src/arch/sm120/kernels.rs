//! The list, and the sizes that kernels/sm120/block_scaled.cuh lays out. The build asserts that they agree.

use std::fmt;
use std::sync::LazyLock;

use crate::spec::formats::{BLOCK_BYTES, Format, Kind};
use crate::spec::program::Tile;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(pub Tile);

/// The tokens' scales in a stage. Each is a program of its own, which serves weights in blocks of any height.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scales {
    FloatsBy128,
    FloatsBy32,
    /// Words of UE8M0.
    Packed,
}

/// Two stages of the largest would not fit with FP4, whose K block is twice as long.
pub static KERNELS: LazyLock<Vec<Kernel>> = LazyLock::new(|| {
    let forms = |&format: &Format| {
        let tiles: &[_] = match format.kind() {
            Kind::ScaledE4m3 => &[(16, 64, 2), (64, 128, 1), (128, 128, 1)],
            Kind::Fp4 => &[(16, 64, 2), (64, 128, 1)],
            Kind::SixteenBit | Kind::WeightOnly(_) => &[],
        };
        tiles.iter().map(move |&(rows, columns, resident)| Kernel(Tile::new(format, rows, columns, resident)))
    };
    Format::ALL.iter().flat_map(forms).collect()
});

/// For the driver's queries about clusters: a program's name, and its threads.
pub fn whole_sm_kernel() -> (String, u32) {
    (KERNELS[0].program(Scales::FloatsBy128), KERNELS[0].threads())
}

impl Kernel {
    /// `are_packed` says whether those of both operands are aligned words of UE8M0.
    pub fn scales(&self, are_packed: bool) -> Scales {
        match (self.0.format.parts() / self.0.format.token_blocks(), are_packed) {
            (1, _) => Scales::FloatsBy128,
            (_, true) => Scales::Packed,
            (_, false) => Scales::FloatsBy32,
        }
    }

    /// Whether the instruction takes the weights' scales.
    pub fn packs_weights(&self, scales: Scales) -> bool {
        scales == Scales::Packed || (scales == Scales::FloatsBy128 && self.0.is_fp4())
    }

    pub fn threads(&self) -> u32 {
        128 + 2 * self.0.columns
    }

    pub fn stage_bytes(&self) -> u32 {
        (self.0.format.token_blocks() * self.0.rows + self.0.columns) * BLOCK_BYTES
    }

    pub fn scale_bytes(&self, scales: Scales) -> u32 {
        let parts = self.0.format.token_blocks() * if scales == Scales::FloatsBy32 { 4 } else { 1 };
        parts * (self.0.rows + self.0.columns) * 4
    }

    /// What the stores go through: staging, or a mailbox.
    pub fn scratch_bytes(&self, splits: u32) -> u32 {
        if splits == 1 {
            64 * self.0.columns
        } else {
            (self.0.rows * self.0.columns / 128).next_multiple_of(splits) * 512
        }
    }

    pub fn program(&self, scales: Scales) -> String {
        let ending = match scales {
            Scales::FloatsBy128 => "by128",
            Scales::FloatsBy32 => "by32",
            Scales::Packed => "mx",
        };
        format!("sm120_{}x{}_{}_{ending}", self.0.rows, self.0.columns, if self.0.is_fp4() { "fp4" } else { "fp8" })
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "sm120_{}", self.0)
    }
}
