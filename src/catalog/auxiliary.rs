//! The kernels besides those for products. None can be forced.

pub use crate::spec::params::view::AUXILIARY_THREADS;

/// Enough to keep every SM busy while blocks come and go.
pub const AUXILIARY_BLOCKS_PER_SM: u32 = 64;
/// Of a card's shared memory, those with a dynamic part leave this much to their static one.
pub const AUXILIARY_STATIC_BYTES: u32 = 1024;
/// Every block reads a whole layout, so its length must stay small beside the work.
pub const MAX_GROUPS: u32 = 16_384;
/// Each has one for a warpgroup's 64 and 128 columns.
pub const INDEXER_HEADS: [u32; 3] = [16, 32, 64];
/// Of all the queries that the portable kernel takes at once.
pub const PORTABLE_HEADS: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Auxiliary {
    QuantizeRows,
    QuantizeTiles { fp32: bool },
    QuantizeBlocks,
    QuantizeGroups,
    FitRows,
    Dequantize,
    ConvertScales,
    RepackFp4,
    RoundTokens,
    Restage,
    AddPartials,
    Prenorm { vector: bool },
    Route,
    Gather,
    Activate,
    Combine { rescales: bool },
    CutRequests,
    IndexerLogits { columns: u32, heads: u32 },
    PortableLogits,
}

impl Auxiliary {
    pub fn all() -> impl Iterator<Item = Self> {
        let logits =
            INDEXER_HEADS.into_iter().flat_map(|heads| [64, 128].map(|columns| Self::IndexerLogits { columns, heads }));
        let casts = [Self::QuantizeRows, Self::QuantizeBlocks, Self::Dequantize, Self::ConvertScales, Self::RepackFp4];
        casts
            .into_iter()
            .chain([Self::RoundTokens, Self::Restage, Self::AddPartials, Self::CutRequests, Self::PortableLogits])
            .chain([Self::Route, Self::Gather, Self::Activate, Self::QuantizeGroups, Self::FitRows])
            .chain([false, true].map(|rescales| Self::Combine { rescales }))
            .chain([true, false].map(|vector| Self::Prenorm { vector }))
            .chain([true, false].map(|fp32| Self::QuantizeTiles { fp32 }))
            .chain(logits)
    }

    pub fn name(self) -> String {
        let name = match self {
            Self::QuantizeRows => "quantize_rows",
            Self::QuantizeTiles { fp32: true } => "quantize_fp32_tiles",
            Self::QuantizeTiles { fp32: false } => "quantize_tiles",
            Self::QuantizeBlocks => "quantize_blocks",
            Self::QuantizeGroups => "quantize_groups",
            Self::FitRows => "fit_rows",
            Self::Dequantize => "dequantize",
            Self::ConvertScales => "convert_scales",
            Self::RepackFp4 => "repack_fp4",
            Self::RoundTokens => "round_tokens",
            Self::PortableLogits => "portable_logits",
            Self::Restage => "restage",
            Self::AddPartials => "add_partials",
            Self::Prenorm { vector: true } => "prenorm",
            Self::Prenorm { vector: false } => "prenorm_strided",
            Self::Route => "route",
            Self::Gather => "gather",
            Self::Activate => "activate",
            Self::Combine { rescales: false } => "combine",
            Self::Combine { rescales: true } => "rescale_and_combine",
            Self::CutRequests => "cut_requests",
            Self::IndexerLogits { columns, heads } => return format!("indexer_logits_{}x{heads}", columns / heads),
        };
        name.to_owned()
    }

    pub fn uses_fp8(self) -> bool {
        let casts = [Self::QuantizeRows, Self::QuantizeBlocks, Self::Dequantize, Self::Route, Self::Activate];
        casts.contains(&self)
            || matches!(
                self,
                Self::QuantizeGroups | Self::QuantizeTiles { .. } | Self::IndexerLogits { .. } | Self::PortableLogits
            )
    }

    pub fn threads(self) -> u32 {
        match self {
            Self::IndexerLogits { columns: 64, .. } => 384,
            Self::IndexerLogits { .. } => 512,
            _ => AUXILIARY_THREADS,
        }
    }

    /// The dynamic part, at most. The build asserts that the kernel agrees.
    pub fn shared_bytes(self) -> u32 {
        match self {
            Self::Prenorm { .. } => 67_584,
            Self::IndexerLogits { columns: 64, .. } => 105_216,
            Self::IndexerLogits { .. } => 206_976,
            Self::Route => route_shared_bytes(MAX_GROUPS),
            _ => 0,
        }
    }
}

/// Two counters for each expert, and for the skipped choices.
pub fn route_shared_bytes(experts: u32) -> u32 {
    8 * (experts + 1)
}
