//! Picks the kernel of a cast, and cuts up its work. kernels/quantize says what a piece of work is for each.

use crate::catalog::auxiliary::{AUXILIARY_BLOCKS_PER_SM, AUXILIARY_THREADS, Auxiliary};
use crate::catalog::params::{Cast, Divisor};
use crate::problem::{CastKind, CastProblem, RepackProblem, ScaleRule, View};
use crate::types::{DType, Gpu, Options, Result, unsupported};

const TILE_SIDE: u32 = 128;
const GROUP_TILE_ROWS: u32 = 32;

pub(crate) struct CastPlan {
    pub kernel: Auxiliary,
    pub blocks: u32,
    /// Without the views.
    pub params: Cast,
}

impl CastPlan {
    /// For a problem that is not empty.
    pub fn new(problem: &CastProblem, options: &Options, gpu: &Gpu) -> Result<Self> {
        super::check_not_forced(options)?;
        let ([batches, rows, columns], (block_rows, block_columns)) = (problem.extents, problem.block);
        let row_threads: u32 = if block_rows >= 4 { 4 } else { 1 };
        let tile_columns = block_columns * (2 * AUXILIARY_THREADS / row_threads / block_columns).max(1);
        let (kernel, per_batch, per_row, per_block) = match problem.kind {
            CastKind::Quantize(_) if problem.groups.is_some() => {
                let blocks = columns.div_ceil(block_columns) + problem.groups.map_or(0, |groups| 2 * groups.count);
                (Auxiliary::QuantizeGroups, blocks, rows.div_ceil(GROUP_TILE_ROWS), 1)
            }
            CastKind::Quantize(_) if has_aligned_runs(problem) => {
                (Auxiliary::QuantizeRows, rows, columns.next_multiple_of(block_columns) / 16, 2 * AUXILIARY_THREADS)
            }
            CastKind::Quantize(_) if has_aligned_tiles(problem) => {
                let kernel = Auxiliary::QuantizeTiles { fp32: problem.values.dtype == DType::F32 };
                (kernel, rows.div_ceil(TILE_SIDE), columns.div_ceil(TILE_SIDE), 1)
            }
            CastKind::Quantize(_) => {
                (Auxiliary::QuantizeBlocks, rows.div_ceil(block_rows), columns.div_ceil(tile_columns), 1)
            }
            CastKind::FitRows => (Auxiliary::FitRows, rows, 1, AUXILIARY_THREADS / 32),
            CastKind::Dequantize => (Auxiliary::Dequantize, rows, columns.div_ceil(4), AUXILIARY_THREADS),
            CastKind::Round => (Auxiliary::RoundTokens, rows, columns.div_ceil(4), AUXILIARY_THREADS),
            CastKind::ConvertScales => (Auxiliary::ConvertScales, columns, rows, AUXILIARY_THREADS),
        };
        let work = count_work([batches, per_batch, per_row], &problem.extents)?;
        let most_blocks = gpu.most_blocks(options.sm_budget, AUXILIARY_BLOCKS_PER_SM);
        let rule = if let CastKind::Quantize(rule) = problem.kind { rule } else { ScaleRule::default() };
        let params = Cast {
            rows,
            columns,
            block_rows: Divisor::new(block_rows),
            block_columns: Divisor::new(block_columns),
            per_batch: Divisor::new(per_batch),
            per_row: Divisor::new(per_row),
            work,
            power_of_two: rule.power_of_two.into(),
            least_magnitude: rule.least_magnitude,
            scale_by_reciprocal: rule.by_reciprocal.into(),
            vector: problem.values.has_aligned_quads().into(),
            tile_columns,
            row_threads_log2: row_threads.ilog2(),
            ..Cast::default()
        };
        Ok(Self { kernel, blocks: work.div_ceil(per_block).min(most_blocks), params })
    }

    /// For a problem that is not empty.
    pub fn of_repack(problem: &RepackProblem, options: &Options, gpu: &Gpu) -> Result<Self> {
        super::check_not_forced(options)?;
        let [batches, rows, bytes] = problem.output.extents.map(|extent| extent as u32);
        let work = count_work([batches, rows, bytes / 16], &[batches, rows, 2 * bytes])?;
        let params = Cast { per_batch: Divisor::new(rows), per_row: Divisor::new(bytes / 16), work, ..Cast::default() };
        let blocks = work.div_ceil(AUXILIARY_THREADS).min(gpu.most_blocks(options.sm_budget, AUXILIARY_BLOCKS_PER_SM));
        Ok(Self { kernel: Auxiliary::RepackFp4, blocks, params })
    }
}

fn count_work(factors: [u32; 3], extents: &[u32; 3]) -> Result<u32> {
    let work = factors.into_iter().try_fold(1u32, u32::checked_mul).filter(|&work| work <= 1 << 30);
    work.ok_or_else(|| unsupported!("{extents:?} is too large for one call; pass fewer rows at a time"))
}

fn has_aligned_runs(problem: &CastProblem) -> bool {
    let (block_rows, block_columns) = problem.block;
    let block_fits = block_rows == 1 && block_columns.is_power_of_two() && (16..=512).contains(&block_columns);
    block_fits && problem.data.is_some_and(takes_runs) && reads_runs(problem)
}

fn has_aligned_tiles(problem: &CastProblem) -> bool {
    let data_fits = |data: View| data.dtype == DType::E4M3 && (takes_runs(data) || takes_runs(data.transposed()));
    matches!(problem.block, (TILE_SIDE, TILE_SIDE | 1)) && problem.data.is_some_and(data_fits) && reads_runs(problem)
}

/// A run is 16 neighbouring values of a row.
fn reads_runs(CastProblem { values, extents, .. }: &CastProblem) -> bool {
    extents[2].is_multiple_of(16) && values.rows_are_contiguous() && values.rows_are_aligned(16)
}

fn takes_runs(codes: View) -> bool {
    codes.rows_are_contiguous() && codes.rows_are_aligned(2 * i64::from(codes.dtype.bits()))
}
