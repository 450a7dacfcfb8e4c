//! The steps that a GPU runs before or after a product, on its workspace.

use super::epilogue::Epilogue;
use super::groups::Groups;
use super::operand::ScaledView;
use super::product::Product;
use super::view::View;

/// Copies E4M3 operands into a product's own, with K contiguous.
pub(crate) struct Restage {
    /// A and B as the caller has them.
    pub from: [ScaledView; 2],
    pub copies: [bool; 2],
    /// Along K, as the caller has them.
    pub groups: Option<Groups>,
    pub product: Product,
}

/// Adds up the batches of `partials`, whose rows start with `n` sums.
pub(crate) struct AddPartials {
    pub partials: View,
    pub n: u32,
    pub epilogue: Epilogue,
}
