use std::fmt;

use super::format::{BLOCKS_32, BLOCKS_128, FP4_32, FP4_128, Format, GGUF_FP4, GGUF_Q8, ROWS_32, ROWS_128};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Family {
    /// Tokens on wgmma's 64-row side.
    Wide,
    /// Weights on wgmma's 64-row side.
    Narrow,
    /// As narrow, but warps put the tokens into the stages: it takes FP4 weights, and can quantise a few tokens.
    Mixed,
    /// A mixed-input kernel that gathers its tokens, and turns an expert's gate and up sums into hidden values.
    Gated,
    /// On `mma.sync` and `cp.async`: for any card, and with no demands on layout.
    Portable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel {
    pub family: Family,
    pub format: Format,
    /// The tile's extent along M.
    pub rows: u32,
    /// The tile's extent along N.
    pub columns: u32,
    /// Blocks that an SM's registers hold at once; the compiler is held to it.
    pub resident: u32,
}

const fn wide(rows: u32, columns: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Wide, format: BLOCKS_128, rows, columns, resident }
}

const fn narrow(rows: u32, columns: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Narrow, format: BLOCKS_128, rows, columns, resident }
}

const fn mixed(rows: u32, columns: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Mixed, format: BLOCKS_128, rows, columns, resident }
}

/// Its columns are 128 gate rows and 128 up rows, so that a tile has whole blocks of hidden values.
const fn gated(rows: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Gated, format: BLOCKS_128, rows, columns: 256, resident }
}

/// The most tokens that a mixed-input kernel quantises itself.
pub const MOST_QUANTISED_ROWS: u32 = 16;

const fn portable(rows: u32, columns: u32, resident: u32) -> Kernel {
    Kernel { family: Family::Portable, format: BLOCKS_128, rows, columns, resident }
}

/// The portable forms, by their tokens.
const FEW: Kernel = portable(16, 32, 2);
const SOME: Kernel = portable(32, 128, 2);
const MANY: Kernel = portable(128, 128, 1);

pub const KERNELS: &[Kernel] = &[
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
    narrow(8, 64, 4).of(Format::SixteenBit),
    narrow(16, 64, 4).of(Format::SixteenBit),
    narrow(32, 64, 3).of(Format::SixteenBit),
    wide(64, 32, 3).of(Format::SixteenBit),
    wide(64, 48, 2).of(Format::SixteenBit),
    wide(64, 64, 2).of(Format::SixteenBit),
    wide(64, 128, 2).of(Format::SixteenBit),
    wide(128, 64, 1).of(Format::SixteenBit),
    wide(128, 80, 1).of(Format::SixteenBit),
    wide(128, 96, 1).of(Format::SixteenBit),
    wide(128, 112, 1).of(Format::SixteenBit),
    wide(128, 128, 1).of(Format::SixteenBit),
    wide(128, 144, 1).of(Format::SixteenBit),
    wide(128, 176, 1).of(Format::SixteenBit),
    wide(128, 192, 1).of(Format::SixteenBit),
    wide(128, 224, 1).of(Format::SixteenBit),
    wide(128, 256, 1).of(Format::SixteenBit),
    wide(192, 128, 1).of(Format::SixteenBit),
    narrow(16, 64, 3).of(ROWS_128),
    narrow(32, 64, 2).of(ROWS_128),
    wide(64, 64, 2).of(ROWS_128),
    wide(128, 64, 1).of(ROWS_128),
    wide(128, 128, 1).of(ROWS_128),
    wide(128, 144, 1).of(ROWS_128),
    wide(128, 160, 1).of(ROWS_128),
    wide(128, 192, 1).of(ROWS_128),
    narrow(16, 64, 2).of(BLOCKS_32),
    narrow(32, 64, 1).of(BLOCKS_32),
    wide(64, 64, 2).of(BLOCKS_32),
    wide(128, 128, 1).of(BLOCKS_32),
    wide(192, 96, 1).of(BLOCKS_32),
    narrow(16, 64, 2).of(ROWS_32),
    narrow(32, 64, 1).of(ROWS_32),
    wide(64, 64, 2).of(ROWS_32),
    wide(128, 128, 1).of(ROWS_32),
    mixed(8, 64, 2),
    mixed(16, 64, 2),
    mixed(8, 128, 2),
    mixed(16, 128, 2),
    mixed(16, 64, 2).of(BLOCKS_32),
    mixed(16, 64, 2).of(FP4_128),
    mixed(16, 128, 2).of(FP4_128),
    mixed(16, 256, 1).of(FP4_128),
    mixed(32, 128, 1).of(FP4_128),
    mixed(32, 256, 1).of(FP4_128),
    mixed(64, 128, 1).of(FP4_128),
    mixed(64, 256, 1).of(FP4_128),
    mixed(128, 128, 1).of(FP4_128),
    mixed(80, 256, 1).of(FP4_128),
    mixed(16, 128, 1).of(FP4_32),
    mixed(32, 256, 1).of(FP4_32),
    mixed(128, 128, 1).of(FP4_32),
    gated(16, 2),
    gated(32, 2),
    gated(64, 1),
    gated(144, 1),
    gated(32, 2).of(Format::SixteenBit),
    gated(144, 1).of(Format::SixteenBit),
    gated(32, 1).of(FP4_128),
    gated(80, 1).of(FP4_128),
    gated(32, 1).of(FP4_32),
    FEW,
    SOME,
    MANY,
    FEW.of(Format::SixteenBit),
    SOME.of(Format::SixteenBit),
    MANY.of(Format::SixteenBit),
    FEW.of(ROWS_128),
    SOME.of(ROWS_128),
    MANY.of(ROWS_128),
    FEW.of(BLOCKS_32),
    SOME.of(BLOCKS_32),
    MANY.of(BLOCKS_32),
    FEW.of(ROWS_32),
    SOME.of(ROWS_32),
    MANY.of(ROWS_32),
    FEW.of(FP4_128),
    SOME.of(FP4_128),
    MANY.of(FP4_128),
    FEW.of(FP4_32),
    SOME.of(FP4_32),
    MANY.of(FP4_32),
    FEW.of(GGUF_Q8),
    SOME.of(GGUF_Q8),
    MANY.of(GGUF_Q8),
    FEW.of(GGUF_FP4),
    SOME.of(GGUF_FP4),
    MANY.of(GGUF_FP4),
    portable(8, 32, 2).of(GGUF_Q8),
    portable(8, 32, 2).of(GGUF_FP4),
];

impl Kernel {
    pub const fn of(self, format: Format) -> Self {
        Self { format, ..self }
    }

    pub fn is_mixed(&self) -> bool {
        matches!(self.family, Family::Mixed | Family::Gated)
    }

    /// As `REORDERS` in kernels/sm90/mixed/shape.cuh.
    pub fn reorders(&self) -> bool {
        self.format == FP4_128 && self.rows <= 32
    }

    /// As `TOKENS_BY_TMA` there.
    pub fn has_token_map(&self) -> bool {
        match self.family {
            Family::Wide | Family::Narrow => true,
            Family::Mixed => self.rows > MOST_QUANTISED_ROWS && !self.reorders(),
            Family::Gated | Family::Portable => false,
        }
    }

    /// Adding up the largest wide tile across a cluster takes longer than a split can save.
    pub fn may_split(&self) -> bool {
        self.family != Family::Portable && (self.family != Family::Wide || self.rows * self.columns < 128 * 256)
    }

    /// Those that multiply.
    pub fn warpgroups(&self) -> u32 {
        match self.family {
            // Expanding FP4 takes many warps to hide its latency, where the registers allow.
            Family::Mixed | Family::Gated => {
                (self.columns / 64).min(if self.format.is_fp4() && self.rows <= 32 { 4 } else { 2 })
            }
            Family::Wide => self.rows / 64,
            Family::Narrow => self.columns / 64,
            Family::Portable => 2,
        }
    }

    /// The wgmma runs that a warpgroup makes of one K block, so that sums, products and scales fit the registers.
    pub fn pieces(&self) -> u32 {
        if self.columns > if self.format.weight_rows() == 1 { 160 } else { 192 } { 2 } else { 1 }
    }

    /// The free side of one wgmma.
    pub fn mma_width(&self) -> u32 {
        if self.family == Family::Narrow || self.is_mixed() { self.rows } else { self.columns / self.pieces() }
    }

    /// The rows that a grouped tile loads, in place of a box of `full_rows`, if no more are live.
    pub fn short_tail_rows(&self, full_rows: u32) -> u32 {
        let rows = match self.family {
            Family::Narrow => (full_rows / 4).max(8),
            Family::Mixed => full_rows / 2,
            _ => full_rows.saturating_sub(64).max(32),
        };
        rows.min(full_rows - 8)
    }

    pub fn threads(&self) -> u32 {
        let helper_warpgroups = u32::from(self.family != Family::Portable) + u32::from(self.is_mixed());
        128 * (self.warpgroups() + helper_warpgroups)
    }
}

impl fmt::Display for Kernel {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = match self.family {
            Family::Wide => "wide",
            Family::Narrow => "narrow",
            Family::Mixed => "mixed",
            Family::Gated => "gated",
            Family::Portable => "portable",
        };
        write!(f, "{family}_{}x{}{}", self.rows, self.columns, self.format.suffix())
    }
}
