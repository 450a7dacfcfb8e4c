//! Lays out what the steps of an operation pass to each other.

use super::operand::ScaledView;
use super::{CastProblem, Quantize};
use crate::types::{DType, MAX_RANK, Operand, Result, Tensor, invalid, unsupported};

/// Of each tensor, if the start is.
const ALIGNMENT: i64 = 256;

pub(super) struct Scratch {
    start: usize,
    pub bytes: i64,
}

/// How activations are quantised for some weights.
#[derive(Clone, Copy)]
pub(super) struct Quantiser {
    /// 0 for the weights' own, or 128 if they are FP4.
    pub block_k: u32,
    pub power_of_two_scales: bool,
}

impl Scratch {
    /// A start that is not aligned is refused when the workspace is claimed.
    pub fn new(start: usize) -> Self {
        Self { start: start & !15, bytes: 0 }
    }

    /// Row-major, with rows that TMA can address. Sizes that overflow are left for the tensor's view to refuse.
    pub fn tensor(&mut self, dtype: DType, extents: &[i64]) -> Tensor {
        let address = self.start.wrapping_add(self.bytes as usize);
        let mut tensor = Tensor { address, dtype, rank: extents.len(), shape: [0; MAX_RANK], strides: [0; MAX_RANK] };
        let mut elements = 1i64;
        for (axis, &extent) in extents.iter().enumerate().rev() {
            (tensor.shape[axis], tensor.strides[axis]) = (extent, elements);
            elements = round_up(elements.saturating_mul(extent), 16 / dtype.bytes());
        }
        self.bytes = round_up(self.bytes.saturating_add(elements.saturating_mul(dtype.bytes())), ALIGNMENT);
        tensor
    }

    /// Activations in the format that the weights meet.
    pub fn activations(&mut self, extents: &[i64], weights: &ScaledView, quantiser: Quantiser) -> Result<Operand> {
        if weights.scales.is_none() {
            let dtype = weights.data.gguf_blocks().map_or(weights.data.dtype, |_| DType::BF16);
            return Ok(Operand::unscaled(self.tensor(dtype, extents)));
        }
        let block_k = match quantiser.block_k {
            0 if weights.is_fp4() => 128,
            0 => weights.block_k,
            stated @ (32 | 128) if weights.is_fp4() || stated == weights.block_k => stated,
            stated => {
                return Err(unsupported!(
                    "block_k is {stated}, but must be 0 or that of {}; with E2M1, 32 or 128",
                    weights.data.name
                ));
            }
        };
        let (batch, rows, k) = (extents.len() - 2, extents[extents.len() - 2], extents[extents.len() - 1]);
        // Column-major scales load fastest.
        let transposed = [extents[0], round_up(k, block_k.into()) / i64::from(block_k), rows];
        let mut scales = self.tensor(DType::F32, &transposed[1 - batch..]);
        scales.shape.swap(batch, batch + 1);
        scales.strides.swap(batch, batch + 1);
        Ok(Operand { block_rows: 1, block_k, ..Operand::new(self.tensor(DType::E4M3, extents), scales) })
    }

    /// The values as an operand for the weights, and the cast that makes it, unless they are one already.
    pub fn quantised(
        &mut self,
        name: &'static str,
        values: Tensor,
        weights: &ScaledView,
        quantiser: Quantiser,
    ) -> Result<(Operand, Option<CastProblem>)> {
        let (wanted, of_weights) = (weights.data.dtype, weights.data.name);
        let is_gguf = weights.data.gguf_blocks().is_some();
        if weights.scales.is_none() {
            return match (values.dtype, quantiser.block_k) {
                (found, _) if found != wanted && !is_gguf => {
                    Err(unsupported!("{name} has type {found}, but must be {wanted}, as the 16-bit {of_weights} is"))
                }
                (_, stated @ 1..) => {
                    Err(invalid!("block_k is {stated}, but nothing is quantised for {of_weights} of {wanted}"))
                }
                (DType::F16 | DType::F32, _) if is_gguf => {
                    let rounded = self.tensor(DType::BF16, values.shape());
                    Ok((Operand::unscaled(rounded), Some(CastProblem::round(name, &values, &rounded)?)))
                }
                _ => Ok((Operand::unscaled(values), None)),
            };
        }
        let operand = self.activations(values.shape(), weights, quantiser)?;
        let args = Quantize { power_of_two_scales: quantiser.power_of_two_scales, ..Quantize::new(values, operand) };
        let mut cast = CastProblem::quantize(&args)?;
        cast.values.name = name;
        Ok((operand, Some(cast)))
    }
}

fn round_up(value: i64, step: i64) -> i64 {
    value.saturating_add(step - 1) / step * step
}
