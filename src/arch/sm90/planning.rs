//! Hopper's kernels as the planner sees them.

use super::group_cost::{self, GroupConstants};
use super::kernels::{Family, Kernel, MOST_QUANTIZED_ROWS, Variant};
use super::memory::streams_groups;
use super::{candidates, cost, launch};
use crate::arch::forced::Settings;
use crate::arch::kernel::{ProductKernel, Refusal};
use crate::arch::launch::Launch;
use crate::arch::plan::Plan;
use crate::arch::request::Request;
use crate::spec::formats::Format;
use crate::spec::params::groups::GroupKind;
use crate::spec::params::product::StoreKind;
use crate::spec::program::Tile;
use crate::steps::product::Product;
use crate::steps::shape::{Fusion, Grouping, Shape};
use crate::types::{Gpu, Path};

impl ProductKernel for Kernel {
    fn tile(&self) -> Tile {
        self.tile
    }

    fn tuned_for(&self) -> Option<Path> {
        Some(Path::Hopper)
    }

    fn is_gated(&self) -> bool {
        matches!(self.family, Family::Gated | Family::WideGated)
    }

    fn refusal(&self, Request { shape, batch_invariant, .. }: &Request) -> Option<Refusal> {
        let does_the_job = match shape.fusion {
            Fusion::None => !self.is_gated(),
            Fusion::Quantizer { .. } => self.family == Family::Mixed && self.rows.max(shape.m) <= MOST_QUANTIZED_ROWS,
            Fusion::QuantizedOutput { has_usual_operands } => {
                let only_converts = shape.output.suits_tma && shape.output.is_identity && shape.runs.is_none();
                let takes_operands = has_usual_operands || !self.has(Variant::UnsplitDense);
                self.has(Variant::Quantizing) && only_converts && takes_operands && shape.n.is_multiple_of(32)
            }
            Fusion::Gating { quantizes, suits_wide, .. } if self.family == Family::WideGated => {
                suits_wide && !quantizes
            }
            Fusion::Gating { quantizes, .. } => self.family == Family::Gated && (!quantizes || self.rows <= 32),
        };
        // With FP4, the order within a block shows in the bits, and so does which rows take the exact route together.
        let has_the_usual_bits =
            self.format != Format::Fp4 || (!self.reorders() && (self.family != Family::Mixed || self.columns == 128));
        let is_ruled_out =
            (*batch_invariant && !has_the_usual_bits) || (shape.output.signals && self.family == Family::Narrow);
        let obstacle = shape.obstacle.or(shape.mixed_obstacle.filter(|_| self.is_mixed() || self.is_gated()));
        (!does_the_job)
            .then_some(Refusal::Job)
            .or(obstacle.map(Refusal::Obstacle))
            .or(is_ruled_out.then_some(Refusal::Options))
    }

    fn is_worth_trying(&self, shape: &Shape) -> bool {
        let needs_mixed = self.is_fp4() || matches!(shape.fusion, Fusion::Quantizer { .. } | Fusion::Gating { .. });
        // The lowest tile is slower than the next as soon as it takes two rows of them.
        let is_too_low = self.family == Family::Narrow && self.rows == 8 && shape.m > 8;
        // One group with far more rows than expected would read its weights too often in a very low tile.
        let is_high_enough = shape.grouping.is_none() || self.rows >= shape.m.min(32);
        let is_too_high = self.family == Family::WideGated && shape.m <= 32;
        (self.is_mixed() || self.is_gated()) == needs_mixed
            && !is_too_low
            && !is_too_high
            && is_high_enough
            && !(streams_groups(shape) && self.is_wide())
    }

    fn for_each_plan(&self, request: &Request, gpu: &Gpu, forced: &Settings, visit: &mut dyn FnMut(Plan)) {
        candidates::for_each(self, request, gpu, forced, visit);
    }

    fn estimate(&self, plan: &Plan, request: &Request, gpu: &Gpu, mut constants: Option<&[f64]>) -> f64 {
        match self.plain_groups(&request.shape) {
            Some(grouping) => {
                let constants = GroupConstants::FITTED.or_next(&mut constants);
                group_cost::estimate(self, plan, &request.shape, grouping, gpu, &constants)
            }
            None => cost::estimate(self, plan, request, gpu, constants),
        }
    }

    #[cfg(feature = "tuning")]
    fn cost_model(&self, shape: &Shape) -> (&'static str, Vec<(&'static str, f64)>) {
        use super::constants::Constants;
        use super::mixed_cost::{FOR_MIXED, MixedConstants};
        if self.plain_groups(shape).is_some() {
            ("sm90/group_cost.rs", GroupConstants::FITTED.named_values())
        } else if self.is_mixed() {
            ("sm90/mixed_cost.rs", [FOR_MIXED.named_values(), MixedConstants::FITTED.named_values()].concat())
        } else {
            ("sm90/constants.rs", Constants::FITTED.named_values())
        }
    }

    fn launch(&self, plan: &Plan, request: &Request, product: &Product) -> Launch {
        launch::of(self, plan, request, product)
    }

    fn remark(&self, plan: &Plan, shape: &Shape) -> Option<String> {
        let is_whole = self.family == Family::Wide && plan.cluster.splits() == 1;
        let text = "Stores do not overlap the math: that takes 16-bit output in 16-byte aligned rows, sums that are only \
                    converted or with 16-bit operands get such a C, and no signal.";
        (is_whole && self.store_kind(plan, shape) != StoreKind::Overlapped).then(|| text.to_owned())
    }
}

impl Kernel {
    /// Those that have a cost model of their own. A layer's experts, which go by offsets, are less even than it assumes, and
    /// their second product starts beside the first, which favours small blocks.
    fn plain_groups(&self, shape: &Shape) -> Option<Grouping> {
        let is_plain = matches!(self.family, Family::Wide | Family::Narrow);
        shape.grouping.filter(|grouping| is_plain && grouping.kind != GroupKind::Offsets)
    }
}
