//! The parameters of every product's kernel.

use zerocopy::{Immutable, IntoBytes};

use super::activation::Activation;
use super::cast::OutputScales;
use super::groups::Groups;
use super::view::{Divisor, View};
use super::{Address, Gap, Int, OneIfSplit, OneUnlessSplit, UsualStore, UsuallyOne, UsuallyZero};

/// How the output is cut up. A cluster takes cluster_rows x cluster_columns tiles, or one tile in `splits` runs of K.
/// Those pieces of work are walked by batch, by raster group, and down each column of that. Every other raster group
/// takes its columns backwards, to start on the weights that are still in L2.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Tiling {
    pub m: Int,
    pub n: Int,
    pub k: Int,
    pub k_blocks: Int,
    pub cluster_rows: OneIfSplit<Int>,
    pub cluster_columns: OneIfSplit<Int>,
    pub splits: OneUnlessSplit<Int>,
    /// That load for each other: 2 with multicast, else 1.
    pub sharing_blocks: OneIfSplit<Int>,
    pub split_blocks: Int,
    /// The first so many runs have one block more.
    pub longer_splits: Int,
    pub split_reciprocal: u32,
    pub work: u32,
    pub full_raster_groups: u32,
    pub last_column: u32,
    /// In a sum over batches, the K blocks of them all; `k_blocks` is then those of a partial sum.
    pub summed_blocks: UsuallyZero<Int>,
    pub blocks_in_batch: Divisor,
    pub per_batch: Divisor,
    pub per_raster_group: Divisor,
    pub raster_height: Divisor,
    pub last_raster_height: Divisor,
    pub clusters: Divisor,
}

/// How a wide kernel without a split stores: by any strides; by TMA during the math; or by TMA after it.
#[repr(i32)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Immutable, IntoBytes)]
pub enum StoreKind {
    #[default]
    ByQuads,
    Overlapped,
    Staged,
}

/// Columns of D and C that the product skips: `width` of them, `right` columns before the end of each period.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Gaps {
    pub width: UsuallyZero<Int>,
    pub right: Int,
    pub period: Divisor,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Epilogue {
    /// 16-bit output with aligned rows, no gaps, and sums that stay as they are.
    pub plain: UsuallyOne<Int>,
    pub store: UsualStore<StoreKind>,
    /// Null, or a counter for each 64 rows of each batch.
    pub signal: Address,
    pub gaps: Gaps,
    /// Four neighbouring columns are one aligned access in D, C and the bias.
    pub vector: Int,
    /// In a wide split: the first block adds C and the bias to its share, and the stores are plain. The specialised
    /// variant starts from them instead.
    pub applied_early: UsuallyZero<Int>,
    /// C is D, and is left to TMA's FP32 reduction.
    pub adds_to_d: Int,
    /// All ones if D's tensor map has a batch axis, else 0.
    pub batch_mask: Int,
    /// The sums stay as they are.
    pub is_identity: Int,
    pub alpha: f32,
    /// Only stores by quads do.
    pub rounds_stochastically: UsuallyZero<Int>,
    pub d: View,
    pub c: View,
    pub bias: View,
    /// Those of weights that have one for each row, and whose blocks then have none.
    pub column_scales: View,
}

/// Of an operand's tensor maps.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Boxes {
    /// A tile's height, or half of it where two blocks may share the operand.
    pub rows: Int,
    /// The height of the short box; 0 if there is none.
    pub short_rows: Int,
    /// A box is then a chunk of 64 x 64.
    pub transposed: UsuallyZero<Int>,
    /// The maps have a batch axis.
    pub batched: Int,
}

/// A pipeline's run-time shape. Offsets are into dynamic shared memory, and policies are L2 cache hints.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Pipeline {
    pub token_policy: u32,
    pub weight_policy: u32,
    pub output_policy: u32,
    pub stages: Int,
    pub ring_offset: Int,
    pub scratch_offset: Int,
    /// Of the scratch, for each warp of a wide kernel.
    pub slab_bytes: Int,
    /// K blocks of constant weights that are loaded before the prior kernel ends.
    pub early_blocks: Int,
    /// Those after them, up to this one, are pulled into L2 meanwhile.
    pub prefetch_end: Int,
    pub prefetches_c: UsuallyZero<Int>,
    /// The next kernel may start once the last load is issued, not at once.
    pub late_trigger: Int,
    pub a: Boxes,
    pub b: Boxes,
    /// The scales of single rows lie side by side, aligned to 16 bytes.
    pub scale_quads: Int,
}

/// Of a mixed-input kernel, whose producers put the tokens into its stages, and quantise any that are not E4M3 yet.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Mixed {
    /// Absent, or each row's token.
    pub sources: View,
    /// That exist.
    pub tokens: Int,
    pub power_of_two: Int,
    /// This many UE8M0 scales of FP4 weights are one aligned load; 0 if they are read one by one.
    pub scale_unit: Int,
    pub _gap: Gap,
}

/// The run-time shape of a portable kernel's stages.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Portable {
    pub stage_bytes: Int,
    /// The scales of one token in a K block.
    pub token_parts: Int,
    /// Both operands have one in FP32.
    pub simple_scales: Int,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Params {
    pub pipeline: Pipeline,
    pub tiling: Tiling,
    pub _gap: Gap,
    pub groups: Groups,
    pub a_scales: View,
    pub b_scales: View,
    pub epilogue: Epilogue,
    /// With E4M3, its layout is the table of runs that staging/restage.cuh writes.
    pub k_groups: Groups,
    /// With E4M3 groups along K: the InputMaps of each.
    pub group_maps: Address,
    pub a: View,
    pub b: View,
    pub mixed: Mixed,
    /// Of a gated kernel, whose D gets the hidden values.
    pub activation: Activation,
    pub portable: Portable,
    pub _gap2: Gap,
    pub output_scales: OutputScales,
}
