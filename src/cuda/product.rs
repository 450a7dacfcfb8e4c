//! Joins a product's plan with its pointers, and launches it with the kernels that come before and after.

use super::arguments::{epilogue_of, k_groups_of, params_of, view_of};
use super::launch::{Grid, Launch};
use super::tensor_map::TensorMap;
use super::{Device, Stream};
use crate::catalog::auxiliary::{AUXILIARY_BLOCKS_PER_SM, Auxiliary};
use crate::catalog::kernel::Family;
use crate::catalog::params::{Boxes, Divisor, Params, PartialSums, Restage, RestagedOperand, StoreKind};
use crate::catalog::variant::Variant;
use crate::plan::{Plan, Request};
use crate::problem::{BLOCK_BYTES, GemmProblem, ScaledView, Staged, View};
use crate::types::{DType, Result, unsupported};

/// The side of a transposed operand's box.
const CHUNK: u32 = 64;

/// The full and the short box of A, those of B, and D's.
type Maps = [TensorMap; 5];
pub(crate) type ProductLaunch = Launch<Params, Maps>;

/// Our context must be current for all of these.
impl Device {
    /// The plan is for the staged product.
    ///
    /// # Safety
    /// The problem's memory and the workspace must stay valid until the stream has run the kernels.
    pub unsafe fn multiply_staged(
        &self,
        problem: &GemmProblem,
        staged: &Staged,
        plan: &Plan,
        request: &Request,
        stream: Stream,
    ) -> Result<()> {
        let has_maps = plan.kernel().family != Family::Portable;
        let mut product = self.prepare_product(
            &if has_maps { staged.product } else { staged.product_without_maps() },
            plan,
            request,
        )?;
        let most_blocks = self.gpu.most_blocks(request.sms, AUXILIARY_BLOCKS_PER_SM);
        // SAFETY: the caller's duty.
        unsafe {
            if staged.has_partials {
                let params = partial_sums_of(problem, &staged.product.d, request);
                let sum = self.prepare_auxiliary(
                    Auxiliary::AddPartials,
                    params.quads.div_ceil(32).min(most_blocks),
                    true,
                    params,
                )?;
                return self.start(&(product, sum), stream);
            }
            if has_maps {
                product.params.group_maps = staged.group_maps;
            }
            // Groups that stay in place leave the blocks nothing to do but start.
            let most_blocks = if problem.a.by_groups && problem.b.by_groups { most_blocks / 16 } else { most_blocks };
            let params =
                Restage { group_maps: product.params.group_maps, ..restage_of(problem, staged, most_blocks.max(1))? };
            let blocks = params.a.blocks + params.b.blocks;
            let restage = self.prepare_auxiliary(Auxiliary::Restage, blocks, request.dependent_launch, params)?;
            self.start(&(restage.with_maps(product.maps), product), stream)
        }
    }

    pub fn prepare_product(&self, problem: &GemmProblem, plan: &Plan, request: &Request) -> Result<ProductLaunch> {
        let (kernel, params) = (plan.kernel(), params_of(problem, plan, request));
        let mut maps = Maps::default();
        if kernel.family != Family::Portable {
            let (has_k_groups, fetches_ahead) = (problem.k_groups().is_some(), request.fetches_ahead());
            if kernel.has_token_map() {
                [maps[0], maps[1]] =
                    self.operand_maps(&problem.a.data, params.pipeline.a, has_k_groups, fetches_ahead)?;
            }
            [maps[2], maps[3]] = self.operand_maps(&problem.b.data, params.pipeline.b, has_k_groups, fetches_ahead)?;
        }
        if params.epilogue.store != StoreKind::ByQuads {
            let is_fp32 = problem.d.dtype == DType::F32;
            let columns = kernel.store_box_columns(is_fp32);
            maps[4] = TensorMap::new(self.driver, &problem.d, [16, columns], is_fp32 || columns == 64)?;
        }
        let grid = Grid {
            blocks: plan.blocks,
            threads: kernel.threads(),
            cluster: plan.cluster.size(),
            shared_bytes: plan.shared.bytes,
            dependent: request.dependent_launch,
        };
        Ok(Launch {
            function: self.product_function(plan.kernel_index, Variant::of(kernel, &params))?,
            grid,
            params,
            maps,
        })
    }

    fn operand_maps(
        &self,
        view: &View,
        boxes: Boxes,
        has_k_groups: bool,
        fetches_ahead: bool,
    ) -> Result<[TensorMap; 2]> {
        if boxes.transposed != 0 {
            let mut across = view.transposed();
            if has_k_groups {
                // kernels/sm90/k_cursor.cuh slides this window along K.
                across.extents = [across.extents[1], CHUNK.into(), across.extents[2]];
                across.strides[0] = across.strides[1];
            }
            return Ok([TensorMap::of_operand(self.driver, &across, [CHUNK; 2], fetches_ahead)?; 2]);
        }
        let with_rows = |rows| {
            TensorMap::of_operand(self.driver, view, [rows, BLOCK_BYTES / view.dtype.bytes() as u32], fetches_ahead)
        };
        // The kernel prefetches the full box's map even where it has no use for it.
        match (view.extents[1] < boxes.rows.into(), boxes.short_rows) {
            (true, short_rows) => Ok([with_rows(short_rows)?; 2]),
            (false, 0) => Ok([with_rows(boxes.rows)?; 2]),
            (false, short_rows) => Ok([with_rows(boxes.rows)?, with_rows(short_rows)?]),
        }
    }
}

fn partial_sums_of(problem: &GemmProblem, partials: &View, request: &Request) -> PartialSums {
    let [parts, rows, columns] = partials.extents.map(|extent| extent as u32);
    PartialSums {
        epilogue: epilogue_of(problem, StoreKind::ByQuads, request),
        partials: view_of(partials),
        parts,
        n: problem.shape.n,
        quads: rows * (columns / 4),
        quads_in_row: Divisor::new(columns / 4),
    }
}

fn restage_of(problem: &GemmProblem, staged: &Staged, most_blocks: u32) -> Result<Restage> {
    let targets = [&staged.product.a.data, &staged.product.b.data];
    let k_blocks = targets[usize::from(staged.restaged[1])].extents[2] as u32 / BLOCK_BYTES;
    let row_tiles = targets.map(|to| (to.extents[1] as u32).div_ceil(BLOCK_BYTES));
    let work = [0, 1].map(|side| {
        let batches = if targets[side].strides[0] == 0 { 1 } else { targets[side].extents[0] as u64 };
        u64::from(staged.restaged[side]) * batches * u64::from(row_tiles[side]) * u64::from(k_blocks)
    });
    let all_work = work[0] + work[1];
    if all_work > 1 << 30 {
        return Err(unsupported!("the operands have {all_work} tiles to restage, but the most supported is 2^30"));
    }
    let operand = |side: usize, from: &ScaledView| RestagedOperand {
        from: view_of(&from.data),
        to: view_of(targets[side]),
        rows: from.data.extents[1] as u32,
        by_groups: from.by_groups.into(),
        work: work[side] as u32,
        blocks: (work[side] * u64::from(most_blocks) / all_work).max(1).min(work[side]) as u32,
        row_tiles: Divisor::new(row_tiles[side]),
    };
    Ok(Restage {
        a: operand(0, &problem.a),
        b: operand(1, &problem.b),
        group_maps: 0,
        runs: staged.product.k_groups().map_or(0, |groups| groups.layout.address),
        along_k: k_groups_of(problem.k_groups(), problem.a.data.extents[2], problem.group_scales),
        k_blocks: Divisor::new(k_blocks),
    })
}
