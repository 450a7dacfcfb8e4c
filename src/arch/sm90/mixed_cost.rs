//! What the cost model needs to know of the mixed-input and the gated kernels, which compete only with each other. The
//! constants are fitted to FP4 products, linear layers and experts' first products on an H200.

use super::constants::Constants;
use super::kernels::{Family, Kernel};
use crate::arch::constants::constants;
use crate::arch::plan::Plan;
use crate::steps::shape::{Fusion, Shape};

const TOKEN_PRODUCERS: u32 = 5;

pub(super) const FOR_MIXED: Constants = Constants {
    narrow_launch: 0.427,
    launch_per_warp: 0.0,
    exposed_set_up: 0.502,
    oversubscription: 0.01,
    cluster_oversubscription: 0.0,
    crowded_oversubscription: 0.0,
    repeated_oversubscription: 0.0,
    head_start: 0.342,
    fill_per_kb: 0.0577,
    first_refill: 0.0,
    ingest_per_kb: 0.00871,
    load_latency: 1.68,
    shared_load_latency: 1.68,
    l2_per_mb: 0.0548,
    memory_read: 1.19,
    memory_write: 0.25,
    idle_memory: 0.0,
    straggler_per_kb: 0.0,
    reread: 0.0,
    narrow_tile_change: 0.43,
    narrow_tile_per_kb: 0.00908,
    split_set_up: 0.265,
    split_per_kb: 0.048,
    general_split: 0.0,
    mailbox_overlay: 0.0321,
    ..Constants::FITTED
};

constants! {
    /// In microseconds.
    MixedConstants {
        /// For one product of 64 rows of weights: the SM's time and a warpgroup's, each fixed and for each token.
        direct_busy = 0.117,
        direct_busy_per_token = 0.00333,
        direct_latency = 0.0789,
        direct_latency_per_token = 0.00196,
        reordered_busy = 0.107,
        reordered_busy_per_token = 0.00165,
        reordered_latency = 0.169,
        reordered_latency_per_token = 0.00194,
        natural_busy = 0.157,
        natural_busy_per_token = 0.000328,
        natural_latency = 0.166,
        natural_latency_per_token = 0.00239,
        /// A producer's time for a stage, and for each token that it quantises.
        producer_stage = 0.742,
        producer_per_token = 0.0292,
        start = 0.34,
        queueing_per_mb = 0.0132,
        per_block_beside = 0.0342,
        /// The share of the SM's time that is lost when the next kernel's blocks can oversubscribe it.
        oversubscribed_share = 0.125,
        per_split = 0.0127,
        per_kilo_outputs = 0.00764,
        gated_tile = 0.291,
        gated_split = 0.614,
        gated_per_split = 0.0523,
    }
}

pub(super) struct MixedLoad<'a> {
    pub kernel: &'a Kernel,
    pub plan: &'a Plan,
    pub shape: &'a Shape,
    pub tensor_slowdown: f64,
    pub constants: MixedConstants,
}

impl MixedLoad<'_> {
    /// What one K block of a tile takes of the SM, and of a block's time.
    pub fn step(&self) -> [f64; 2] {
        let (kernel, format, c) = (self.kernel, self.shape.format, &self.constants);
        let lines = match (kernel.reorders(), kernel.is_fp4()) {
            (true, _) => {
                [(c.reordered_busy, c.reordered_busy_per_token), (c.reordered_latency, c.reordered_latency_per_token)]
            }
            (_, true) => [(c.natural_busy, c.natural_busy_per_token), (c.natural_latency, c.natural_latency_per_token)],
            _ => [(c.direct_busy, c.direct_busy_per_token), (c.direct_latency, c.direct_latency_per_token)],
        };
        let products = f64::from(kernel.columns / 64 * format.parts().max(1));
        let tokens = f64::from(self.width()) * self.tensor_slowdown;
        let [busy, latency] = lines.map(|(fixed, per_token)| products * (fixed + per_token * tokens));
        let quantized = if matches!(self.shape.fusion, Fusion::Quantizer { .. }) {
            self.shape.m * format.token_blocks()
        } else {
            0
        };
        let producing = c.producer_stage + c.producer_per_token * f64::from(quantized);
        [
            busy,
            (latency / f64::from(kernel.warpgroups()))
                .max(producing / f64::from(self.plan.stages.min(TOKEN_PRODUCERS))),
        ]
    }

    /// Beyond what a narrow kernel would take.
    pub fn extras(&self, rounds: f64, k_blocks: f64, may_oversubscribe: bool) -> f64 {
        let (plan, kernel, splits, c) = (self.plan, self.kernel, self.plan.cluster.splits(), &self.constants);
        let in_flight_mb = f64::from(plan.stages * plan.blocks * kernel.columns) * 128e-6;
        let is_exposed = may_oversubscribe && plan.per_sm == 1;
        let lost = if is_exposed { c.oversubscribed_share * rounds * k_blocks * self.step()[0] } else { 0.0 };
        let stores = if kernel.family == Family::Gated {
            rounds
                * (c.gated_tile + if splits > 1 { c.gated_split + c.gated_per_split * f64::from(splits) } else { 0.0 })
        } else {
            c.per_split * f64::from(splits - 1) + c.per_kilo_outputs * f64::from(kernel.rows * kernel.columns) / 1024.0
        };
        c.start + c.queueing_per_mb * in_flight_mb + c.per_block_beside * f64::from(plan.per_sm - 1) + lost + stores
    }

    /// A typical tile's wgmmas are only as wide as its rows need.
    fn width(&self) -> u32 {
        let height = self.kernel.rows;
        let rows = (f64::from(self.shape.typical_rows()) / self.shape.row_tiles(height)) as u32;
        rows.max(1).next_multiple_of((height / 4).next_multiple_of(8)).min(height)
    }
}
