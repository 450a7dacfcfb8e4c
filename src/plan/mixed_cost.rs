//! What the cost model needs to know of the mixed-input and the gated kernels. Times are in microseconds. The constants are
//! fitted to forced plans of FP4 products, linear layers and experts' first products on an H200.

use super::Plan;
use crate::catalog::kernel::Family;
use crate::problem::{Fusion, GemmShape};

/// A fixed time, and one for each token or share.
#[derive(Clone, Copy)]
struct Line(f64, f64);

impl Line {
    fn at(self, count: u32) -> f64 {
        self.0 + self.1 * f64::from(count)
    }
}

/// For one product of 64 rows of weights: the SM's time, and a warpgroup's.
const DIRECT: [Line; 2] = [Line(0.117, 0.00333), Line(0.0789, 0.00196)];
const REORDERED_FP4: [Line; 2] = [Line(0.107, 0.00165), Line(0.169, 0.00194)];
const NATURAL_FP4: [Line; 2] = [Line(0.157, 0.000328), Line(0.166, 0.00239)];
/// A producer's time for a stage, by the tokens that it quantises.
const FEEDING: Line = Line(0.742, 0.0292);
const TOKEN_PRODUCERS: u32 = 5;

const START: f64 = 0.34;
const QUEUEING_PER_MB: f64 = 0.0132;
const PER_BLOCK_BESIDE: f64 = 0.0342;
/// The share of the SM's time that is lost when the next kernel's blocks can pile up.
const OVERSUBSCRIPTION: f64 = 0.125;
const PER_SPLIT: f64 = 0.0127;
const PER_KILO_OUTPUTS: f64 = 0.00764;
const GATED_TILE: f64 = 0.291;
const GATED_SPLIT: Line = Line(0.614, 0.0523);

pub(super) struct MixedLoad<'a> {
    pub plan: &'a Plan,
    pub shape: &'a GemmShape,
}

impl MixedLoad<'_> {
    /// What one K block of a tile takes of the SM, and of a block's time.
    pub fn step(&self) -> [f64; 2] {
        let (kernel, format) = (self.plan.kernel(), self.shape.format);
        let lines = match (kernel.reorders(), format.is_fp4()) {
            (true, _) => REORDERED_FP4,
            (_, true) => NATURAL_FP4,
            _ => DIRECT,
        };
        let products = f64::from(kernel.columns / 64 * format.parts().max(1));
        let [busy, latency] = lines.map(|line| products * line.at(self.width()));
        let quantised = if self.shape.fusion == Fusion::Quantiser { self.shape.m * format.token_blocks() } else { 0 };
        let feeding = FEEDING.at(quantised) / f64::from(self.plan.stages.min(TOKEN_PRODUCERS));
        [busy, (latency / f64::from(kernel.warpgroups())).max(feeding)]
    }

    /// Beyond what a narrow kernel would take.
    pub fn extras(&self, rounds: f64, k_blocks: f64, may_oversubscribe: bool) -> f64 {
        let (plan, kernel, splits) = (self.plan, self.plan.kernel(), self.plan.cluster.splits());
        let in_flight_mb = f64::from(plan.stages * plan.blocks * kernel.columns) * 128e-6;
        let oversubscription = if may_oversubscribe && plan.per_sm == 1 {
            OVERSUBSCRIPTION * rounds * k_blocks * self.step()[0]
        } else {
            0.0
        };
        let stores = if kernel.family == Family::Gated {
            rounds * (GATED_TILE + if splits > 1 { GATED_SPLIT.at(splits) } else { 0.0 })
        } else {
            PER_SPLIT * f64::from(splits - 1) + PER_KILO_OUTPUTS * f64::from(kernel.rows * kernel.columns) / 1024.0
        };
        START
            + QUEUEING_PER_MB * in_flight_mb
            + PER_BLOCK_BESIDE * f64::from(plan.per_sm - 1)
            + oversubscription
            + stores
    }

    /// A typical tile's wgmmas are only as wide as its rows need.
    fn width(&self) -> u32 {
        let height = self.plan.kernel().rows;
        let rows = (f64::from(self.shape.typical_rows()) / self.shape.row_tiles(height)) as u32;
        rows.max(1).next_multiple_of((height / 4).next_multiple_of(8)).min(height)
    }
}
