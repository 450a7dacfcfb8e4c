//! The operands of a product, checked against the table of formats.

use super::view::View;
use crate::spec::formats::{Format, Tokens};
use crate::types::{DType, Operand, Packing, Result, Tensor, invalid, unsupported};

pub(crate) const SCALE_TYPES: &[DType] = &[DType::F32, DType::BF16, DType::F16, DType::UE8M0, DType::UE8M0X4];
/// Of data without scales: the columns in which kernels take it.
const UNSCALED_BLOCK_K: u32 = 128;

pub(crate) fn check_can_repack(name: &str, data: &Tensor) -> Result<()> {
    match (data.dtype, data.shape()) {
        (DType::E2M1, [.., k]) if k % 32 == 0 => Ok(()),
        (dtype, shape) => {
            Err(invalid!("{name} is {shape:?} of {dtype}, but repacked weights are E2M1, and 32 divides their K"))
        }
    }
}

/// What differs between the operands of a product.
pub(crate) struct Side {
    pub data: &'static str,
    pub scales: &'static str,
    /// What the manual calls its rows.
    pub rows: &'static str,
    pub is_weights: bool,
}

pub(crate) const A: Side = Side { data: "a.data", scales: "a.scales", rows: "M", is_weights: false };
pub(crate) const B: Side = Side { data: "b.data", scales: "b.scales", rows: "N", is_weights: true };

/// An operand whose scales fit its data. 16-bit data has none, and GGUF's blocks hold their own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScaledView {
    /// A type with blocks is seen as bytes.
    pub data: View,
    pub scales: Option<View>,
    pub block_rows: u32,
    pub block_k: u32,
    /// Each group along K is a row-major matrix of its own.
    pub by_groups: bool,
    pub is_repacked: bool,
}

impl ScaledView {
    pub fn unscaled(data: View) -> Self {
        let block_k = data.dtype.row().block.map_or(UNSCALED_BLOCK_K, |block| block.values);
        Self { data, scales: None, block_rows: 1, block_k, by_groups: false, is_repacked: false }
    }

    /// Groups along K decide how many columns the scales need, so those are left open.
    pub fn new(side: &Side, operand: &Operand, has_k_groups: bool) -> Result<Self> {
        let (name, dtype) = (side.data.trim_end_matches(".data"), operand.data.dtype);
        let takes = |dtype: &DType| {
            dtype.formats().next().is_some() && (dtype.row().block.is_none() || (side.is_weights && !has_k_groups))
        };
        if !takes(&dtype) {
            let types = listed(DType::ALL.iter().copied().filter(takes).map(|dtype| dtype.to_string()));
            return Err(match (dtype, dtype.row().block) {
                (DType::F32, _) => unsupported!("{name}.data has type F32, but only {types} are supported"),
                (_, Some(_)) => {
                    unsupported!("{name}.data has type {dtype}, which is only for a layer's weights; it takes {types}")
                }
                _ => invalid!("{name}.data has type {dtype}, but must be one of {types}"),
            });
        }
        let data = View::codes(side.data, &operand.data, &[dtype])?;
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
        let unscaled = Self { by_groups, is_repacked, ..Self::unscaled(data) };
        match (dtype.scale_block(), &operand.scales) {
            (Some((_, block_k)), Some(scales)) => {
                Self { block_k, ..unscaled }.with_scales(side, operand, scales, has_k_groups)
            }
            (Some(_), None) => Err(invalid!("{name}.scales is absent, but {dtype} data needs scales")),
            (None, Some(_)) => {
                let types =
                    listed(DType::ALL.iter().filter(|dtype| dtype.scale_block().is_some()).map(DType::to_string));
                Err(unsupported!("{name}.data has type {dtype} and scales, but only {types} can be scaled"))
            }
            (None, None) => Ok(unscaled),
        }
    }

    fn with_scales(self, side: &Side, operand: &Operand, tensor: &Tensor, has_k_groups: bool) -> Result<Self> {
        let (name, dtype, scales) = (self.name(), self.data.dtype, View::matrices(side.scales, tensor, SCALE_TYPES)?);
        let blocks = || dtype.formats().filter_map(|format| format.row().scale_block);
        let block_k = if operand.block_k == 0 { self.block_k } else { operand.block_k };
        let usual = if side.is_weights && dtype.scale_block().is_some_and(|(rows, k)| rows == k) { block_k } else { 1 };
        let block_rows = if operand.block_rows == 0 { usual } else { operand.block_rows };
        if !blocks().any(|block| block == (block_rows, block_k)) {
            let known = listed(blocks().map(|(rows, k)| format!("{rows}x{k}")));
            return Err(unsupported!(
                "{name} has scale blocks of {block_rows}x{block_k}, but {dtype} takes only {known}"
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

    pub fn name(&self) -> &'static str {
        self.data.name.trim_end_matches(".data")
    }

    /// The values in a row.
    pub fn k(&self) -> i64 {
        let stored = self.data.extents[2];
        self.data.dtype.row().block.map_or(stored, |block| stored / i64::from(block.bytes) * i64::from(block.values))
    }

    /// Whether it differs from another of its shape only in its addresses, and its data by a multiple of 16 bytes.
    pub fn lies_like(&self, other: &Self) -> bool {
        let form = |view: View| (view.dtype, view.strides);
        let whole = |it: &Self| {
            (form(it.data), it.data.address % 16, it.scales.map(form), it.block_rows, it.block_k, it.is_repacked)
        };
        whole(self) == whole(other)
    }

    pub fn has_fp32_scales(&self) -> bool {
        self.scales.is_some_and(|scales| scales.dtype == DType::F32)
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.data).chain(&self.scales)
    }

    /// Those in which it is the weights. There is at least one.
    pub fn formats(&self) -> impl Iterator<Item = Format> {
        let block = self.scales.map(|_| (self.block_rows, self.block_k));
        self.data.dtype.formats().filter(move |format| format.row().scale_block == block)
    }

    /// Of the tokens that it meets as the weights.
    pub fn token_type(&self) -> DType {
        match self.formats().next().map(|format| format.row().tokens) {
            Some(Tokens::E4m3 { .. }) => DType::E4M3,
            Some(Tokens::Bf16) => DType::BF16,
            Some(Tokens::AsWeights) | None => self.data.dtype,
        }
    }
}

pub(crate) fn common_format(a: &ScaledView, b: &ScaledView) -> Result<Format> {
    let (a_name, b_name, [a_type, b_type], wanted) =
        (a.name(), b.name(), [a, b].map(|side| side.data.dtype), b.token_type());
    if a_type != wanted {
        let hint =
            if wanted == DType::BF16 && b_type != wanted { "; linear and moe also take F16 and F32" } else { "" };
        return Err(unsupported!(
            "{a_name}.data has type {a_type}, but must be {wanted} to meet {b_name}.data of {b_type}{hint}"
        ));
    }
    let fits = |format: &Format| a.scales.is_none() || format.row().tokens == Tokens::E4m3 { block_k: a.block_k };
    b.formats().find(fits).ok_or_else(|| {
        unsupported!(
            "{a_name} has a scale for each {} along K and {b_name} for each {}, but they must be the same",
            a.block_k,
            b.block_k
        )
    })
}

/// Such as "a, b and c". Neighbours that are the same count once.
pub(crate) fn listed(items: impl Iterator<Item = String>) -> String {
    let mut items: Vec<_> = items.collect();
    items.dedup();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}
