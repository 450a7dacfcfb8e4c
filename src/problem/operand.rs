use super::View;
use crate::types::{DType, Operand, Result, invalid, unsupported};

/// The K extent of a scale block.
pub(crate) const BLOCK_K: u32 = 128;
pub(super) const SCALE_TYPES: [DType; 4] = [DType::F32, DType::BF16, DType::UE8M0, DType::UE8M0X4];

/// What differs between the two operands of a product.
pub(super) struct Side {
    name: &'static str,
    data: &'static str,
    scales: &'static str,
    rows: &'static str,
    default_block_rows: u32,
}

pub(super) const A: Side = Side { name: "a", data: "a.data", scales: "a.scales", rows: "M", default_block_rows: 1 };
pub(super) const B: Side = Side { name: "b", data: "b.data", scales: "b.scales", rows: "N", default_block_rows: 128 };

/// An operand whose scales fit its data.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScaledView {
    pub data: View,
    pub scales: View,
    pub block_rows: u32,
}

impl ScaledView {
    pub(super) fn new(side: &Side, operand: &Operand) -> Result<Self> {
        let name = side.name;
        if matches!(operand.data.dtype, DType::F32 | DType::BF16 | DType::F16 | DType::E2M1) {
            return Err(unsupported!("{name}.data has type {}, but only E4M3 is supported", operand.data.dtype));
        }
        let data = View::matrices(side.data, &operand.data, &[DType::E4M3])?;
        let Some(scale_tensor) = &operand.scales else {
            return Err(invalid!("{name}.scales is absent, but E4M3 data needs scales"));
        };
        let scales = View::matrices(side.scales, scale_tensor, &SCALE_TYPES)?;
        let or_default = |value: u32, default: u32| if value == 0 { default } else { value };
        let (block_rows, block_k) =
            (or_default(operand.block_rows, side.default_block_rows), or_default(operand.block_k, BLOCK_K));
        if !matches!((block_rows, block_k), (1 | 128, BLOCK_K)) {
            return Err(unsupported!(
                "{name} has scale blocks of {block_rows}x{block_k}, but only 1x128 and 128x128 are supported"
            ));
        }

        let [batches, rows, k] = data.extents;
        let per_element = if scales.dtype == DType::UE8M0X4 { 4 } else { 1 };
        let blocks = |extent: i64, size: u32| i64::from((extent as u32).div_ceil(size));
        let needed = [batches, blocks(rows, block_rows), blocks(k, block_k * per_element)];
        if scales.extents != needed {
            let packing = if per_element > 1 { ", four to a word," } else { "" };
            return Err(invalid!(
                "{name}.scales has shape {:?}, but {} = {rows} and K = {k} in {block_rows}x{block_k} blocks{packing} need {:?}",
                scale_tensor.shape(),
                side.rows,
                &needed[3 - operand.data.rank..]
            ));
        }
        Ok(Self { data, scales, block_rows })
    }
}
