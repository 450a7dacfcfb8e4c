//! What follows an expert's gate and up product.

use super::Int;
use super::view::{Divisor, View};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Activation {
    pub scales: View,
    pub row_weights: View,
    pub limit: f32,
    pub alpha: f32,
    pub beta: f32,
    pub width: Int,
    pub scale_block: Int,
    pub power_of_two: Int,
    /// Four neighbouring hidden values are one aligned store.
    pub vector: Int,
    /// A tile's gate rows and its up rows are two runs; else they take turns in one.
    pub apart: Int,
    /// Gate and up rows take turns in runs of this many.
    pub run: Divisor,
}
