//! The thin TF32 product, with the sums of squares of A's rows.

use super::view::View;

/// K is dealt to the splits in blocks of this many elements.
pub(crate) const SPLIT_BLOCK: usize = 64;

/// The outputs' batches are the splits.
pub(crate) struct Prenorm {
    pub a: View,
    pub b: View,
    pub d: View,
    pub squares: View,
}
