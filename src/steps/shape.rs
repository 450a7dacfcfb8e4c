//! What a plan needs to know of a product.

use std::fmt;

use super::epilogue::Output;
use super::view::Misfit;
use crate::spec::formats::Format;
use crate::spec::params::groups::GroupKind;
use crate::types::DType;

/// Samples of a group's rows over those expected.
const GROUP_SIZES: [f64; 6] = [0.75, 0.85, 0.95, 1.05, 1.15, 1.25];

/// Why the tuned kernels cannot take a problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Obstacle {
    NoK,
    ScaleBlocks,
    Misfit(char, Misfit),
    NotTransposed(char),
    UnalignedGroups,
    OddK,
    FarRows,
    Signals,
    NotRepacked,
    RepackedForFp8,
    UnalignedRows(u32),
    OddScales,
    UnpackedScales,
    KGroups,
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoK => write!(f, "K is 0, so there is nothing to multiply"),
            Self::ScaleBlocks => write!(f, "the tuned kernels take scales on a for each row"),
            Self::Misfit(name, Misfit::NotContiguous) => {
                write!(f, "{name} is not contiguous along K, as loads of 16 bytes need")
            }
            Self::NotTransposed(name) => {
                write!(f, "{name} is not contiguous across its rows, as 16-bit groups along K need")
            }
            Self::UnalignedGroups => {
                write!(
                    f,
                    "a is transposed, and its groups need not start at multiples of 8 rows, as loads of 16 bytes need"
                )
            }
            Self::OddK => {
                write!(f, "a row of a does not end on a multiple of 16 bytes, as the mixed-input kernels need")
            }
            Self::FarRows => {
                write!(
                    f,
                    "the rows of a or of some scales lie too far apart for the mixed-input kernels' 32-bit offsets"
                )
            }
            Self::NotRepacked => write!(f, "the rows of the weights do not lie along K, as they would after a repack"),
            Self::RepackedForFp8 => write!(f, "repacked FP4 is for E4M3 tokens, while BF16 ones meet plain weights"),
            Self::UnalignedRows(bytes) => {
                write!(f, "the rows of the weights do not start at multiples of {bytes} bytes")
            }
            Self::OddScales => write!(
                f,
                "the tuned kernels take integers with floating-point scales for single rows, and E2M1 with UE8M0 scales in 1x32 blocks or E4M3 ones in 1x16"
            ),
            Self::Signals => write!(f, "the tuned kernels for these operands give no signals"),
            Self::UnpackedScales => write!(
                f,
                "with 1x128 scales on a, the tuned kernels take those of FP4 weights as aligned words of four UE8M0"
            ),
            Self::KGroups => write!(f, "the tuned kernels take no groups along K"),
            Self::Misfit(name, Misfit::Base) => {
                write!(f, "the address of {name} is not a multiple of 16, as loads of 16 bytes need")
            }
            Self::Misfit(name, Misfit::Stride) => {
                write!(
                    f,
                    "a row or batch stride of {name} is not a positive multiple of 16 bytes, as loads of 16 bytes need"
                )
            }
        }
    }
}

/// What a plan can know of groups along M, whose sizes are on the device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Grouping {
    pub groups: u32,
    pub expected_rows: u32,
    pub kind: GroupKind,
}

impl Grouping {
    /// For rows that each pick one of the groups at random. It counts only those that get any.
    pub fn of_random_picks(groups: u32, rows: f64) -> Self {
        let groups = f64::from(groups.max(1));
        let picked = (groups * (1.0 - (-rows / groups).exp())).round().max(1.0);
        Self { groups: picked as u32, expected_rows: (rows / picked).round().max(1.0) as u32, kind: GroupKind::Offsets }
    }
}

/// What the kernel does besides multiplying.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Fusion {
    None,
    /// A is not quantised yet, or for a weight-only format not rounded.
    Quantizer {
        from: DType,
    },
    /// D is E4M3, with a power of two for each 32 of a row.
    QuantizedOutput {
        has_usual_operands: bool,
    },
    /// It gathers the tokens, and D gets their activations. With `apart`, a tile's gate rows and its up rows are two runs
    /// of B; else they take turns in one. It can quantise a single token.
    Gating {
        apart: bool,
        quantizes: bool,
        suits_wide: bool,
    },
}

/// Where each batch of the output takes a run of K of its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Runs {
    /// Groups out of `k` elements.
    Groups { k: u32 },
    /// Partial sums over the `blocks` K blocks of all the operands' batches, which have `k` elements each.
    Summed { k: u32, blocks: u32 },
}

/// Everything about a product that a plan depends on. It holds no pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Shape {
    pub batches: u32,
    /// With groups along M, only the capacity.
    pub m: u32,
    pub n: u32,
    /// With runs, that of a typical one.
    pub k: u32,
    pub format: Format,
    /// A and B, if they are 16-bit and TMA reads them across their rows.
    pub transposed: [bool; 2],
    /// A and B, if their scales are aligned words of four UE8M0.
    pub packed_scales: [bool; 2],
    pub output: Output,
    pub obstacle: Option<Obstacle>,
    /// What makes the portable kernels load in smaller pieces.
    pub misalignment: Option<Obstacle>,
    /// What else keeps the mixed-input and the gated kernels from it.
    pub mixed_obstacle: Option<Obstacle>,
    pub fusion: Fusion,
    pub grouping: Option<Grouping>,
    pub runs: Option<Runs>,
    /// B is no layer's weights but this step's data, so it is never read before the prior kernel has ended.
    pub b_is_fresh: bool,
    /// No kernel that may still run writes B or the layout.
    pub is_written_early: bool,
}

impl Shape {
    /// With operands that the tuned kernels take, and BF16 output.
    #[cfg(any(test, feature = "tuning"))]
    pub fn dense(format: Format, [batches, m, n, k]: [u32; 4]) -> Self {
        let output = Output {
            dtype: DType::BF16,
            suits_tma: true,
            is_identity: true,
            only_adds: false,
            adds_plain_c: false,
            signals: false,
            gap_step: 0,
        };
        Self {
            batches,
            m,
            n,
            k,
            format,
            transposed: [false; 2],
            packed_scales: [false, format == Format::Fp4],
            output,
            obstacle: None,
            misalignment: None,
            mixed_obstacle: None,
            fusion: Fusion::None,
            grouping: None,
            runs: None,
            b_is_fresh: false,
            is_written_early: false,
        }
    }

    /// Of a row of weights.
    pub fn k_bytes(&self) -> f64 {
        let block = self.format.weight_block();
        f64::from(self.k) * (f64::from(block.bytes) / f64::from(block.values))
    }

    pub fn k_blocks(&self) -> u32 {
        self.k.div_ceil(self.format.block_elements())
    }

    /// The separate products: batches, or groups.
    pub fn matrices(&self) -> u32 {
        self.grouping.map_or(self.batches, |grouping| grouping.groups)
    }

    /// The rows of one of them.
    pub fn typical_rows(&self) -> u32 {
        self.grouping.map_or(self.m, |grouping| grouping.expected_rows)
    }

    /// The tiles of this height that those rows take. Groups are taken to lie within 30% of what is expected.
    pub fn row_tiles(&self, height: u32) -> f64 {
        if self.grouping.is_none() {
            return self.tiles_for(1.0, height);
        }
        GROUP_SIZES.map(|share| self.tiles_for(share, height)).iter().sum::<f64>() / GROUP_SIZES.len() as f64
    }

    /// The same for the largest of those groups.
    pub fn most_row_tiles(&self, height: u32) -> f64 {
        self.tiles_for(GROUP_SIZES[GROUP_SIZES.len() - 1], height)
    }

    fn tiles_for(&self, share: f64, height: u32) -> f64 {
        ((share * f64::from(self.typical_rows())).min(self.m.into()) / f64::from(height)).ceil()
    }
}
