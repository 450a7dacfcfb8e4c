//! Cuts up the work of the kernels that come before or after a product.

use super::kernels::{ADD_PARTIALS, RESTAGE};
use super::launch::most_blocks;
use crate::arch::launch::{Launch, MOST_MAPS, MapSpec};
use crate::spec::formats::BLOCK_BYTES;
use crate::spec::params::staging::{self as params, PartialSums, RestagedOperand};
use crate::spec::params::view::Divisor;
use crate::steps::groups::along_k;
use crate::steps::product::KLayout;
use crate::steps::staging::{AddPartials, Restage};
use crate::steps::view::param;
use crate::types::{Gpu, Options, Result, unsupported};

pub(in crate::arch) fn add_partials(step: &AddPartials, options: &Options, gpu: &Gpu) -> Launch {
    let ([parts, rows, columns], n) = (step.partials.sizes(), step.n);
    let (epilogue, partials, quads) = (step.epilogue.param(n), param(step.partials), rows * (columns / 4));
    let params = PartialSums { epilogue, partials, parts, n, quads, quads_in_row: Divisor::new(columns / 4) };
    ADD_PARTIALS.launch(
        quads.div_ceil(32).min(most_blocks(options, gpu)),
        &Options { dependent_launch: true, ..*options },
        params,
    )
}

/// `maps` are the product's, if its kernel has any. Those of each group along K are made from them.
pub(in crate::arch) fn restage(
    step: &Restage,
    maps: [Option<MapSpec>; MOST_MAPS],
    options: &Options,
    gpu: &Gpu,
) -> Result<Launch> {
    let targets = [step.product.a.data, step.product.b.data];
    let k_blocks = targets[usize::from(step.copies[1])].sizes()[2] / BLOCK_BYTES;
    let row_tiles = targets.map(|to| to.sizes()[1].div_ceil(BLOCK_BYTES));
    let work = [0, 1].map(|side| {
        let batches = if targets[side].strides[0] == 0 { 1 } else { targets[side].extents[0] as u64 };
        u64::from(step.copies[side]) * batches * u64::from(row_tiles[side]) * u64::from(k_blocks)
    });
    let all_work = work[0] + work[1];
    if all_work > 1 << 30 {
        return Err(unsupported!("the operands have {all_work} tiles to restage, but the most supported is 2^30"));
    }
    // Groups that stay in place leave the blocks nothing to do but start.
    let most_blocks =
        (most_blocks(options, gpu) / if step.from.iter().all(|side| side.is_by_groups()) { 16 } else { 1 }).max(1);
    let [a, b] = [0, 1].map(|side| RestagedOperand {
        from: param(step.from[side].data),
        to: param(targets[side]),
        rows: step.from[side].data.sizes()[1],
        by_groups: step.from[side].is_by_groups().into(),
        work: work[side] as u32,
        blocks: (work[side] * u64::from(most_blocks) / all_work).max(1).min(work[side]) as u32,
        row_tiles: Divisor::new(row_tiles[side]),
        _gap: 0,
    });
    let (runs, scales, group_maps) = match step.product.k {
        KLayout::Groups { groups, scales, maps: address, .. } => {
            (groups.layout.address, scales, maps[0].map_or(0, |_| address))
        }
        KLayout::Whole | KLayout::Summed { .. } => (0, None, 0),
    };
    let along_k = along_k(step.groups.as_ref(), step.from[0].data.sizes()[2], scales.unwrap_or_default());
    let params = params::Restage { a, b, group_maps, runs, along_k, k_blocks: Divisor::new(k_blocks), _gap: 0 };
    Ok(Launch { maps, ..RESTAGE.launch(a.blocks + b.blocks, options, params) })
}
