//! Turns a shape and a card into a plan: list the candidates, estimate each, take the quickest.
#![forbid(unsafe_code)]

mod candidates;
mod cast;
mod constants;
mod cost;
mod explain;
mod indexer;
mod mixed_cost;
pub(crate) mod moe;
mod portable;
mod prenorm;
mod spec;
#[cfg(test)]
mod tests;
#[cfg(feature = "tuning")]
pub mod tuning;

pub(crate) use cast::CastPlan;
pub(crate) use explain::describe;
pub(crate) use indexer::IndexerPlan;
pub(crate) use prenorm::PrenormPlan;
use spec::Spec;

use crate::catalog::kernel::{Family, KERNELS, Kernel};
use crate::catalog::memory::SharedLayout;
use crate::catalog::params::{Boxes, Divisor, EVICT_FIRST, EVICT_NORMAL, Pipeline, StoreKind, Tiling};
use crate::catalog::target::Target;
use crate::problem::{Fusion, GemmShape, Output, Runs};
use crate::types::{Gpu, MAX_CLUSTER, Options, Path, Result, unsupported};

/// Everything besides the card and a forced kernel that decides a plan.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Request {
    pub shape: GemmShape,
    /// Within the card's count.
    pub sms: u32,
    pub largest_cluster: u32,
    pub batch_invariant: bool,
    pub may_split_k: bool,
    pub dependent_launch: bool,
    pub constant_weights: bool,
}

impl Request {
    pub fn new(shape: GemmShape, options: &Options, gpu: &Gpu) -> Self {
        Self {
            shape,
            sms: gpu.sms_within(options.sm_budget),
            largest_cluster: options.largest_cluster.unwrap_or(MAX_CLUSTER),
            batch_invariant: options.batch_invariant,
            may_split_k: options.may_split_k(),
            dependent_launch: options.dependent_launch,
            constant_weights: shape.is_written_early
                || (options.constant_weights && options.dependent_launch && !shape.b_is_fresh),
        }
    }

    /// Fetching ahead into L2 hides latency from the shallow rings of large tiles, but slows a stream of weights.
    pub fn fetches_ahead(&self) -> bool {
        self.shape.typical_rows() > if self.shape.grouping.is_some() { 64 } else { 128 }
    }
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

    /// Of A and of B: a tile's extent, or half of it where the operand may be shared.
    pub fn box_rows(self, kernel: &Kernel) -> [u32; 2] {
        let (down, across) = if self == Self::ShareEither { (2, 2) } else { self.tiles() };
        [kernel.rows / across, if kernel.is_mixed() { kernel.columns.min(128) } else { kernel.columns / down }]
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

/// How to launch one product. It holds no pointers.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Plan {
    /// An index into the catalogue.
    pub kernel_index: usize,
    pub cluster: Cluster,
    /// The output's rows and columns, counted in clusters. With groups, those of a typical one.
    pub grid: (u32, u32),
    pub blocks: u32,
    /// Blocks on the busiest SM, if they spread evenly.
    pub per_sm: u32,
    pub stages: u32,
    pub shared: SharedLayout,
    /// Rows of the grid that are walked together.
    pub raster_group: u32,
    /// K blocks, or stages of a portable kernel, of weights that each block asks for while the prior kernel still runs.
    pub early: u32,
    /// The next kernel may start only once this one has issued its last load.
    pub late_trigger: bool,
    pub microseconds: f64,
}

impl Plan {
    /// The quickest plan for a shape that is not empty, among those that `forced` allows.
    pub fn choose(request: &Request, gpu: &Gpu, forced: Option<&str>) -> Result<Self> {
        let spec = forced.map(Spec::parse).transpose()?.unwrap_or_default();
        let mut best: Option<Self> = None;
        candidates::for_each(request, gpu, &spec, |mut plan| {
            let estimate = if plan.kernel().family == Family::Portable { portable::estimate } else { cost::sustained };
            plan.microseconds = estimate(&plan, request, gpu);
            if best.is_none_or(|best| plan.microseconds < best.microseconds) {
                best = Some(plan);
            }
        });
        let (format, forced_kernel) = (request.shape.format, spec.kernel.map(|index| &KERNELS[index]));
        best.ok_or_else(|| match (forced, forced_kernel.and_then(|kernel| candidates::obstacle(kernel, &request.shape))) {
            (Some(text), _) if !gpu.is_hopper() && forced_kernel.is_some_and(|kernel| kernel.family != Family::Portable) => {
                unsupported!("the forced kernel {text:?} needs the hopper path; this context takes the likes of portable_128x128{}", format.suffix())
            }
            (Some(text), _) if forced_kernel.is_some_and(|kernel| kernel.format != format) => {
                unsupported!("the forced kernel {text:?} is for other operands; these take the likes of portable_128x128{}", format.suffix())
            }
            (Some(text), _) if forced_kernel.is_some_and(|kernel| !candidates::does_the_job(kernel, &request.shape)) => {
                unsupported!("the forced kernel {text:?} is for another operation; only an expert's first product is gated, and only a linear layer rounds")
            }
            (Some(text), Some(obstacle)) =>
            {
                unsupported!("the forced kernel {text:?} cannot run this product: {obstacle}")
            }
            (Some(text), _) => unsupported!(
                "the forced kernel {text:?} cannot run this product: its stages must fit shared memory, its clusters \
                 the SM budget; a split needs a kernel other than wide_128x256, enough K, a block for each share of each tile, and no batch_invariant, unsplit_k or groups; \
                 a transposed operand needs loads of 64 rows; signals need a wide kernel or a large portable one; and batch_invariant takes only some FP4 kernels"
            ),
            (None, _) => unsupported!("the product has more than 2^31 tiles"),
        })
    }

    pub fn kernel(&self) -> &'static Kernel {
        &KERNELS[self.kernel_index]
    }

    pub fn store_kind(&self, shape: &GemmShape) -> StoreKind {
        let (kernel, output) = (self.kernel(), &shape.output);
        let is_fp32 = output.dtype.bytes() == 4;
        let is_one_tile = kernel.family == Family::Wide && self.cluster.splits() == 1;
        if !is_one_tile || !output.suits_tma || !output.gap_step.is_multiple_of(kernel.store_box_columns(is_fp32)) {
            StoreKind::ByQuads
        } else if is_fp32 || output.has_addends || output.signals {
            StoreKind::Staged
        } else {
            StoreKind::Overlapped
        }
    }

    /// Read after a split's sum, each fragment's addends would wait for memory in turn.
    pub fn adds_early(&self, shape: &GemmShape) -> bool {
        let is_wide_split = self.kernel().family == Family::Wide && self.cluster.splits() > 1;
        is_wide_split && shape.output.has_addends && Output { has_addends: false, ..shape.output }.is_plain()
    }

    pub fn tiling(&self, shape: &GemmShape) -> Tiling {
        let (cluster_rows, cluster_columns) = self.cluster.tiles();
        let (splits, (rows, columns)) = (self.cluster.splits(), self.grid);
        let (k, k_blocks, summed_blocks) = match shape.runs {
            None => (shape.k, shape.k_blocks(), 0),
            Some(Runs::Groups { k }) => (k, k.div_ceil(shape.block_elements()), 0),
            Some(Runs::Summed { k, blocks }) => (k, shape.k_blocks(), blocks),
        };
        Tiling {
            m: shape.m,
            n: shape.n,
            k,
            k_blocks,
            summed_blocks,
            blocks_in_batch: if summed_blocks > 0 {
                Divisor::new(k.div_ceil(shape.block_elements()))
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

    /// For A and for B. The short box fits the operand's last rows.
    pub fn boxes(&self, shape: &GemmShape) -> [Boxes; 2] {
        let (kernel, [tokens, weights]) = (self.kernel(), self.cluster.box_rows(self.kernel()));
        // A group's last rows are not known here, so they get a box that spares the loads of most short tails.
        let tail = if !kernel.has_token_map() {
            0
        } else if shape.grouping.is_some() && shape.m >= tokens {
            kernel.short_tail_rows(tokens)
        } else {
            shape.m % tokens
        };
        let run_of_weights =
            if matches!(shape.fusion, Fusion::Gating { apart: true, .. }) { shape.n / 2 } else { shape.n };
        [(tokens, tail, shape.transposed[0]), (weights, run_of_weights % weights, shape.transposed[1])].map(
            |(rows, short_rows, transposed)| Boxes {
                rows,
                short_rows: if transposed { 0 } else { short_rows },
                transposed: transposed.into(),
                batched: 0,
            },
        )
    }

    /// What depends on the tensors' layouts is left at zero.
    pub fn pipeline(&self, request: &Request) -> Pipeline {
        let shape = &request.shape;
        let [a, b] = self.boxes(shape);
        let output_bytes = u64::from(shape.matrices())
            * u64::from(shape.typical_rows())
            * u64::from(shape.n)
            * shape.output.dtype.bytes() as u64;
        // What is used once, or cannot stay anyway, should not push the rest out of L2.
        let policy = |passes_through: bool| if passes_through { EVICT_FIRST } else { EVICT_NORMAL };
        Pipeline {
            token_policy: policy(self.raster_group == 1 && shape.batches == 1 && candidates::weights_stay_in_l2(shape)),
            weight_policy: policy(self.grid.0 == 1),
            output_policy: policy(output_bytes > candidates::L2_SHARE_BYTES),
            scale_quads: 0,
            stages: self.stages,
            ring_offset: self.shared.ring_offset,
            scratch_offset: self.shared.scratch_offset,
            slab_bytes: self.shared.slab_bytes,
            early_blocks: if request.constant_weights { self.early.min(self.stages) } else { 0 },
            prefetch_end: self.early,
            prefetches_c: 0,
            late_trigger: self.late_trigger.into(),
            a,
            b,
        }
    }
}

/// Whether the option, if there is one, names a kernel of this family.
pub(crate) fn allows(options: &Options, family: Family) -> Result<bool> {
    let spec = options.kernel.map(Spec::parse).transpose()?.unwrap_or_default();
    Ok(spec.kernel.is_none_or(|index| KERNELS[index].family == family))
}

/// Only a product's kernel can be forced.
pub(crate) fn check_not_forced(options: &Options) -> Result<()> {
    options.kernel.map_or(Ok(()), |kernel| {
        Err(unsupported!("the kernel {kernel:?} is forced, but only a product's kernel can be"))
    })
}

/// Says whether the library has kernels for a card.
pub(crate) fn check_card(gpu: &Gpu) -> Result<()> {
    if gpu.path.is_some() {
        return Ok(());
    }
    let (major, minor) = gpu.capability;
    Err(unsupported!("{} has compute capability {major}.{minor}, but the GPU kernels need 8.0 or later", gpu.name))
}

/// The binaries that the card runs on its path.
pub(crate) fn target_of(gpu: &Gpu) -> Option<Target> {
    Target::of_card(gpu.capability, gpu.path == Some(Path::Portable16))
}
