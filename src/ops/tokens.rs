//! Turns activations into the tokens that some weights meet.

use super::casts::Quantize;
use super::checks::shaped;
use crate::spec::formats::{Format, Tokens};
use crate::steps::cast::{Cast, CastKind};
use crate::steps::operand::{ScaledView, listed};
use crate::steps::scratch::{Scratch, round_up};
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{DType, Operand, Result, Tensor, invalid, unsupported};

/// Of a layer. It returns their values, unless they are quantised.
pub(super) fn check_tokens(tokens: &Operand, shape: [i64; 2]) -> Result<Option<View>> {
    if tokens.zero_points.or(tokens.global_scales).is_some() {
        return Err(invalid!("tokens has zero points or global scales, which are only for scaled weights"));
    }
    let types: &[_] = if tokens.scales.is_some() { &[DType::E4M3] } else { FLOAT_TYPES };
    shaped("tokens.data", &tokens.data, types, &shape, "[T, H]").map(|values| tokens.scales.is_none().then_some(values))
}

#[derive(Clone, Copy, Default)]
pub(super) struct Quantizer {
    /// 0 for the default of the weights' format.
    pub block_k: u32,
    pub power_of_two_scales: bool,
    pub weight_only: bool,
}

impl Quantizer {
    pub fn token_type(self, weights: &ScaledView) -> DType {
        match weights.data.dtype {
            _ if self.weight_only && weights.scales.is_some() => DType::BF16,
            DType::E4M3 if self.block_k != 0 => DType::E4M3,
            _ => weights.token_type(),
        }
    }

    /// Room for them in the workspace.
    pub fn claim(self, extents: &[i64], weights: &ScaledView, scratch: &mut Scratch) -> Result<Operand> {
        if self.token_type(weights) != DType::E4M3 {
            return Ok(Operand::unscaled(scratch.tensor(self.token_type(weights), extents)));
        }
        let usual = weights.token_block().unwrap_or(weights.block_k);
        let block_k = if self.block_k == 0 { usual } else { self.block_k };
        if !weights.meets_block(block_k) {
            let blocks = [usual, weights.block_k].into_iter().map(|block_k| block_k.to_string());
            let known = if weights.block_k == Operand::WHOLE { "a multiple of 32".to_owned() } else { listed(blocks) };
            return Err(unsupported!(
                "block_k is {block_k}, but must be 0 or one that {} takes: {known}",
                weights.data.name
            ));
        }
        let (batch, rows, k) = (extents.len() - 2, extents[extents.len() - 2], extents[extents.len() - 1]);
        // Column-major scales load fastest.
        let transposed = [extents[0], round_up(k, block_k.into()) / i64::from(block_k), rows];
        let mut scales = scratch.tensor(DType::F32, &transposed[1 - batch..]);
        scales.shape.swap(batch, batch + 1);
        scales.strides.swap(batch, batch + 1);
        Ok(Operand { block_rows: 1, block_k, ..Operand::new(scratch.tensor(DType::E4M3, extents), scales) })
    }

    /// As `tokens`, for those that may be quantised already.
    pub fn layer_tokens(
        self,
        given: &Operand,
        weights: &ScaledView,
        scratch: &mut Scratch,
    ) -> Result<(Operand, Option<Cast>)> {
        if given.scales.is_some() {
            Ok((*given, None))
        } else {
            self.tokens("tokens.data", given.data, weights, scratch)
        }
    }

    /// The values as an operand for the weights, and the cast that makes it, unless they are one already.
    pub fn tokens(
        self,
        name: &'static str,
        values: Tensor,
        weights: &ScaledView,
        scratch: &mut Scratch,
    ) -> Result<(Operand, Option<Cast>)> {
        if values.dtype == self.token_type(weights) && self.block_k == 0 {
            return Ok((Operand::unscaled(values), None));
        }
        let operand = self.claim(values.shape(), weights, scratch)?;
        Ok((operand, Some(self.cast(name, values, operand, weights)?)))
    }

    /// Into room that `claim` has given.
    pub fn cast(self, name: &'static str, values: Tensor, output: Operand, weights: &ScaledView) -> Result<Cast> {
        let (found, wanted, View { name: of_weights, dtype, .. }) = (values.dtype, output.data.dtype, weights.data);
        if wanted == DType::E4M3 {
            let cast =
                Quantize { power_of_two_scales: self.power_of_two_scales, ..Quantize::new(values, output) }.step()?;
            return Ok(Cast { precedes_product: true, ..cast });
        }
        if found != wanted && found != DType::F32 && wanted == dtype {
            return Err(unsupported!(
                "{name} has type {found}, but must be {wanted}, as the 16-bit {of_weights} is, or F32"
            ));
        }
        if self.block_k != 0 {
            return Err(invalid!("block_k is {}, but nothing is quantised for {of_weights} of {dtype}", self.block_k));
        }
        let (from, to) =
            (View::matrices(name, &values, FLOAT_TYPES)?, View::matrices("workspace", &output.data, FLOAT_TYPES)?);
        Ok(Cast::new(CastKind::Round, from, to, (1, 128)))
    }
}

/// Whether a kernel of that format that makes its own tokens makes those of the cast.
pub(super) fn can_fuse(cast: &Cast, format: Format) -> bool {
    cast.scales.is_none() || format.row().tokens == Tokens::E4m3 { block_k: cast.block.1 }
}
