//! Estimates a wide or narrow kernel's time with groups along M, whose sizes it can only guess. The constants are fitted
//! on an H100 and an H200.

use super::constants::Constants;
use super::cost::{math, store_effort};
use super::kernels::Kernel;
use crate::arch::constants::{constants, slowest};
use crate::arch::plan::{Cluster, Plan};
use crate::spec::params::groups::GroupKind;
use crate::steps::shape::{Grouping, Shape};
use crate::types::Gpu;

/// The groups' rows lie evenly within this share of their mean.
const SPREAD: f64 = 0.3;
/// How far that mean is off, as a share.
const MEAN_ERROR: f64 = 0.03;
/// Of a masked product's expected rows, which callers round up.
const MASKED_SHARE: f64 = 0.85;
/// Those that pad a group of ids.
const PADDING_ROWS: f64 = 64.0;

constants! {
    /// Times are in microseconds, and sizes in KB.
    GroupConstants {
        launch = 0.372,
        fill_per_kb = 0.131,
        /// The factor on the tensor cores' time in a wide kernel.
        wide_step = 1.19,
        /// The share of a dead warpgroup's time that is saved: of three, and of two that halve the tile.
        third_warpgroup_saving = 0.522,
        halved_saving = 0.552,
        /// The factor on a warpgroup's time for a K block.
        serial = 0.929,
        ingest_per_kb = 0.012,
        multicast_ingest = 0.937,
        load_latency = 1.02,
        wide_tile_change = 0.146,
        narrow_tile_change = 0.0194,
        tile_per_kb = 0.0351,
        /// Time over that at nominal bandwidth.
        memory_read = 1.07,
        memory_write = 0.738,
        padding_write = 2.62,
        /// The share of the weights that each further tile of a column reads again; in pairs, each after the second.
        reread = 0.509,
        paired_reread = 0.0195,
        /// The share that memory's time grows by for each further block on an SM, and for each share of idle SMs.
        crowded_memory = 0.092,
        idle_memory = 0.0492,
        /// Blocks finish at different times, and the last few cannot keep memory busy. For a tile's weights.
        wide_end_per_kb = 0.00058,
        narrow_end_per_kb = 0.00579,
        l2_per_mb = 0.061,
        /// Every block reads all the ids.
        per_thousand_ids = 3.29,
        /// At the power limit, loads cost clock rate. This is half of what long runs fit, since short ones would lose by more.
        group_power_per_mb = 0.02,
    }
}

pub(super) fn estimate(
    kernel: &Kernel,
    plan: &Plan,
    shape: &Shape,
    grouping: Grouping,
    gpu: &Gpu,
    c: &GroupConstants,
) -> f64 {
    let rows = f64::from(grouping.expected_rows) * if grouping.kind == GroupKind::Counts { MASKED_SHARE } else { 1.0 };
    let tiles_down = |height| mean_tiles(rows, shape.m, height);
    let [groups, n, height, columns, per_sm, k_blocks] =
        [grouping.groups, shape.n, kernel.rows, kernel.columns, plan.per_sm, shape.k_blocks()].map(f64::from);
    let (down, is_wide, is_paired) = (tiles_down(kernel.rows), kernel.is_wide(), plan.cluster == Cluster::ShareEither);
    let tiles = groups * down * f64::from(plan.grid.1);
    let share = tiles / f64::from(plan.blocks);
    // With few groups, chance decides whether there is another round.
    let of_chance = down.fract() * (1.0 - down.fract()) / groups / down.powi(2);
    let rounds = mean_rounds(share, (of_chance + MEAN_ERROR.powi(2) * (down - 1.0).min(1.0)).sqrt());

    let live = if is_wide { tiles_down(64) * 64.0 / (down * height) } else { 1.0 };
    let saving = match (kernel.warpgroups(), kernel.columns) {
        (3, _) => c.third_warpgroup_saving,
        (2, 256) => c.halved_saving,
        _ => 0.0, // a warpgroup takes as long alone
    };
    let [tensor, serial] = math(kernel, f64::from(kernel.warpgroups()), plan.per_sm, gpu, &Constants::FITTED);
    let tensor = tensor * if is_wide { c.wide_step * (1.0 - (1.0 - live) * saving.min(1.0)) } else { 1.0 };
    let (tokens_kb, weights_kb) = (if is_wide { height * live } else { height.min(rows + 8.0) } / 8.0, columns / 8.0);
    let stacked = (down - 1.0).min(1.0);
    let shared_kb = if is_paired { stacked * weights_kb + (1.0 - stacked) * tokens_kb } else { 0.0 };
    let ingest = c.ingest_per_kb * (tokens_kb + weights_kb + (c.multicast_ingest - 1.0) * shared_kb);
    let refill = (c.load_latency + c.serial * serial) / f64::from(plan.stages);
    let step = slowest([per_sm * tensor, per_sm * ingest, c.serial * serial, refill]);
    let stores =
        c.tile_per_kb * 2.0 * height * columns * live / 1024.0 * store_effort(kernel, plan, shape, &Constants::FITTED);
    let sm = rounds * (k_blocks * step + stores + if is_wide { c.wide_tile_change } else { c.narrow_tile_change });

    let rereads = if is_paired { c.paired_reread * (down - 2.0).max(0.0) } else { c.reread * (down - 1.0) };
    let read = (n * (1.0 + rereads) * (1.0 + c.crowded_memory * (per_sm - 1.0)) + rows) * shape.k_bytes();
    let ids = if grouping.kind == GroupKind::RowIds { 1.0 } else { 0.0 };
    let written =
        (c.memory_write * rows + c.padding_write * ids * PADDING_ROWS) * n * shape.output.dtype.bytes() as f64;
    let idle = c.idle_memory * (1.0 - tiles / f64::from(gpu.sms)).max(0.0);
    let end = if is_wide { c.wide_end_per_kb } else { c.narrow_end_per_kb } * k_blocks * weights_kb / per_sm;
    let memory = groups * (c.memory_read * read + written) * (1.0 + idle) / gpu.bandwidth + end;

    let l2_mb = tiles * k_blocks * (tokens_kb + weights_kb - shared_kb / 2.0) / 1e3;
    let scan = ids * c.per_thousand_ids * f64::from(shape.m) / 1e3;
    // Where memory sets the pace, the clock does not matter.
    let power = c.group_power_per_mb * l2_mb * (sm / memory).powi(2).min(1.0);
    slowest([sm, memory, c.l2_per_mb * l2_mb, scan])
        + power
        + c.launch
        + c.fill_per_kb * (height + columns) / 8.0 * per_sm
}

/// In a column of a group that has room for `most` rows.
fn mean_tiles(rows: f64, most: u32, height: u32) -> f64 {
    let [low, high] = [1.0 - SPREAD, 1.0 + SPREAD].map(|share| (share * rows).min(most.into()) / f64::from(height));
    let integral_of_ceil = |x: f64| x.floor() * (x.floor() + 1.0) / 2.0 + x.ceil() * x.fract();
    if high > low { (integral_of_ceil(high) - integral_of_ceil(low)) / (high - low) } else { high.ceil() }.max(1.0)
}

/// If a block's share of the tiles is normally distributed, with this deviation relative to it.
fn mean_rounds(share: f64, deviation: f64) -> f64 {
    const MIDDLES_OF_EIGHTHS: [f64; 8] = [-1.53, -0.89, -0.49, -0.16, 0.16, 0.49, 0.89, 1.53];
    MIDDLES_OF_EIGHTHS.iter().map(|z| (share * (1.0 + z * deviation)).ceil().max(1.0)).sum::<f64>() / 8.0
}
