//! A product whose output is E4M3. Its kernel quantises the sums, or else they go by way of the workspace.

use super::casts::{WRITTEN_SCALE_TYPES, scale_rule, stored};
use super::checks::shaped;
use super::dense::Gemm;
use super::steps::Steps;
use crate::steps::Work;
use crate::steps::cast::{Cast, CastKind, OutputScales, QuantizeOutput};
use crate::steps::epilogue::Epilogue;
use crate::steps::product::{Fused, Product};
use crate::steps::scratch::round_up;
use crate::steps::view::View;
use crate::types::{DType, Result, Tensor, invalid, unsupported};

const BLOCK: u32 = 32;
/// What the second kernel adds on an H100.
const QUANTIZER_MICROSECONDS: f64 = 1.0;
const QUANTIZED_PER_MICROSECOND: f64 = 0.9e6;

impl Gemm<'_> {
    pub(super) fn check_no_fp8_settings(&self) -> Result<()> {
        if self.clamped_count.is_none() && self.clamp == 0.0 && self.least_magnitude == 0.0 && !self.tiled_scales {
            return Ok(());
        }
        Err(invalid!(
            "d_scales is absent, but clamp, clamped_count, least_magnitude and tiled_scales are for E4M3 output"
        ))
    }

    pub(super) fn lower_to_fp8(&self, scales: &Tensor, steps: &mut Steps) -> Result<()> {
        let data = View::matrices("d", &self.d, &[DType::E4M3])?;
        if self.heads.is_some() {
            return Err(unsupported!("d has head gaps, but E4M3 output can have none"));
        }
        if self.clamp < 0.0 || self.clamp.is_nan() {
            return Err(invalid!("clamp is {}, but must be above 0, or 0 for none", self.clamp));
        }
        let count = self
            .clamped_count
            .map(|count| shaped("clamped_count", &count, &[DType::I32], &[1], "one count"))
            .transpose()?;
        let (view, rule) = (self.scales_of(&data, scales)?, scale_rule(self.least_magnitude, true, false)?);
        let scales = OutputScales { view, are_tiled: self.tiled_scales, least_magnitude: rule.least_magnitude };

        let (a, mut scratch, mut padded) = (steps.widened_fp4(self.a, &self.b)?, steps.scratch, self.d.shape);
        padded[self.d.rank - 1] = round_up(data.extents[2], 16);
        let dtype = if self.stochastic_rounding { DType::F32 } else { DType::BF16 };
        let d = Tensor { shape: self.d.shape, ..scratch.tensor(dtype, &padded[..self.d.rank]) };
        let product = Gemm { a, d, stochastic_rounding: false, ..*self }.product()?;
        let epilogue = Epilogue { d: data, ..product.epilogue };
        let fused = Product { epilogue, fused: Fused::QuantizedOutput(scales), ..product };
        let only_quantizes = count.is_none() && self.clamp == 0.0 && !self.stochastic_rounding;
        if only_quantizes && is_better(&fused, Some(&product).filter(|_| steps.has_room_for(&scratch)), steps) {
            return steps.push(Work::Product(fused));
        }
        steps.scratch = scratch;
        steps.product(product)?;

        steps.follow_at_once();
        count.map_or(Ok(()), |count| steps.push(Work::ZeroCount(count)))?;
        let cast = Cast::new(CastKind::Quantize(rule), View::matrices("workspace", &d, &[dtype])?, data, (1, BLOCK));
        let bound = if self.clamp == 0.0 { f32::INFINITY } else { self.clamp };
        steps.push(Work::QuantizeOutput(QuantizeOutput { cast, scales, bound, count }))
    }

    fn scales_of(&self, data: &View, scales: &Tensor) -> Result<View> {
        let [batches, m, n] = data.sizes();
        let [batches, m, columns] = [batches, m, stored(scales.dtype, n.div_ceil(BLOCK))].map(i64::from);
        let (types, shape, meaning): (&[_], _, _) = match self.tiled_scales {
            true => (&[DType::UE8M0X4], [batches, round_up(m, 128) / 128, 128 * columns], "a row for each 128 of d's"),
            false => (WRITTEN_SCALE_TYPES, [batches, m, columns], "a scale for each 32 of a row of d"),
        };
        shaped("d_scales", scales, types, &shape[3 - self.d.rank..], meaning)
    }
}

/// `plain` is absent if its sums would have no room.
fn is_better(fused: &Product, plain: Option<&Product>, steps: &Steps) -> bool {
    let values: f64 = fused.extents[..3].iter().map(|&extent| f64::from(extent)).product();
    let quantizer = QUANTIZER_MICROSECONDS + values / QUANTIZED_PER_MICROSECOND;
    let is_quicker =
        |one| plain.is_none_or(|plain| steps.microseconds(plain).is_some_and(|first| one < first + quantizer));
    steps.microseconds(fused).is_some_and(is_quicker)
}
