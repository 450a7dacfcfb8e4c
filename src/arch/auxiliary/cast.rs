//! Picks the kernel of a cast, and cuts up its work. kernels/quantize says what a piece of work is for each.

use super::kernels::{self, Auxiliary};
use super::launch::{count_work, most_blocks};
use crate::arch::launch::Launch;
use crate::spec::params::cast as params;
use crate::spec::params::groups::ScaleLayout;
use crate::spec::params::view::{AUXILIARY_THREADS, Divisor};
use crate::spec::params::weight_only::WeightCast;
use crate::steps::cast::{Cast, CastKind, QuantizeOutput, Repack, ScaleRule};
use crate::steps::groups::{GroupScales, along_k};
use crate::steps::view::{View, param};
use crate::types::{DType, Gpu, Options, Result};

const TILE_SIDE: u32 = 128;
const GROUP_TILE_ROWS: u32 = 32;

pub(in crate::arch) fn cast(step: &Cast, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let (kernel, blocks, cast) = cut_up(step, options, gpu)?;
    if let Some(weights) = &step.weights {
        return Ok(kernel.launch(blocks, options, WeightCast { cast, weights: weights.stored() }));
    }
    let Some(groups) = &step.groups else { return Ok(kernel.launch(blocks, options, cast)) };
    let scales =
        GroupScales { layout: ScaleLayout::ByGroups, columns: step.scales.map_or(0, |scales| scales.sizes()[2]) };
    Ok(kernel.launch(
        blocks,
        options,
        params::GroupCast { cast, along_k: along_k(Some(groups), step.extents[2], scales) },
    ))
}

pub(in crate::arch) fn quantize_output(step: &QuantizeOutput, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let QuantizeOutput { cast, scales, bound, count } = *step;
    let [batches, rows, columns] = cast.extents;
    let (blocks, params) = cut_into([batches, rows, 2 * columns.div_ceil(32)], AUXILIARY_THREADS, &cast, options, gpu)?;
    let (count, stores_runs) = (count.map_or(0, |count| count.address), cast.data.is_some_and(takes_runs).into());
    let params = params::OutputCast { cast: params, scales: scales.param(), count, bound, stores_runs };
    Ok(kernels::QUANTIZE_OUTPUT.launch(blocks, options, params))
}

pub(in crate::arch) fn zero_count(count: &View, options: &Options) -> Launch {
    kernels::ZERO_COUNT.launch(1, options, params::OutputCast { count: count.address, ..Default::default() })
}

/// With the blocks to launch.
pub(super) fn cut_up(step: &Cast, options: &Options, gpu: &Gpu) -> Result<(&'static Auxiliary, u32, params::Cast)> {
    let ([batches, rows, columns], (block_rows, block_columns)) = (step.extents, step.block);
    let row_threads: u32 = if block_rows >= 4 { 4 } else { 1 };
    let tile_columns = block_columns * (2 * AUXILIARY_THREADS / row_threads / block_columns).max(1);
    let rows_are_near = rows > 1 && step.values.strides[1].abs() < step.values.strides[2].abs();
    let (kernel, per_batch, per_row, per_block) = match step.kind {
        CastKind::Quantize(_) if step.groups.is_some() => {
            let blocks = columns.div_ceil(block_columns) + step.groups.map_or(0, |groups| 2 * groups.count);
            (&kernels::QUANTIZE_GROUPS, blocks, rows.div_ceil(GROUP_TILE_ROWS), 1)
        }
        CastKind::Quantize(_) if has_aligned_runs(step) => {
            (&kernels::QUANTIZE_ROWS, rows, columns.next_multiple_of(block_columns) / 16, 2 * AUXILIARY_THREADS)
        }
        CastKind::Quantize(_) if has_aligned_tiles(step) => {
            let kernel =
                if step.values.dtype == DType::F32 { &kernels::QUANTIZE_FP32_TILES } else { &kernels::QUANTIZE_TILES };
            (kernel, rows.div_ceil(TILE_SIDE), columns.div_ceil(TILE_SIDE), 1)
        }
        CastKind::Quantize(_) => {
            (&kernels::QUANTIZE_BLOCKS, rows.div_ceil(block_rows), columns.div_ceil(tile_columns), 1)
        }
        CastKind::FitRows => (&kernels::FIT_ROWS, rows, 1, AUXILIARY_THREADS / 32),
        CastKind::Dequantize if step.weights.is_some() => {
            (&kernels::DEQUANTIZE_WEIGHTS, rows, columns.div_ceil(16), AUXILIARY_THREADS)
        }
        CastKind::Dequantize if rows_are_near => (&kernels::DEQUANTIZE, columns.div_ceil(4), rows, AUXILIARY_THREADS),
        CastKind::WidenFp4 => (&kernels::WIDEN_FP4, rows, columns.div_ceil(16), AUXILIARY_THREADS),
        CastKind::Dequantize => (&kernels::DEQUANTIZE, rows, columns.div_ceil(4), AUXILIARY_THREADS),
        CastKind::Round => (&kernels::ROUND_TOKENS, rows, columns.div_ceil(4), AUXILIARY_THREADS),
        CastKind::ConvertScales => (&kernels::CONVERT_SCALES, columns, rows, AUXILIARY_THREADS),
    };
    let (blocks, params) = cut_into([batches, per_batch, per_row], per_block, step, options, gpu)?;
    let (row_threads_log2, rows_are_near) = (row_threads.ilog2(), rows_are_near.into());
    Ok((kernel, blocks, params::Cast { tile_columns, row_threads_log2, rows_are_near, ..params }))
}

/// Pieces of work along three axes, of which a block takes `per_block` at a time.
fn cut_into(
    pieces: [u32; 3],
    per_block: u32,
    step: &Cast,
    options: &Options,
    gpu: &Gpu,
) -> Result<(u32, params::Cast)> {
    let ([_, per_batch, per_row], [_, rows, columns], (block_rows, block_columns)) = (pieces, step.extents, step.block);
    let work = count_work(pieces, step.extents)?;
    let rule = if let CastKind::Quantize(rule) = step.kind { rule } else { ScaleRule::default() };
    let params = params::Cast {
        values: param(step.values),
        data: param(step.data),
        scales: param(step.scales),
        rows,
        columns,
        block_rows: Divisor::new(block_rows),
        block_columns: Divisor::new(block_columns),
        per_batch: Divisor::new(per_batch),
        per_row: Divisor::new(per_row),
        work,
        precedes_product: (step.precedes_product && gpu.has_all_sms(options.sm_budget)).into(),
        power_of_two: rule.power_of_two.into(),
        least_magnitude: rule.least_magnitude,
        scale_by_reciprocal: rule.by_reciprocal.into(),
        vector: step.values.has_aligned_quads().into(),
        ..Default::default()
    };
    Ok((work.div_ceil(per_block).min(most_blocks(options, gpu)), params))
}

pub(in crate::arch) fn repack(step: &Repack, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let [batches, rows, elements] = step.output.sizes();
    let pieces = if step.reorders_fp4 { elements / 16 } else { elements };
    let work = count_work([batches, rows, pieces], step.output.sizes())?;
    let ([values, data], [per_batch, per_row]) =
        ([step.input.data, step.output].map(param), [rows, pieces].map(Divisor::new));
    let cast = params::Cast { values, data, per_batch, per_row, work, ..Default::default() };
    let blocks = work.div_ceil(AUXILIARY_THREADS).min(most_blocks(options, gpu));
    Ok(match step.reorders_fp4 {
        true => kernels::REPACK_FP4.launch(blocks, options, cast),
        false => kernels::COPY_ROWS.launch(blocks, options, WeightCast { cast, weights: step.input.stored() }),
    })
}

pub(super) fn has_aligned_runs(step: &Cast) -> bool {
    let (block_rows, block_columns) = step.block;
    let block_fits = block_rows == 1 && block_columns.is_power_of_two() && (16..=512).contains(&block_columns);
    block_fits && step.data.is_some_and(takes_runs) && reads_runs(step)
}

fn has_aligned_tiles(step: &Cast) -> bool {
    let data_fits = |data: View| data.dtype == DType::E4M3 && (takes_runs(data) || takes_runs(data.transposed()));
    matches!(step.block, (TILE_SIDE, TILE_SIDE | 1)) && step.data.is_some_and(data_fits) && reads_runs(step)
}

/// A run is 16 neighbouring values of a row.
fn reads_runs(Cast { values, extents, .. }: &Cast) -> bool {
    extents[2].is_multiple_of(16) && values.rows_are_contiguous() && values.rows_are_aligned(16)
}

fn takes_runs(codes: View) -> bool {
    codes.rows_are_contiguous() && codes.rows_are_aligned(2 * i64::from(codes.dtype.bits()))
}
