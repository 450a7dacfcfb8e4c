//! A way to launch a product, in the terms that all architectures share.

use super::request::Request;
use crate::spec::params::groups::Groups;
use crate::spec::params::product::{Params, Pipeline, Tiling};
use crate::spec::params::view::{Divisor, View};
use crate::spec::program::Tile;
use crate::steps::product::Product;
use crate::steps::shape::{Runs, Shape};
use crate::steps::view::param;
use crate::types::Gpu;

/// The shared memory that the system takes for each block.
pub(crate) const BLOCK_OVERHEAD: u32 = 1024;

/// For each of that many blocks on one SM.
pub(crate) fn shared_room(gpu: &Gpu, blocks_per_sm: u32) -> u32 {
    (gpu.shared_bytes + BLOCK_OVERHEAD) / blocks_per_sm - BLOCK_OVERHEAD
}

/// What the blocks of a cluster do together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Cluster {
    Alone,
    /// Two tiles, one below the other, load their weights once.
    ShareWeights,
    /// Two tiles side by side load their tokens once.
    ShareTokens,
    /// Two tiles of a group that follow each other share whichever they have in common.
    ShareEither,
    /// This many blocks each take a run of K for one tile.
    Split(u32),
}

impl Cluster {
    /// Tiles along M and along N.
    pub fn tiles(self) -> (u32, u32) {
        (1 + u32::from(self == Self::ShareWeights), 1 + u32::from(self == Self::ShareTokens))
    }

    pub fn splits(self) -> u32 {
        if let Self::Split(splits) = self { splits } else { 1 }
    }

    pub fn size(self) -> u32 {
        self.sharing_blocks() * self.splits()
    }

    pub fn sharing_blocks(self) -> u32 {
        if matches!(self, Self::Alone | Self::Split(_)) { 1 } else { 2 }
    }
}

/// How a product's tiles are dealt to blocks.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Spread {
    pub cluster: Cluster,
    /// The output's rows and columns, counted in clusters. With groups, those of a typical one.
    pub grid: (u32, u32),
    /// Blocks on the busiest SM, if they spread evenly.
    pub per_sm: u32,
    /// In clusters: the pieces of work, and those that run at once.
    pub work: u32,
    pub capacity: u32,
}

impl Spread {
    /// One for each number of blocks on an SM that the work can use.
    pub fn all(tile: Tile, cluster: Cluster, request: &Request, gpu: &Gpu) -> impl Iterator<Item = Self> + use<> {
        let (shape, (down, across), size) = (&request.shape, cluster.tiles(), cluster.size());
        let grid = (shape.row_tiles(tile.rows * down).round() as u32, shape.n.div_ceil(tile.columns * across));
        // With groups, every one may end in a tile of its own, and a raster group may be higher than the group.
        let spare_rows = shape.grouping.map_or(0, |grouping| 2 * u64::from(grouping.groups) + 64);
        let least_height = if shape.grouping.is_some() { tile.rows.min(64) } else { tile.rows };
        let rows = u64::from(shape.m.div_ceil(least_height * down));
        let most_work = (u64::from(shape.batches) * rows + spare_rows).saturating_mul(grid.1.into());
        let work = u64::from(shape.matrices()) * u64::from(grid.0) * u64::from(grid.1);
        let work = if cluster == Cluster::ShareEither { work.div_ceil(2) } else { work };
        let side_by_side = gpu.clusters[size as usize].min(request.sms / size);
        let fits = side_by_side > 0 && most_work.max(work) <= i32::MAX as u64;
        // More blocks than the budget would spread over SMs outside it.
        let most_per_sm = if request.sms < gpu.sms { 1 } else { tile.resident };
        (1..=most_per_sm)
            .take_while(move |per_sm| fits && work > u64::from(side_by_side * (per_sm - 1)))
            .map(move |per_sm| Self { cluster, grid, per_sm, work: work as u32, capacity: side_by_side * per_sm })
    }
}

/// Offsets are into dynamic shared memory. An architecture leaves at 0 what it has no use for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SharedLayout {
    pub ring_offset: u32,
    pub scratch_offset: u32,
    pub slab_bytes: u32,
    pub stage_bytes: u32,
    pub bytes: u32,
}

/// It holds no pointers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plan {
    pub cluster: Cluster,
    /// As in [`Spread`].
    pub grid: (u32, u32),
    pub per_sm: u32,
    pub blocks: u32,
    pub stages: u32,
    pub shared: SharedLayout,
    /// Rows of the grid that are walked together.
    pub raster_group: u32,
    /// K blocks, or stages of a portable kernel, of weights that each block asks for while the prior kernel still runs.
    pub early: u32,
    /// The next kernel may start only once this one has issued its last load.
    pub late_trigger: bool,
}

impl Plan {
    /// What every architecture's kernels read.
    pub fn params(&self, product: &Product, shape: &Shape) -> Params {
        let [a_scales, b_scales] =
            [&product.a, &product.b].map(|side| View { row_shift: side.block_rows.ilog2(), ..param(side.scales) });
        let [groups, k_groups] = [product.m_groups(), product.k_groups()]
            .map(|found| found.map(|groups| groups.param()).unwrap_or_default());
        let (stages, prefetch_end, late_trigger) = (self.stages, self.early, self.late_trigger.into());
        Params {
            pipeline: Pipeline { stages, prefetch_end, late_trigger, ..Pipeline::default() },
            tiling: self.tiling(shape),
            groups: Groups { written_early: shape.is_written_early.into(), ..groups },
            k_groups,
            a: param(product.a.data),
            b: product.b.data_param(),
            a_scales,
            b_scales,
            epilogue: product.epilogue.param(shape.n),
            ..Params::default()
        }
    }

    pub fn tiling(&self, shape: &Shape) -> Tiling {
        let (cluster_rows, cluster_columns) = self.cluster.tiles();
        let (splits, (rows, columns)) = (self.cluster.splits(), self.grid);
        let (k, k_blocks, summed_blocks) = match shape.runs {
            None => (shape.k, shape.k_blocks(), 0),
            Some(Runs::Groups { k }) => (k, k.div_ceil(shape.format.block_elements()), 0),
            Some(Runs::Summed { k, blocks }) => (k, shape.k_blocks(), blocks),
        };
        Tiling {
            m: shape.m,
            n: shape.n,
            k,
            k_blocks,
            summed_blocks,
            blocks_in_batch: if summed_blocks > 0 {
                Divisor::new(k.div_ceil(shape.format.block_elements()))
            } else {
                Divisor::default()
            },
            cluster_rows,
            cluster_columns,
            splits,
            split_blocks: shape.k_blocks() / splits,
            longer_splits: shape.k_blocks() % splits,
            split_reciprocal: (1 << 16) / splits + 1,
            work: shape.matrices() * rows * columns,
            sharing_blocks: self.cluster.sharing_blocks(),
            clusters: Divisor::new(self.blocks / self.cluster.size()),
            last_column: columns - 1,
            full_raster_groups: rows / self.raster_group,
            per_batch: Divisor::new(rows * columns),
            per_raster_group: Divisor::new(self.raster_group * columns),
            raster_height: Divisor::new(self.raster_group),
            last_raster_height: Divisor::new((rows % self.raster_group).max(1)),
        }
    }
}
