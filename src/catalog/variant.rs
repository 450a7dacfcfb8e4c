//! Which variant of a kernel a launch takes. kernels/variant.cuh says why there are several.

use super::format::{BLOCKS_128, Format};
use super::kernel::{Family, Kernel};
use super::params::{ElementType, GroupKind, Params};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    General,
    UnsplitDense,
    SplitDense,
    Grouped,
}

impl Variant {
    pub const ALL: [Self; 4] = [Self::General, Self::UnsplitDense, Self::SplitDense, Self::Grouped];

    /// The most specialised that assumes nothing false of these parameters.
    pub fn of(kernel: &Kernel, params: &Params) -> Self {
        let Params { pipeline, tiling, epilogue, .. } = params;
        let is = |dtype: ElementType, wanted: ElementType| dtype == wanted;
        let has_usual_operands = if kernel.format == Format::SixteenBit {
            is(params.a.dtype, ElementType::Bf16) && pipeline.a.transposed == 0 && pipeline.b.transposed == 0
        } else {
            is(params.a_scales.dtype, ElementType::Fp32) && is(params.b_scales.dtype, ElementType::Fp32)
        };
        let has_runs = params.k_groups.kind != GroupKind::Ungrouped || tiling.summed_blocks != 0;
        let has_usual_output = epilogue.plain != 0 && epilogue.signal == 0 && is(epilogue.d.dtype, ElementType::Bf16);
        let specialized = match (params.groups.kind as u32, tiling.splits) {
            (1.., _) => Self::Grouped,
            (_, 2..) => Self::SplitDense,
            _ => Self::UnsplitDense,
        };
        if has_usual_operands && !has_runs && has_usual_output && kernel.has(specialized) {
            specialized
        } else {
            Self::General
        }
    }

    /// The end of a function's name, and the kernels' name for the variant.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::General => ("", "GENERAL"),
            Self::UnsplitDense => ("_dense", "UNSPLIT_DENSE"),
            Self::SplitDense => ("_split", "SPLIT_DENSE"),
            Self::Grouped => ("_grouped", "GROUPED"),
        }
    }
}

impl Kernel {
    pub fn has(&self, variant: Variant) -> bool {
        let may_be_specialized = matches!(self.family, Family::Wide | Family::Narrow)
            && matches!(self.format, BLOCKS_128 | Format::SixteenBit);
        match variant {
            Variant::General => true,
            Variant::UnsplitDense => may_be_specialized,
            // Larger tiles are seldom split, and never in a short product.
            Variant::SplitDense => may_be_specialized && self.rows <= 128 && self.columns <= 128,
            // Groups are seldom short, but these have no register to spare in the general variant.
            Variant::Grouped => {
                may_be_specialized
                    && self.format == BLOCKS_128
                    && matches!((self.rows, self.columns), (128, 224..) | (192, 128))
            }
        }
    }
}
