//! The portable kernels, as kernels/portable/shape.cuh lays them out. The build asserts that they agree.

use std::fmt;
use std::ops::Deref;
use std::sync::LazyLock;

use crate::spec::formats::{Format, Kind};
use crate::spec::program::Tile;

/// The most FP32 tokens that a kernel rounds itself.
pub const MOST_ROUNDED_ROWS: u32 = 8;
pub const THREADS: u32 = 32 * WARPS;
const WARPS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kernel(pub Tile);

/// Every format has the forms for few, some and many tokens, and a GGUF type with its own kernels one that rounds them.
pub static KERNELS: LazyLock<Vec<Kernel>> = LazyLock::new(|| {
    let forms = |format: Format| {
        let rounding = format.decoder().and_then(|decoder| decoder.portable).map(|_| (MOST_ROUNDED_ROWS, 32, 2));
        let forms = [(16, 32, 2), (32, 128, 2), (128, 128, 1)].into_iter().chain(rounding);
        forms.map(move |(rows, columns, resident)| Kernel(Tile::new(format, rows, columns, resident)))
    };
    Format::ALL.iter().copied().flat_map(forms).collect()
});

impl Kernel {
    /// It learns the size of its scale blocks, or its decoder, at run time, so one binary serves several formats.
    pub fn compiled_as(&self) -> Self {
        let format = match self.format.kind() {
            Kind::ScaledE4m3 => Format::Blocks128,
            Kind::Fp4 => Format::Fp4,
            Kind::WeightOnly(_) if self.decodes_any() => Format::E4m3Only,
            Kind::SixteenBit | Kind::WeightOnly(_) => self.format,
        };
        Self(Tile { format, ..self.0 })
    }

    /// Its stages have the blocks as they are stored.
    pub fn is_gguf(&self) -> bool {
        self.format.decoder().is_some_and(|decoder| decoder.portable.is_some())
    }

    /// Its stages have the weights as BF16.
    pub fn decodes_any(&self) -> bool {
        self.format.decoder().is_some() && !self.is_gguf()
    }

    /// The warps that share K. That is how a few tokens fill a card without clusters.
    pub fn k_warps(&self) -> u32 {
        match self.rows {
            ..=16 if self.is_gguf() => WARPS,
            ..=16 => WARPS / 2,
            _ => 1,
        }
    }

    /// The blocks of K in a stage.
    pub fn depth(&self) -> u32 {
        if self.is_gguf() && self.rows == 32 { 2 } else { self.k_warps() }
    }

    /// A large tile's stage takes longer than a load does.
    pub fn most_stages(&self) -> u32 {
        if self.rows > 32 { 3 } else { 5 }
    }

    pub fn stage_elements(&self) -> u32 {
        self.depth() * 128 / self.format.token_bytes()
    }

    pub fn rounds_tokens(&self) -> bool {
        self.rows == MOST_ROUNDED_ROWS
    }

    pub fn token_row_bytes(&self) -> u32 {
        self.depth() * if self.rounds_tokens() { 256 } else { 128 }
    }

    pub fn weight_panel_bytes(&self) -> u32 {
        let block = if self.decodes_any() { Format::SixteenBit } else { self.format }.weight_block();
        let row_bytes = self.stage_elements() / block.values * block.bytes;
        // GGUF's rows start anywhere, and a word notes where.
        self.columns * if self.is_gguf() { (((row_bytes + 30) / 16) | 1) * 16 + 4 } else { row_bytes }
    }

    /// With room for this many tokens.
    pub fn stage_bytes(&self, rows: u32) -> u32 {
        let parts = if self.is_fp4() { 4 } else { self.format.parts() };
        let scales = self.depth() * parts * (self.rows + self.columns) * 4;
        self.weight_panel_bytes() + scales + rows * self.token_row_bytes()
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
        write!(f, "portable_{}", self.0)
    }
}
