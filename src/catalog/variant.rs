//! Which variant of a kernel a launch takes. kernels/variant.cuh says why there are several.

use super::format::{BLOCKS_128, Format};
use super::kernel::{Family, Kernel};
use super::params::{ElementType, Params};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Variant {
    General,
    LeanWhole,
    LeanSplit,
    LeanGrouped,
}

impl Variant {
    pub const ALL: [Self; 4] = [Self::General, Self::LeanWhole, Self::LeanSplit, Self::LeanGrouped];

    /// The leanest that assumes nothing false of these parameters.
    pub fn of(kernel: &Kernel, params: &Params) -> Self {
        let Params { staging, tiling, epilogue, .. } = params;
        let is = |dtype: u32, wanted: ElementType| dtype == wanted as u32;
        let has_usual_operands = if kernel.format == Format::Halves {
            is(params.a.dtype, ElementType::Bf16) && staging.a.transposed == 0 && staging.b.transposed == 0
        } else {
            is(params.a_scales.dtype, ElementType::Fp32) && is(params.b_scales.dtype, ElementType::Fp32)
        };
        let has_runs = params.k_groups.kind != 0 || tiling.summed_blocks != 0;
        let has_usual_output = epilogue.plain != 0 && epilogue.signal == 0 && is(epilogue.d.dtype, ElementType::Bf16);
        let lean = match (params.groups.kind, tiling.splits) {
            (1.., _) => Self::LeanGrouped,
            (_, 2..) => Self::LeanSplit,
            _ => Self::LeanWhole,
        };
        if has_usual_operands && !has_runs && has_usual_output && kernel.has(lean) { lean } else { Self::General }
    }

    /// The end of a function's name, and the kernels' name for the variant.
    pub fn names(self) -> (&'static str, &'static str) {
        match self {
            Self::General => ("", "GENERAL"),
            Self::LeanWhole => ("_lean", "LEAN_WHOLE"),
            Self::LeanSplit => ("_lean_split", "LEAN_SPLIT"),
            Self::LeanGrouped => ("_lean_grouped", "LEAN_GROUPED"),
        }
    }
}

impl Kernel {
    pub fn has(&self, variant: Variant) -> bool {
        let may_be_lean =
            matches!(self.family, Family::Wide | Family::Narrow) && matches!(self.format, BLOCKS_128 | Format::Halves);
        match variant {
            Variant::General => true,
            Variant::LeanWhole => may_be_lean,
            // Larger tiles are seldom split, and never in a short product.
            Variant::LeanSplit => may_be_lean && self.rows <= 128 && self.columns <= 128,
            // Groups are seldom short, but these have no register to spare in the general variant.
            Variant::LeanGrouped => {
                may_be_lean
                    && self.format == BLOCKS_128
                    && matches!((self.rows, self.columns), (128, 224..) | (192, 128))
            }
        }
    }
}
