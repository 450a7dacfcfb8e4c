//! Sizes the shared memory that kernels/sm90/pipeline.cuh lays out, and the boxes in which TMA fills it.

use super::kernels::{CONTROL_BYTES, Family, Kernel};
use crate::arch::plan::{Cluster, Plan, SharedLayout};
use crate::spec::formats::Format;
use crate::spec::params::product::{Boxes, StoreKind};
use crate::steps::epilogue::Output;
use crate::steps::shape::{Fusion, Shape};

/// The 128-byte swizzle repeats every 1024 bytes.
const TILE_ALIGNMENT: u32 = 1024;
/// What one operand can count on keeping in L2, whose two halves each hold a copy of what all SMs read.
pub(super) const L2_SHARE_BYTES: u64 = 16 << 20;

/// Then it is better to walk whole rows of tiles, and so read each token once.
pub(super) fn weights_stay_in_l2(shape: &Shape) -> bool {
    shape.grouping.is_none() && shape.m > shape.n && f64::from(shape.n) * shape.k_bytes() <= L2_SHARE_BYTES as f64
}

/// Groups of so few rows only stream their weights, which many small blocks do best.
pub(super) fn streams_groups(shape: &Shape) -> bool {
    shape.grouping.is_some() && shape.typical_rows() <= 32 && !shape.output.signals && !shape.transposed[0]
}

impl Kernel {
    /// A warp's share of an unsplit wide tile's staging: the least, or for FP32 whole boxes up to its 16 rows.
    fn slab_bytes(&self, is_fp32: bool, room: u32) -> u32 {
        let (least, box_bytes) = (16 * self.mma_width() * 2, 16 * self.store_box_columns(true) * 4);
        if is_fp32 {
            (room / box_bytes * box_bytes).clamp(least.next_multiple_of(box_bytes), 16 * self.columns * 4)
        } else {
            least
        }
    }

    /// `fp32_room` is the memory that a block with FP32 output may fill.
    pub(super) fn shared_layout(&self, stages: u32, splits: u32, fp32_room: Option<u32>) -> SharedLayout {
        let ring_offset = (CONTROL_BYTES + stages * self.scale_bytes()).next_multiple_of(TILE_ALIGNMENT);
        let (ring_end, warps) = (ring_offset + stages * self.stage_bytes(), self.rows / 16);
        let after_ring = SharedLayout {
            ring_offset,
            scratch_offset: ring_end,
            slab_bytes: 0,
            stage_bytes: 0,
            bytes: ring_end + self.scratch_bytes(splits),
        };
        match (self.family, splits) {
            (Family::Wide, 1) => {
                let slab_bytes =
                    self.slab_bytes(fp32_room.is_some(), fp32_room.unwrap_or(0).saturating_sub(ring_end) / warps);
                SharedLayout { slab_bytes, bytes: ring_end + warps * slab_bytes, ..after_ring }
            }
            // A large mailbox reuses the ring, for the price of a wait for the whole cluster.
            (Family::Wide | Family::Mixed, 2..) if self.scratch_bytes(splits) > 20 << 10 => SharedLayout {
                scratch_offset: ring_offset,
                bytes: ring_end.max(ring_offset + self.scratch_bytes(splits)),
                ..after_ring
            },
            _ => after_ring,
        }
    }

    /// Of A and of B: a tile's extent, or half of it where the operand may be shared.
    pub(super) fn box_rows(&self, cluster: Cluster) -> [u32; 2] {
        if self.family == Family::WideGated {
            return [self.rows, 64];
        }
        let (down, across) = if cluster == Cluster::ShareEither { (2, 2) } else { cluster.tiles() };
        [self.rows / across, if self.is_mixed() { self.columns.min(128) } else { self.columns / down }]
    }

    /// The rows that a grouped tile loads, in place of a box of `full_rows`, if no more are live.
    fn short_tail_rows(&self, full_rows: u32) -> u32 {
        let rows = match self.family {
            Family::Narrow => (full_rows / 4).max(8),
            Family::Mixed => full_rows / 2,
            _ => full_rows.saturating_sub(64).max(32),
        };
        rows.min(full_rows - 8)
    }

    /// For A and for B. The short box fits the operand's last rows.
    pub(super) fn boxes(&self, plan: &Plan, shape: &Shape) -> [Boxes; 2] {
        let [tokens, weights] = self.box_rows(plan.cluster);
        // A group's last rows are not known here, so they get a box that spares the loads of most short tails.
        let tail = if !self.has_token_map() {
            0
        } else if shape.grouping.is_some() && shape.m >= tokens {
            self.short_tail_rows(tokens)
        } else {
            shape.m % tokens
        };
        let run_of_weights = match shape.fusion {
            _ if self.family == Family::WideGated => 0,
            Fusion::Gating { apart: true, .. } => shape.n / 2,
            _ => shape.n,
        };
        [(tokens, tail, shape.transposed[0]), (weights, run_of_weights % weights, shape.transposed[1])].map(
            |(rows, short_rows, transposed)| Boxes {
                rows,
                short_rows: if transposed { 0 } else { short_rows },
                transposed: transposed.into(),
                batched: 0,
            },
        )
    }

    /// Read after a split's sum, each fragment's addends would wait for memory in turn.
    pub(super) fn adds_early(&self, plan: &Plan, Shape { output, .. }: &Shape) -> bool {
        let is_wide_split = self.family == Family::Wide && plan.cluster.splits() > 1;
        is_wide_split && output.only_adds && Output { is_identity: true, ..*output }.is_plain()
    }

    pub(super) fn store_kind(&self, plan: &Plan, shape: &Shape) -> StoreKind {
        let output = &shape.output;
        let is_fp32 = output.dtype.bytes() == 4;
        let is_one_tile = self.family == Family::Wide && plan.cluster.splits() == 1;
        let holds_c = self.format == Format::SixteenBit && output.adds_plain_c;
        if !is_one_tile || !output.suits_tma || !output.gap_step.is_multiple_of(self.store_box_columns(is_fp32)) {
            StoreKind::ByQuads
        } else if is_fp32 || !(output.is_identity || holds_c) || output.signals {
            StoreKind::Staged
        } else {
            StoreKind::Overlapped
        }
    }
}
