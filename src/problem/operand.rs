use super::View;
use super::view::gguf_blocks;
use crate::catalog::format::{Format, GgufBlocks};
use crate::types::{DType, Operand, Packing, Result, Tensor, invalid, unsupported};

/// Of each row, in one K block.
pub(crate) const BLOCK_BYTES: u32 = 128;
const DEFAULT_BLOCK_K: u32 = 128;
const FP4_BLOCK_K: u32 = 32;
pub(super) const SCALE_TYPES: [DType; 5] = [DType::F32, DType::BF16, DType::F16, DType::UE8M0, DType::UE8M0X4];

pub(super) fn default_block_k(codes: DType) -> u32 {
    if codes == DType::E2M1 { FP4_BLOCK_K } else { DEFAULT_BLOCK_K }
}

pub(super) fn check_can_repack(name: &str, data: &Tensor) -> Result<()> {
    match (data.dtype, data.shape()) {
        (DType::E2M1, [.., k]) if k % i64::from(FP4_BLOCK_K) == 0 => Ok(()),
        (dtype, shape) => {
            Err(invalid!("{name} is {shape:?} of {dtype}, but repacked weights are E2M1, and 32 divides their K"))
        }
    }
}

/// What differs between the operands of a product.
pub(super) struct Side {
    pub name: &'static str,
    pub data: &'static str,
    pub scales: &'static str,
    pub rows: &'static str,
    pub is_weights: bool,
}

pub(super) const A: Side = Side { name: "a", data: "a.data", scales: "a.scales", rows: "M", is_weights: false };
pub(super) const B: Side = Side { name: "b", data: "b.data", scales: "b.scales", rows: "N", is_weights: true };

/// An operand whose scales fit its data. 16-bit data has none, and GGUF's blocks hold their own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScaledView {
    /// E2M1 and GGUF are seen as bytes.
    pub data: View,
    pub scales: Option<View>,
    pub block_rows: u32,
    pub block_k: u32,
    /// Each group along K is a row-major matrix of its own.
    pub by_groups: bool,
    pub is_repacked: bool,
}

impl ScaledView {
    /// Groups along K decide how many columns the scales need, so those are left open.
    pub(super) fn new(side: &Side, operand: &Operand, has_k_groups: bool) -> Result<Self> {
        let (name, dtype) = (side.name, operand.data.dtype);
        let is_gguf = gguf_blocks(dtype).is_some();
        if dtype == DType::F32 || ((dtype == DType::E2M1 || is_gguf) && (!side.is_weights || has_k_groups)) {
            return Err(unsupported!(
                "{name}.data has type {dtype}, but only E4M3, BF16 and F16 are supported, and GGUF and E2M1 for a layer's weights"
            ));
        }
        let data = View::codes(
            side.data,
            &operand.data,
            &[DType::E4M3, DType::BF16, DType::F16, DType::E2M1, DType::GgufQ8_0, DType::GgufMxfp4],
        )?;
        let by_groups = operand.packing == Packing::ByGroups;
        if by_groups && !(has_k_groups && dtype == DType::E4M3 && data.is_packed()) {
            return Err(invalid!(
                "{name} is packed by groups, which needs groups along K, and E4M3 without gaps in row-major strides"
            ));
        }
        let is_repacked = operand.packing == Packing::Fp4V1;
        if is_repacked {
            check_can_repack(side.data, &operand.data)?;
        }
        let unscaled = Self { data, scales: None, block_rows: 1, block_k: DEFAULT_BLOCK_K, by_groups, is_repacked };
        match (dtype, &operand.scales) {
            (DType::E4M3 | DType::E2M1, Some(scales)) => unscaled.with_scales(side, operand, scales, has_k_groups),
            (DType::E4M3 | DType::E2M1, None) => {
                Err(invalid!("{name}.scales is absent, but {dtype} data needs scales"))
            }
            (_, None) if is_gguf => Ok(Self { block_k: GgufBlocks::VALUES, ..unscaled }),
            (_, Some(_)) => {
                Err(unsupported!("{name}.data has type {dtype} and scales, but only E4M3 and E2M1 can be scaled"))
            }
            (_, None) => Ok(unscaled),
        }
    }

    fn with_scales(self, side: &Side, operand: &Operand, tensor: &Tensor, has_k_groups: bool) -> Result<Self> {
        let (name, scales) = (side.name, View::matrices(side.scales, tensor, &SCALE_TYPES)?);
        let or_default = |value: u32, default: u32| if value == 0 { default } else { value };
        let block_k = or_default(operand.block_k, default_block_k(self.data.dtype));
        let block_rows = or_default(operand.block_rows, if side.is_weights && !self.is_fp4() { block_k } else { 1 });
        if self.is_fp4() && (block_rows, block_k) != (1, FP4_BLOCK_K) {
            return Err(unsupported!("{name} has scale blocks of {block_rows}x{block_k}, but E2M1 takes only 1x32"));
        }
        if !matches!((block_rows, block_k), (1 | 128, 128) | (1 | 32, 32)) {
            return Err(unsupported!(
                "{name} has scale blocks of {block_rows}x{block_k}, but only 1x128, 128x128, 1x32 and 32x32 are supported"
            ));
        }

        let ([batches, rows, _], k) = (self.data.extents, self.k());
        let per_element = if scales.dtype == DType::UE8M0X4 { 4 } else { 1 };
        let blocks = |extent: i64, size: u32| i64::from((extent as u32).div_ceil(size));
        let columns = if has_k_groups { scales.extents[2] } else { blocks(k, block_k * per_element) };
        let needed = [batches, blocks(rows, block_rows), columns];
        if scales.extents != needed {
            let packing = if per_element > 1 { ", four to a word," } else { "" };
            return Err(invalid!(
                "{name}.scales has shape {:?}, but {} = {rows} and K = {k} in {block_rows}x{block_k} blocks{packing} need {:?}",
                tensor.shape(),
                side.rows,
                &needed[3 - operand.data.rank..]
            ));
        }
        Ok(Self { scales: Some(scales), block_rows, block_k, ..self })
    }

    pub fn is_fp4(&self) -> bool {
        self.data.dtype == DType::E2M1
    }

    /// The values in a row.
    pub fn k(&self) -> i64 {
        let stored = self.data.extents[2];
        let of_blocks = |blocks: GgufBlocks| stored / i64::from(blocks.bytes()) * i64::from(GgufBlocks::VALUES);
        self.data.gguf_blocks().map_or(stored << u32::from(self.is_fp4()), of_blocks)
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.data).chain(&self.scales)
    }

    pub(super) fn scale_columns(&self) -> i64 {
        self.scales.map_or(0, |scales| scales.extents[2] * if scales.dtype == DType::UE8M0X4 { 4 } else { 1 })
    }
}

pub(super) fn common_format(a: &ScaledView, b: &ScaledView) -> Result<Format> {
    let [a_name, b_name] = [a, b].map(|operand| operand.data.name.trim_end_matches(".data"));
    if let Some(blocks) = b.data.gguf_blocks() {
        return match a.data.dtype {
            DType::BF16 => Ok(Format::Gguf(blocks)),
            other => Err(unsupported!(
                "{a_name}.data has type {other}, but must be BF16 to meet GGUF weights; linear and moe also take F16 and F32"
            )),
        };
    }
    if a.data.dtype != if b.is_fp4() { DType::E4M3 } else { b.data.dtype } {
        return Err(unsupported!(
            "{a_name}.data has type {} and {b_name}.data {}, but they must be the same, or E4M3 and E2M1",
            a.data.dtype,
            b.data.dtype
        ));
    }
    if a.block_k != b.block_k && !b.is_fp4() {
        return Err(unsupported!(
            "{a_name} has a scale for each {} along K and {b_name} for each {}, but they must be the same",
            a.block_k,
            b.block_k
        ));
    }
    Ok(match b.scales {
        None => Format::SixteenBit,
        Some(_) if b.is_fp4() => Format::Fp4 { block_k: a.block_k },
        Some(_) => Format::Scaled { weight_rows: b.block_rows, block_k: b.block_k },
    })
}
