//! The parameters of the small kernels of a mixture-of-experts layer.

use zerocopy::{Immutable, IntoBytes};

use super::activation::Activation;
use super::cast::Cast;
use super::view::{Divisor, View};
use super::{Address, Gap, Int};

/// Each of the first `blocks` blocks places `chunk` choices. Any others quantise the tokens meanwhile.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Route {
    pub ids: View,
    pub expert_map: View,
    pub weights: View,
    pub offsets: View,
    pub sources: View,
    pub places: View,
    pub row_weights: View,
    /// Null, or room for a list of 32, as in Groups.
    pub segments: Address,
    pub choices: Int,
    pub experts: Int,
    pub maps_ids: Int,
    pub mapped_ids: Int,
    pub blocks: Int,
    pub chunk: Int,
    /// The next kernel is the layer's own.
    pub in_layer: Int,
    /// The ids lie side by side, aligned to 16 bytes.
    pub packed_ids: Int,
    /// A row's source is its choice's number, and not its token's.
    pub sources_are_choices: Int,
    pub top_k: Divisor,
    pub tokens: Cast,
}

/// What a token's sum has besides its experts' rows.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct OtherTerms {
    /// So many ids, from the first, choose the token itself.
    pub identities: u32,
    pub first_identity: u32,
    pub tokens: View,
    pub ids: View,
    pub weights: View,
    /// The shared experts' results, with the scales and the bias of rows that were fitted to FP16.
    pub shared: View,
    pub shared_scales: View,
    pub shared_bias: View,
    pub shared_gate: View,
    /// Four neighbouring values of the tokens and of the gate are one aligned load.
    pub vector: Int,
    pub _gap: Gap,
}

/// A piece of work is a quad of columns for each of a block's threads.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Combine {
    pub rows: View,
    pub places: View,
    pub weights: View,
    pub output: View,
    pub row_count: Int,
    pub top_k: Int,
    pub width: Int,
    pub vector: Int,
    /// Unless 0, `places` are one token's ids, and each that is below this has the row of its slot.
    pub experts: Int,
    /// Only the rows can come from a kernel that may still run.
    pub written_early: Int,
    /// L2 may drop the 16-bit rows once they are read, and so never writes them to memory.
    pub discards_rows: Int,
    pub work: u32,
    pub per_token: Divisor,
    pub _gap: Gap,
    /// This and the rest are only for hidden rows that were scaled to fit FP16. The bias comes after that.
    pub row_scales: View,
    pub bias: View,
    pub ids: View,
    pub expert_map: View,
    pub others: OtherTerms,
}

#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Gather {
    pub sources: View,
    pub data: View,
    pub scales: View,
    pub data_to: View,
    pub scales_to: View,
    pub rows: Int,
    pub tokens: Int,
    pub columns: Int,
    pub scale_columns: Int,
    pub vector: Int,
    pub _gap: Gap,
}

pub const ACTIVATED_ROWS: Int = 4;

/// A piece of work is 128 hidden values of each of so many rows.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct Activate {
    pub activation: Activation,
    pub sums: View,
    pub hidden: View,
    pub offsets: View,
    pub rows: Int,
    pub experts: Int,
    pub work: u32,
    pub per_row: Divisor,
}

/// The hidden values of `forward` may be absent, and its work is not counted.
#[repr(C)]
#[derive(Clone, Copy, Default, Immutable, IntoBytes)]
pub struct ActivateBackward {
    pub forward: Activate,
    pub of_hidden: View,
    pub of_sums: View,
    pub of_weights: View,
    /// Four neighbouring values are one aligned access, in every matrix.
    pub vector: Int,
    pub _gap: Gap,
}
