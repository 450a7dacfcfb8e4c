//! Picks the indexer's kernel, and cuts up its work. kernels/indexer/arguments.cuh explains the terms.

use crate::catalog::auxiliary::{Auxiliary, INDEXER_HEADS, PORTABLE_HEADS};
use crate::catalog::params::{Divisor, EVICT_FIRST, EVICT_NORMAL, Indexer, SLAB_KEYS};
use crate::problem::IndexerProblem;
use crate::types::{Gpu, Options, Result, unsupported};

/// About what memory can deliver in the gap between two kernels.
const EARLY_SLABS: u32 = 3;
/// Starting a task takes about as long as this many slabs.
const TASK_OVERHEAD: u64 = 2;
const PARTS_TRIED: u32 = 16;

pub(crate) struct IndexerPlan {
    pub kernel: Auxiliary,
    pub blocks: u32,
    /// Without the views.
    pub params: Indexer,
}

impl IndexerPlan {
    /// For a problem that is not empty.
    pub fn new(problem: &IndexerProblem, options: &Options, gpu: &Gpu) -> Result<Self> {
        super::check_not_forced(options)?;
        problem.check_alignment()?;
        let [requests, rows, width] = problem.logits.extents.map(|extent| extent as u32);
        let [_, page_size, head_bytes] = problem.keys.extents.map(|extent| extent as u32);
        let (heads, keys) = (problem.queries.extents[2] as u32, problem.key_capacity() as u32);
        let (kernel, unit_rows, shares_keys) = if gpu.is_hopper() {
            tuned_kernel(rows, heads)
        } else {
            (Auxiliary::PortableLogits, rows.min(PORTABLE_HEADS / heads.max(1).next_multiple_of(8)), false)
        };
        let warpgroups = kernel.threads() / 128 - 1;
        let units_in_request = rows.div_ceil(unit_rows);
        let units = requests.checked_mul(units_in_request).filter(|&units| units <= 1 << 24);
        let units = units.ok_or_else(|| unsupported!("{requests} x {rows} queries are too many for one call"))?;

        let slots = gpu.most_blocks(options.sm_budget, if gpu.is_hopper() { 1 } else { 2 });
        let (items, parts) = match problem.schedule.map(|schedule| schedule.extents[1] as u32 - 1) {
            Some(stretches) => (stretches, (slots / stretches).max(1)),
            None => (units, best_parts(units, keys.min(width).div_ceil(SLAB_KEYS), slots)),
        };
        let is_paged = problem.pages.is_some();
        let params = Indexer {
            key_policy: if is_paged && units_in_request == 1 { EVICT_FIRST } else { EVICT_NORMAL },
            logit_step: problem.logits.strides[2] * i64::from(SLAB_KEYS * if shares_keys { 1 } else { warpgroups }),
            requests,
            rows,
            heads,
            head_bytes,
            width,
            keys,
            compressed: problem.compressed.into(),
            fill: problem.fill.into(),
            shares_keys: shares_keys.into(),
            unit_rows,
            items,
            early_slabs: if options.dependent_launch && keys > 0 { EARLY_SLABS } else { 0 },
            box_keys: 1 << if is_paged { page_size | SLAB_KEYS } else { SLAB_KEYS }.trailing_zeros(),
            units_in_request: Divisor::new(units_in_request),
            parts: Divisor::new(parts),
            page_size: Divisor::new(page_size.max(1)),
            ..Indexer::default()
        };
        Ok(Self { kernel, blocks: (items * parts).min(slots), params })
    }
}

/// With the queries in a unit, and whether its warpgroups share keys.
fn tuned_kernel(rows: u32, heads: u32) -> (Auxiliary, u32, bool) {
    let heads = heads.next_power_of_two().max(INDEXER_HEADS[0]);
    let (columns, shares_keys) = match rows.saturating_mul(heads) {
        ..=64 => (64, false),
        65..=128 => (128, false),
        _ => (128, true),
    };
    let kernel = Auxiliary::IndexerLogits { columns, heads };
    (kernel, columns / heads * if shares_keys { kernel.threads() / 128 - 1 } else { 1 }, shares_keys)
}

/// The windows are on the device, so this takes them to be full, and half a task to be lost to their differences.
fn best_parts(units: u32, slabs: u32, slots: u32) -> u32 {
    let half_slabs = |parts: &u32| {
        let rounds = (u64::from(units) * u64::from(*parts)).div_ceil(slots.into());
        (2 * rounds + u64::from(units > 1)) * (u64::from(slabs.div_ceil(*parts)) + TASK_OVERHEAD)
    };
    let least = (slots / units).max(1);
    (least..least + PARTS_TRIED).min_by_key(half_slabs).unwrap_or(least)
}
