//! The steps that change a tensor's type or layout.

use super::groups::Groups;
use super::operand::ScaledView;
use super::view::{View, param};
use crate::spec::params::cast as params;

/// How a block's largest magnitude becomes its scale.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct ScaleRule {
    pub power_of_two: bool,
    pub least_magnitude: f32,
    pub by_reciprocal: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum CastKind {
    Quantize(ScaleRule),
    /// FP32 to FP16, with a scale for each row that keeps it in range.
    FitRows,
    Dequantize,
    /// E2M1 data to values in E4M3.
    WidenFp4,
    ConvertScales,
    /// Tokens to the 16-bit type that some weights meet.
    Round,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Cast {
    pub kind: CastKind,
    /// For a conversion of scales, its input.
    pub values: View,
    /// E2M1 is seen as bytes. A conversion of scales has none.
    pub data: Option<View>,
    /// Rounding has none.
    pub scales: Option<View>,
    /// Batches, rows, and values or scales in a row.
    pub extents: [u32; 3],
    pub block: (u32, u32),
    /// Along K, for a quantiser.
    pub groups: Option<Groups>,
    /// To be dequantised, where `data`, `scales` and `block` cannot describe them.
    pub weights: Option<ScaledView>,
    /// It makes the tokens of the same call's product.
    pub precedes_product: bool,
}

impl Cast {
    /// One with no scales so far.
    pub fn new(kind: CastKind, values: View, data: View, block: (u32, u32)) -> Self {
        Self {
            kind,
            values,
            data: Some(data),
            scales: None,
            extents: values.sizes(),
            block,
            groups: None,
            weights: None,
            precedes_product: false,
        }
    }
}

/// From a product's sums to E4M3 in 1x32 blocks. Those in FP32 are rounded stochastically. Their rows have room for whole runs of 16.
/// Of a product's E4M3 output.
#[derive(Clone, Copy)]
pub(crate) struct OutputScales {
    pub view: View,
    pub are_tiled: bool,
    pub least_magnitude: f32,
}

impl OutputScales {
    pub fn param(&self) -> params::OutputScales {
        let Self { view, are_tiled, least_magnitude } = *self;
        params::OutputScales { view: param(view), are_tiled: are_tiled.into(), least_magnitude }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct QuantizeOutput {
    pub cast: Cast,
    pub scales: OutputScales,
    /// Of the sums' magnitudes.
    pub bound: f32,
    /// It grows by the sums past the bound.
    pub count: Option<View>,
}

/// Weights into rows that lie along K. The output's extents count its words or bytes.
pub(crate) struct Repack {
    pub input: ScaledView,
    pub output: View,
    /// From plain E2M1 to version 1 of the repacked layout.
    pub reorders_fp4: bool,
}
