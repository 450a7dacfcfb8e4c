//! Hopper's kernels for products, and their sizes. The build asserts that the kernels agree.

use std::fmt;
use std::ops::Deref;

use crate::spec::formats::Format::{self, Blocks32, Blocks128, Fp4, Fp4By32, Rows32, Rows128, SixteenBit};
use crate::spec::program::Tile;

pub const MAX_STAGES: u32 = 16;
pub const CONTROL_BYTES: u32 = 512;
/// The most tokens that a mixed-input kernel quantises itself.
pub const MOST_QUANTIZED_ROWS: u32 = 16;
const FRAGMENT_BYTES: u32 = 16 * 8 * 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Tokens on wgmma's 64-row side.
    Wide,
    /// Swap-AB: weights on wgmma's 64-row side.
    Narrow,
    /// As narrow, but producer warps put the tokens into the stages: it takes FP4 weights, and can quantise a few tokens.
    Mixed,
    /// A mixed-input kernel that gathers its tokens, and turns gate and up sums into hidden values.
    Gated,
    /// A wide kernel that does the same.
    WideGated,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub family: Family,
    pub tile: Tile,
}

/// kernels/variant.cuh says why there are several.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    General,
    UnsplitDense,
    SplitDense,
    Grouped,
    /// It writes E4M3, and assumes what `UnsplitDense` does if the kernel has that.
    Quantizing,
}

const fn wide(rows: u32, columns: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Wide, tile: Tile::new(Blocks128, rows, columns, resident) }
}

const fn narrow(rows: u32, columns: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Narrow, ..wide(rows, columns, resident) }
}

const fn mixed(rows: u32, columns: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Mixed, ..wide(rows, columns, resident) }
}

/// Its columns are 128 gate rows and 128 up rows, so that a tile has whole blocks of hidden values.
const fn gated(rows: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Gated, ..wide(rows, 256, resident) }
}

const WIDE_GATED: Kernel = Kernel { family: Family::WideGated, ..wide(128, 256, 1) };

pub static KERNELS: &[Kernel] = &[
    narrow(8, 64, 4),
    narrow(16, 64, 4),
    narrow(24, 64, 3),
    narrow(32, 64, 3),
    narrow(48, 64, 2),
    narrow(8, 128, 2),
    narrow(32, 128, 2),
    wide(64, 32, 3),
    wide(64, 48, 2),
    wide(64, 64, 2),
    wide(64, 80, 2),
    wide(64, 112, 1),
    wide(64, 128, 1),
    wide(128, 48, 1),
    wide(128, 64, 1),
    wide(128, 80, 1),
    wide(128, 96, 1),
    wide(128, 112, 1),
    wide(128, 128, 1),
    wide(128, 144, 1),
    wide(128, 160, 1),
    wide(128, 192, 1),
    wide(128, 224, 1),
    wide(128, 256, 1),
    wide(192, 64, 1),
    wide(192, 80, 1),
    wide(192, 96, 1),
    wide(192, 112, 1),
    wide(192, 128, 1),
    narrow(8, 64, 4).of(SixteenBit),
    narrow(16, 64, 4).of(SixteenBit),
    narrow(32, 64, 3).of(SixteenBit),
    wide(64, 32, 3).of(SixteenBit),
    wide(64, 48, 2).of(SixteenBit),
    wide(64, 64, 2).of(SixteenBit),
    wide(64, 128, 2).of(SixteenBit),
    wide(128, 64, 1).of(SixteenBit),
    wide(128, 80, 1).of(SixteenBit),
    wide(128, 96, 1).of(SixteenBit),
    wide(128, 112, 1).of(SixteenBit),
    wide(128, 128, 1).of(SixteenBit),
    wide(128, 144, 1).of(SixteenBit),
    wide(128, 176, 1).of(SixteenBit),
    wide(128, 192, 1).of(SixteenBit),
    wide(128, 224, 1).of(SixteenBit),
    wide(128, 256, 1).of(SixteenBit),
    wide(192, 128, 1).of(SixteenBit),
    narrow(16, 64, 3).of(Rows128),
    narrow(32, 64, 2).of(Rows128),
    wide(64, 64, 2).of(Rows128),
    wide(128, 64, 1).of(Rows128),
    wide(128, 128, 1).of(Rows128),
    wide(128, 144, 1).of(Rows128),
    wide(128, 160, 1).of(Rows128),
    wide(128, 192, 1).of(Rows128),
    narrow(16, 64, 2).of(Blocks32),
    narrow(32, 64, 1).of(Blocks32),
    wide(64, 64, 2).of(Blocks32),
    wide(128, 128, 1).of(Blocks32),
    wide(192, 96, 1).of(Blocks32),
    narrow(16, 64, 2).of(Rows32),
    narrow(32, 64, 1).of(Rows32),
    wide(64, 64, 2).of(Rows32),
    wide(128, 128, 1).of(Rows32),
    mixed(8, 64, 2),
    mixed(16, 64, 2),
    mixed(8, 128, 2),
    mixed(16, 128, 2),
    mixed(16, 64, 2).of(Blocks32),
    mixed(16, 64, 2).of(Fp4),
    mixed(16, 128, 2).of(Fp4),
    mixed(16, 256, 1).of(Fp4),
    mixed(32, 128, 1).of(Fp4),
    mixed(32, 256, 1).of(Fp4),
    mixed(64, 128, 1).of(Fp4),
    mixed(64, 256, 1).of(Fp4),
    mixed(128, 128, 1).of(Fp4),
    mixed(80, 256, 1).of(Fp4),
    mixed(16, 128, 1).of(Fp4By32),
    mixed(32, 256, 1).of(Fp4By32),
    mixed(128, 128, 1).of(Fp4By32),
    gated(16, 2),
    gated(32, 2),
    gated(64, 1),
    gated(144, 1),
    gated(32, 2).of(SixteenBit),
    gated(144, 1).of(SixteenBit),
    gated(32, 1).of(Fp4),
    gated(80, 1).of(Fp4),
    gated(32, 1).of(Fp4By32),
    WIDE_GATED,
    WIDE_GATED.of(SixteenBit),
];

/// For the driver's queries about clusters: a kernel's name, and its threads.
pub fn whole_sm_kernel() -> (String, u32) {
    (KERNELS[0].to_string(), KERNELS[0].threads())
}

impl Kernel {
    const fn of(self, format: Format) -> Self {
        Self { tile: Tile { format, ..self.tile }, ..self }
    }

    pub fn is_mixed(&self) -> bool {
        matches!(self.family, Family::Mixed | Family::Gated)
    }

    pub fn is_wide(&self) -> bool {
        matches!(self.family, Family::Wide | Family::WideGated)
    }

    /// As `REORDERS` in kernels/sm90/mixed/shape.cuh.
    pub fn reorders(&self) -> bool {
        self.format == Fp4 && self.rows <= 32
    }

    /// As `TOKENS_BY_TMA` there.
    pub fn has_token_map(&self) -> bool {
        match self.family {
            Family::Wide | Family::Narrow => true,
            Family::Mixed => self.rows > MOST_QUANTIZED_ROWS && !self.reorders(),
            Family::Gated | Family::WideGated => false,
        }
    }

    /// Adding up the largest wide tile across a cluster takes longer than a split can save.
    pub fn may_split(&self) -> bool {
        !self.is_wide() || self.rows * self.columns < 128 * 256
    }

    /// Those that multiply.
    pub fn warpgroups(&self) -> u32 {
        match self.family {
            // Expanding FP4 takes many warps to hide its latency, where the registers allow.
            Family::Mixed | Family::Gated => {
                (self.columns / 64).min(if self.is_fp4() && self.rows <= 32 { 4 } else { 2 })
            }
            Family::Wide | Family::WideGated => self.rows / 64,
            Family::Narrow => self.columns / 64,
        }
    }

    /// The wgmma runs that a warpgroup makes of one K block, so that accumulator, products and scales fit the registers.
    pub fn pieces(&self) -> u32 {
        if self.columns > if self.format.weight_rows() == 1 { 160 } else { 192 } { 2 } else { 1 }
    }

    /// The free side of one wgmma.
    pub fn mma_width(&self) -> u32 {
        if self.family == Family::Narrow || self.is_mixed() { self.rows } else { self.columns / self.pieces() }
    }

    pub fn threads(&self) -> u32 {
        128 * (self.warpgroups() + 1 + u32::from(self.is_mixed()))
    }

    pub fn stage_bytes(&self) -> u32 {
        (self.format.token_blocks() * self.rows + self.columns) * 128
    }

    /// Runs of columns that each lie in one block of weight scales, wherever the tile starts.
    pub fn scale_runs(&self) -> u32 {
        self.columns >> self.columns.trailing_zeros().min(self.format.weight_rows().ilog2())
    }

    pub fn scale_bytes(&self) -> u32 {
        let parts = self.format.parts();
        match (self.is_mixed(), self.is_fp4()) {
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

    /// What the stores go through: staging, or a mailbox.
    pub fn scratch_bytes(&self, splits: u32) -> u32 {
        let fragments = self.rows * self.columns / (16 * 8);
        match (self.family, splits) {
            (Family::Wide, 1) => self.rows * self.mma_width() * 2,
            (Family::WideGated, _) => self.rows * (128 + 16),
            (Family::Mixed, 1) => fragments.min(8 * self.warpgroups()) * FRAGMENT_BYTES,
            (Family::Gated, _) => (if self.rows <= 32 { 4 * self.warpgroups() } else { 16 }) * (4 * self.columns + 16),
            _ => fragments.next_multiple_of(splits) * FRAGMENT_BYTES,
        }
    }

    pub fn has(&self, variant: Variant) -> bool {
        let may_be_specialized =
            matches!(self.family, Family::Wide | Family::Narrow) && matches!(self.format, Blocks128 | SixteenBit);
        match variant {
            Variant::General => true,
            Variant::UnsplitDense => may_be_specialized,
            // Larger tiles are seldom split, and never in a short product.
            Variant::SplitDense => may_be_specialized && self.rows <= 128 && self.columns <= 128,
            Variant::Quantizing => self.family == Family::Wide && matches!((self.rows, self.columns), (128, 128 | 256)),
            // Groups are seldom short, but these have no register to spare in the general variant.
            Variant::Grouped => {
                may_be_specialized
                    && self.format == Blocks128
                    && matches!((self.rows, self.columns), (128, 224..) | (192, 128))
            }
        }
    }

    pub fn program(&self, variant: Variant) -> String {
        let ending = match variant {
            Variant::General => "",
            Variant::UnsplitDense => "_dense",
            Variant::SplitDense => "_split",
            Variant::Grouped => "_grouped",
            Variant::Quantizing => "_quantizing",
        };
        format!("{self}{ending}")
    }
}

impl Deref for Kernel {
    type Target = Tile;

    fn deref(&self) -> &Tile {
        &self.tile
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self.family {
            Family::Wide => "wide",
            Family::Narrow => "narrow",
            Family::Mixed => "mixed",
            Family::Gated | Family::WideGated => "gated",
        };
        write!(f, "{family}_{}", self.tile)
    }
}
