//! Picks the indexer's kernel, and cuts up its work. src/spec/params/indexer.rs explains the terms.

use super::kernels::{self, Auxiliary};
use super::launch::{count_work, most_blocks};
use crate::arch::launch::{Launch, MapSpec};
use crate::spec::params::indexer::{
    self as params, FOLD_FLAGS, Indexer, IndexerCuts, MX_HEADS, PORTABLE_HEADS, PortableIndexer, SLAB_KEYS,
};
use crate::spec::params::view::{AUXILIARY_THREADS, Divisor};
use crate::spec::program::{EVICT_FIRST, EVICT_NORMAL};
use crate::steps::indexer::{CutRequests, FoldFp4, Logits};
use crate::steps::view::{View, param};
use crate::types::{DType, Gpu, Options, Path, Result, unsupported};

/// About what memory can deliver in the gap between two kernels.
const EARLY_SLABS: u32 = 3;
/// Starting a task takes about as long as this many slabs.
const TASK_OVERHEAD: u64 = 2;
const PARTS_TRIED: u32 = 16;

pub(in crate::arch) fn logits(step: &Logits, options: &Options, gpu: &Gpu) -> Result<Launch> {
    check_alignment(step)?;
    let ([requests, rows, width], [pages, page_size, head_bytes]) = (step.logits.sizes(), step.keys.sizes());
    let (heads, keys) = (step.queries.sizes()[2], step.key_capacity() as u32);
    let is_mx = step.query_scales.is_some();
    let is_usual = step.lists.is_none() && step.only_if.is_none() && (!is_mx || step.head_size() == 128);
    let is_tuned = gpu.path == Some(Path::Hopper) && is_usual;
    let (kernel, unit_rows, shares_keys) =
        if is_tuned { tuned_kernel(rows, heads, is_mx) } else { portable_kernel(step) };
    let warpgroups = kernel.threads / 128 - 1;
    let units_in_request = rows.div_ceil(unit_rows);
    let units = requests.checked_mul(units_in_request).filter(|&units| units <= 1 << 24);
    let units = units.ok_or_else(|| unsupported!("{requests} x {rows} queries are too many for one call"))?;

    let slots = gpu.most_blocks(options.sm_budget, if is_tuned { 1 } else { 2 });
    let (items, parts) = match step.schedule.map(|schedule| schedule.extents[1] as u32 - 1) {
        Some(stretches) => (stretches, (slots / stretches).max(1)),
        None => (units, best_parts(units, keys.min(width).div_ceil(SLAB_KEYS), slots)),
    };
    let is_paged = step.pages.is_some();
    let [queries, weights, ends, logits] = [step.queries, step.weights, step.ends, step.logits].map(param);
    let [starts, page_table, schedule] = [step.starts, step.pages, step.schedule].map(param);
    let indexer = Indexer {
        queries,
        weights,
        starts,
        ends,
        logits,
        pages: page_table,
        schedule,
        query_scales: param(step.query_scales),
        key_policy: if is_paged && units_in_request == 1 { EVICT_FIRST } else { EVICT_NORMAL },
        logit_step: step.logits.strides[2] * i64::from(SLAB_KEYS * if shares_keys { 1 } else { warpgroups }),
        requests,
        rows,
        heads,
        head_bytes,
        width,
        keys,
        compressed: step.compressed.into(),
        fill: step.fill.into(),
        shares_keys: shares_keys.into(),
        unit_rows,
        items,
        early_slabs: if options.dependent_launch && keys > 0 { EARLY_SLABS } else { 0 },
        box_keys: 1 << if is_paged { page_size | SLAB_KEYS } else { SLAB_KEYS }.trailing_zeros(),
        units_in_request: Divisor::new(units_in_request),
        parts: Divisor::new(parts),
        page_size: Divisor::new(page_size.max(1)),
        _gap: 0,
    };
    let blocks = (items * parts).min(slots);
    if !is_tuned {
        let (lists, only_if) = (step.lists, step.only_if.map_or(0, |flags| flags.address));
        let params = PortableIndexer {
            indexer,
            keys: param(step.keys),
            scales: param(step.key_scales),
            blocks: param(lists.map(|lists| lists.blocks)),
            only_if,
            pages,
            listed: lists.map_or(0, |lists| lists.blocks.sizes()[2]),
            block_shift: lists.map_or(0, |lists| lists.block_size.ilog2()),
            blocks_follow_start: lists.is_some_and(|lists| lists.follow_start).into(),
        };
        return Ok(kernel.launch(blocks, options, params));
    }
    let map = |view, size, is_swizzled| (keys > 0).then(|| MapSpec::new(view, size, is_swizzled));
    let (of_keys, of_scales) =
        (map(step.keys, [indexer.box_keys, head_bytes], !is_mx), map(step.key_scales, [1, indexer.box_keys], false));
    Ok(Launch { maps: [of_keys, of_scales, None, None, None], ..kernel.launch(blocks, options, indexer) })
}

pub(in crate::arch) fn fold_fp4(step: &FoldFp4, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let ([_, rows, heads], blocks_in_head) = (step.products.sizes(), step.head_size / 32);
    let work = count_work([rows, heads, blocks_in_head], [rows, heads, step.head_size])?;
    let [codes, scales, folded, products] = [step.codes, step.scales, step.folded, step.products].map(param);
    let ([blocks_in_head, heads], factors) = ([blocks_in_head, heads].map(Divisor::new), param(step.factors));
    let params = params::FoldFp4 {
        codes,
        scales,
        factors,
        folded,
        products,
        flags: step.flags,
        work,
        blocks_in_head,
        heads,
        _gap: 0,
    };
    Ok(kernels::FOLD_FP4.launch(
        work.div_ceil(AUXILIARY_THREADS).min(FOLD_FLAGS).min(most_blocks(options, gpu)),
        options,
        params,
    ))
}

pub(in crate::arch) fn cut_requests(&CutRequests { lengths, schedule }: &CutRequests, options: &Options) -> Launch {
    let ([requests, rows, _], parts) = (lengths.sizes(), schedule.sizes()[1] - 1);
    kernels::CUT_REQUESTS.launch(
        1,
        options,
        IndexerCuts { lengths: param(lengths), schedule: param(schedule), requests, rows, parts, _gap: 0 },
    )
}

/// Both kernels copy 16 bytes at a time.
fn check_alignment(step: &Logits) -> Result<()> {
    let steps_on = |view: &View| view.extents[0] == 1 || view.strides[0] > 0;
    let bad_keys = [&step.keys, &step.key_scales]
        .into_iter()
        .find(|view| !view.is_empty() && (view.tma_misfit().is_some() || !steps_on(view)));
    let bad_queries =
        (!step.queries.rows_are_aligned(16) || step.queries.strides[2] % 16 != 0).then_some(&step.queries);
    match bad_keys.or(bad_queries) {
        None => Ok(()),
        Some(View { name, address, strides, .. }) => Err(unsupported!(
            "{name} is at {address:#x} with byte strides {strides:?}, but a GPU needs its last axis contiguous, \
                 and its address and other strides positive multiples of 16"
        )),
    }
}

/// With the queries in a unit, and whether its warpgroups share keys.
fn tuned_kernel(rows: u32, heads: u32, is_mx: bool) -> (Auxiliary, u32, bool) {
    let heads = heads.next_power_of_two().max(if is_mx { 32 } else { 16 });
    let (columns, shares_keys) =
        (if rows.saturating_mul(heads) <= 64 { 64 } else { 128 }, rows.saturating_mul(heads) > 128);
    let kernel = match (columns, heads) {
        (64, 32) if is_mx => kernels::MX_LOGITS_2X32,
        (64, _) if is_mx => kernels::MX_LOGITS_1X64,
        (_, 32) if is_mx => kernels::MX_LOGITS_4X32,
        _ if is_mx => kernels::MX_LOGITS_2X64,
        (64, 16) => kernels::LOGITS_4X16,
        (64, 32) => kernels::LOGITS_2X32,
        (64, _) => kernels::LOGITS_1X64,
        (_, 16) => kernels::LOGITS_8X16,
        (_, 32) => kernels::LOGITS_4X32,
        _ => kernels::LOGITS_2X64,
    };
    let warpgroups = kernel.threads / 128 - 1;
    (kernel, columns / heads * if shares_keys { warpgroups } else { 1 }, shares_keys)
}

/// As `tuned_kernel`.
fn portable_kernel(step: &Logits) -> (Auxiliary, u32, bool) {
    let (kernel, room) = match (step.query_scales, step.keys.dtype) {
        (None, _) => (kernels::PORTABLE_LOGITS, PORTABLE_HEADS),
        (_, DType::E4M3) => (kernels::MXFP8_LOGITS, MX_HEADS),
        _ => (kernels::MXFP4_LOGITS, MX_HEADS),
    };
    let [_, rows, heads] = step.queries.sizes();
    (kernel, if step.lists.is_some() { 1 } else { rows.min(room / heads.max(1).next_multiple_of(8)) }, false)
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
