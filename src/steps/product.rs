//! The step of every product: dense, grouped, and with whatever its kernel does besides.

use super::cast::OutputScales;
use super::epilogue::Epilogue;
use super::groups::{GroupScales, Groups};
use super::moe::Activation;
use super::operand::ScaledView;
use super::shape::{Fusion, Grouping, Obstacle, Runs, Shape};
use super::view::{FLOAT_TYPES, Misfit, View};
use crate::spec::formats::{Format, Kind, Tokens};
use crate::spec::params::groups::{GroupKind, Listing};
use crate::types::{DType, Packing};

const MOST_TILE_ROWS: i64 = 256;

#[derive(Clone, Copy)]
pub(crate) struct Product {
    pub a: ScaledView,
    pub b: ScaledView,
    pub format: Format,
    pub epilogue: Epilogue,
    /// Batches, M, N and K, as in [`Shape`].
    pub extents: [u32; 4],
    pub rows: Option<(Groups, Grouping)>,
    pub k: KLayout,
    pub fused: Fused,
    /// A has one row, with a stride that TMA would refuse for two, and the bits must not depend on M.
    pub follows_larger_m: bool,
    /// An earlier step writes B.
    pub b_is_fresh: bool,
    /// No kernel that may still run writes B or the layout.
    pub is_written_early: bool,
}

/// What part of K each batch of the output takes.
#[derive(Clone, Copy)]
pub(crate) enum KLayout {
    Whole,
    /// `maps` is the address of E4M3 groups' tensor maps, once they are restaged.
    Groups {
        groups: Groups,
        k: u32,
        scales: Option<GroupScales>,
        maps: usize,
    },
    /// As in [`Runs`].
    Summed {
        k: u32,
        blocks: u32,
    },
}

/// As [`Fusion`], with its tensors and settings.
#[derive(Clone, Copy)]
#[allow(clippy::large_enum_variant, reason = "a step is on the heap already")]
pub(crate) enum Fused {
    Nothing,
    Quantizer {
        power_of_two_scales: bool,
    },
    QuantizedOutput(OutputScales),
    /// With `up`, B has only the gate rows, and N still counts both.
    Gating {
        sources: Option<View>,
        up: Option<ScaledView>,
        activation: Activation,
        apart: bool,
    },
}

impl Product {
    pub fn dense(a: ScaledView, b: ScaledView, format: Format, epilogue: Epilogue) -> Self {
        Self {
            extents: [epilogue.d.sizes()[0], epilogue.d.sizes()[1], b.data.sizes()[1], a.k() as u32],
            a,
            b,
            format,
            epilogue,
            rows: None,
            k: KLayout::Whole,
            fused: Fused::Nothing,
            follows_larger_m: false,
            b_is_fresh: false,
            is_written_early: false,
        }
    }

    pub fn is_empty(&self) -> bool {
        let [batches, m, n, _] = self.extents;
        self.rows.map_or(batches, |(_, grouping)| grouping.groups) == 0 || m == 0 || n == 0
    }

    pub fn m_groups(&self) -> Option<&Groups> {
        self.rows.as_ref().map(|(groups, _)| groups)
    }

    pub fn k_groups(&self) -> Option<&Groups> {
        if let KLayout::Groups { groups, .. } = &self.k { Some(groups) } else { None }
    }

    /// As the kernels of its format read it: scales for all of K as those of blocks, or else in the epilogue.
    pub fn in_blocks(&self) -> Self {
        let Tokens::E4m3 { block_k } = self.format.row().tokens else { return *self };
        let mut product = Self { a: self.a.in_blocks(1, block_k), b: self.b.in_blocks(block_k, block_k), ..*self };
        if let Some(scales) = self.b.scales.filter(|_| self.b.is_by_channel() && self.b.block_rows == 1) {
            let absent = View { address: 0, dtype: DType::F32, strides: [0; 3], ..scales };
            (product.b.scales, product.b.block_rows) = (Some(absent), block_k);
            // With an alpha of 0, they must not bring a NaN back.
            product.epilogue.column_scales =
                Some(scales.transposed()).filter(|_| self.epilogue.alpha != 0.0 && !scales.is_empty());
        }
        product
    }

    /// It includes what the tensors' addresses and strides allow the kernels to do. A null address counts as aligned.
    pub fn shape(&self) -> Shape {
        self.in_blocks().shape_as_it_is()
    }

    fn shape_as_it_is(&self) -> Shape {
        let [batches, m, n, k] = self.extents;
        let transposed = [&self.a, &self.b].map(|operand| {
            self.format == Format::SixteenBit && (self.k_groups().is_some() || !operand.data.rows_are_contiguous())
        });
        let misalignment = [('a', &self.a.data, transposed[0]), ('b', &self.b.data, transposed[1])]
            .into_iter()
            .filter(|&(name, ..)| k > 0 && (name == 'a' || self.format.decoder().is_none()))
            .find_map(|(name, view, is_transposed)| self.misalignment(name, view, is_transposed));
        let mixed_obstacle = self.mixed_obstacle(transposed[0]);
        let obstacle = match (k, self.a.block_rows) {
            (0, _) => Some(Obstacle::NoK),
            (_, 2..) => Some(Obstacle::ScaleBlocks),
            _ if self.format.decoder().is_some() => misalignment.or_else(|| self.decoding_obstacle()),
            _ => misalignment.or(mixed_obstacle.filter(|_| self.format.kind() == Kind::Fp4)),
        };
        let runs = match self.k {
            KLayout::Whole => None,
            KLayout::Groups { k, .. } => Some(Runs::Groups { k }),
            KLayout::Summed { k, blocks } => Some(Runs::Summed { k, blocks }),
        };
        let fusion = match self.fused {
            Fused::Nothing => Fusion::None,
            Fused::Quantizer { .. } => Fusion::Quantizer { from: self.a.data.dtype },
            Fused::QuantizedOutput(_) => Fusion::QuantizedOutput { has_usual_operands: self.has_usual_operands() },
            Fused::Gating { apart, activation, .. } => Fusion::Gating {
                apart,
                quantizes: self.quantizes(),
                suits_wide: self.suits_wide_gating(&activation, apart),
            },
        };
        Shape {
            batches,
            m,
            n,
            k,
            format: self.format,
            transposed,
            packed_scales: [self.a, self.b].map(|side| side.has_packed_scales()),
            output: self.epilogue.output(n),
            obstacle,
            misalignment,
            mixed_obstacle,
            fusion,
            grouping: self.rows.map(|(_, grouping)| grouping),
            runs,
            b_is_fresh: self.b_is_fresh || runs.is_some() || self.format == Format::Rows128,
            is_written_early: self.is_written_early,
        }
    }

    /// BF16 along K, or any with FP32 scales.
    pub fn has_usual_operands(&self) -> bool {
        [self.a, self.b].iter().all(|side| match self.format {
            Format::SixteenBit => side.data.dtype == DType::BF16 && side.data.rows_are_contiguous(),
            _ => side.has_fp32_scales(),
        })
    }

    /// Its tokens are E4M3, in blocks that no kernel takes with these weights.
    pub fn needs_wider_tokens(&self) -> bool {
        self.format.decoder().is_some() && self.a.scales.is_some()
    }

    pub fn quantizes(&self) -> bool {
        self.format.parts() > 0 && self.a.scales.is_none()
    }

    fn suits_wide_gating(&self, Activation { swiglu, hidden, .. }: &Activation, apart: bool) -> bool {
        // Up rows must start on a run of scales.
        let has_whole_runs =
            swiglu.interleave.is_multiple_of(64) || self.b.scales.is_none() || self.b.data.sizes()[1] < self.extents[2];
        let stores_by_sixteens =
            hidden.data.extents[2] % 16 == 0 && hidden.data.rows_are_contiguous() && hidden.data.rows_are_aligned(16);
        apart == swiglu.has_gate()
            && has_whole_runs
            && stores_by_sixteens
            && hidden.block_k == 128
            && self.m_groups().is_none_or(|groups| groups.listing != Listing::Choices)
    }

    fn misalignment(&self, name: char, view: &View, is_transposed: bool) -> Option<Obstacle> {
        // A sum over batches walks through TMA's, of which a repeated matrix has only one.
        let repeats = matches!(self.k, KLayout::Summed { .. }) && view.extents[0] > 1 && view.strides[0] == 0;
        let misfit = if is_transposed { view.transposed().tma_misfit() } else { view.tma_misfit() };
        match misfit {
            _ if repeats => Some(Obstacle::Misfit(name, Misfit::Stride)),
            Some(Misfit::NotContiguous) if is_transposed && self.k_groups().is_some() => {
                Some(Obstacle::NotTransposed(name))
            }
            Some(misfit) => Some(Obstacle::Misfit(name, misfit)),
            None if name == 'b' => None,
            None if is_transposed => (!self.groups_start_aligned()).then_some(Obstacle::UnalignedGroups),
            None => self.follows_larger_m.then_some(Obstacle::Misfit(name, Misfit::Stride)),
        }
    }

    fn mixed_obstacle(&self, a_is_transposed: bool) -> Option<Obstacle> {
        let tokens = if matches!(self.fused, Fused::Gating { .. }) { self.a.data.extents[1] } else { MOST_TILE_ROWS };
        let folded_scales = self.b.scales.filter(|_| self.format.kind() == Kind::Fp4);
        if a_is_transposed {
            Some(Obstacle::Misfit('a', Misfit::NotContiguous))
        } else if self.a.k() * i64::from(self.format.token_bytes()) % 16 != 0 {
            Some(Obstacle::OddK)
        } else if !self.a.views().all(|view| is_near(view, tokens))
            || folded_scales.is_some_and(|scales| !is_near(&scales, i64::MAX))
        {
            Some(Obstacle::FarRows)
        } else {
            self.epilogue.signal.map(|_| Obstacle::Signals)
        }
    }

    fn decoding_obstacle(&self) -> Option<Obstacle> {
        let up = if let Fused::Gating { up, .. } = self.fused { up } else { None };
        let alignment = self.format.row_alignment();
        let of_weights = |weights: ScaledView| {
            let reads = |scales: View| match self.format {
                Format::E4m3Only => true,
                Format::Mxfp4Only => matches!(scales.dtype, DType::UE8M0 | DType::UE8M0X4),
                Format::Nvfp4 => scales.dtype == DType::E4M3,
                _ => FLOAT_TYPES.contains(&scales.dtype) && (weights.block_rows == 1 || scales.strides[1] == 0),
            };
            if weights.packing == Packing::Awq || !weights.data.rows_are_contiguous() {
                Some(Obstacle::NotRepacked)
            } else if weights.is_repacked() {
                Some(Obstacle::RepackedForFp8)
            } else if !weights.data.rows_are_aligned(alignment.into()) {
                Some(Obstacle::UnalignedRows(alignment))
            } else if let Some(misfit) = weights.bytes().tma_misfit().filter(|_| alignment == 16) {
                Some(Obstacle::Misfit('b', misfit))
            } else {
                (!weights.scales.is_none_or(reads)).then_some(Obstacle::OddScales)
            }
        };
        std::iter::once(self.b).chain(up).find_map(of_weights).or(self.epilogue.signal.map(|_| Obstacle::Signals))
    }

    /// A transposed tile of A starts at its group's first row, which is then TMA's innermost coordinate.
    fn groups_start_aligned(&self) -> bool {
        self.m_groups().is_none_or(|groups| {
            groups.kind == GroupKind::Counts || (groups.kind == GroupKind::Ends && groups.alignment.is_multiple_of(8))
        })
    }
}

/// Whether 32 bits reach so many rows of a matrix.
fn is_near(view: &View, rows: i64) -> bool {
    let span = View { extents: [1, rows.min(view.extents[1]), view.extents[2]], ..*view }.span();
    span.end - span.start < 1 << 31
}
