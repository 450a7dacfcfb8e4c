//! The operands of a product, and the format that a pair of them has.

use super::view::View;
use crate::spec::formats::{Format, Tokens};
use crate::types::{DType, Operand, Packing, Result, unsupported};

/// Of data without scales: the columns in which kernels take it.
const UNSCALED_BLOCK_K: u32 = 128;

/// Of an operand's tensors, in the order of their fields.
macro_rules! tensor_names {
    ($name:expr) => {
        [
            concat!($name, ".data"),
            concat!($name, ".scales"),
            concat!($name, ".zero_points"),
            concat!($name, ".global_scales"),
        ]
    };
}
pub(crate) use tensor_names;

/// What differs between the operands of a product.
pub(crate) struct Side {
    pub tensors: [&'static str; 4],
    /// What the manual calls its rows.
    pub rows: &'static str,
    pub is_weights: bool,
}

pub(crate) const A: Side = Side { tensors: tensor_names!("a"), rows: "M", is_weights: false };
pub(crate) const B: Side = Side { tensors: tensor_names!("b"), rows: "N", is_weights: true };

impl Side {
    pub fn data(&self) -> &'static str {
        self.tensors[0]
    }
}

/// An operand whose scales fit its data. 16-bit data has none, and GGUF's blocks hold their own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct ScaledView {
    /// A type with blocks is seen as bytes. For words of codes, the extents count values and the strides are of words.
    pub data: View,
    pub scales: Option<View>,
    pub block_rows: u32,
    pub block_k: u32,
    pub packing: Packing,
    pub zero_points: Option<View>,
    /// As a row.
    pub global_scales: Option<View>,
}

impl ScaledView {
    pub fn unscaled(data: View) -> Self {
        let block_k = data.dtype.row().block.map_or(UNSCALED_BLOCK_K, |block| block.values);
        Self {
            data,
            scales: None,
            block_rows: 1,
            block_k,
            packing: Packing::Plain,
            zero_points: None,
            global_scales: None,
        }
    }

    /// In words.
    pub(super) fn block(&self) -> String {
        let side = |side: u32| if side == Operand::WHOLE { "WHOLE".to_owned() } else { side.to_string() };
        format!("{}x{}", side(self.block_rows), side(self.block_k))
    }

    /// Its type, and what else makes its format.
    pub fn format_in_words(&self) -> String {
        let of_scales = self.scales.map(|scales| format!(" with {} scales in {} blocks", scales.dtype, self.block()));
        let more = [(self.zero_points, " and zero points"), (self.global_scales, " and global scales")];
        let more: String = more.into_iter().filter_map(|(view, words)| view.map(|_| words)).collect();
        format!("{}{}{more}", self.data.dtype, of_scales.unwrap_or_default())
    }

    /// Each group along K is then a row-major matrix of its own.
    pub fn is_by_groups(&self) -> bool {
        self.packing == Packing::ByGroups
    }

    pub fn is_repacked(&self) -> bool {
        self.packing == Packing::Fp4V1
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
            (form(it.data), it.data.address % 16, it.scales.map(form), it.block_rows, it.block_k, it.is_repacked())
        };
        whole(self) == whole(other)
    }

    pub fn has_fp32_scales(&self) -> bool {
        self.scales.is_some_and(|scales| scales.dtype == DType::F32)
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.data).chain(&self.scales)
    }

    /// The rows of the table that have it as the weights.
    pub fn formats(&self) -> impl Iterator<Item = Format> {
        let block = self.scales.map(|_| (self.block_rows, self.block_k));
        let is_plain = self.global_scales.is_none() && self.scales.is_none_or(|scales| scales.dtype != DType::E4M3);
        self.data.dtype.formats().filter(move |format| is_plain && format.row().scale_block == block)
    }

    /// Of the tokens that it meets as the weights, unless the caller keeps them from being quantised.
    pub fn token_type(&self) -> DType {
        match self.formats().next().map(|format| format.row().tokens) {
            Some(Tokens::E4m3 { .. }) => DType::E4M3,
            Some(Tokens::AsWeights) => self.data.dtype,
            None if self.data.dtype == DType::E4M3 => DType::E4M3,
            Some(Tokens::Bf16) | None => DType::BF16,
        }
    }

    /// Whether, as the weights, it meets E4M3 tokens with a scale for so many.
    pub fn meets_block(&self, block_k: u32) -> bool {
        let is_whole = [block_k, self.block_k].contains(&Operand::WHOLE);
        let is_listed = self.formats().any(|format| format.row().tokens == Tokens::E4m3 { block_k });
        is_listed || block_k == self.block_k || (is_whole && is_a_side(block_k))
    }
}

pub(super) fn is_a_side(of_block: u32) -> bool {
    of_block == Operand::WHOLE || of_block.is_multiple_of(32)
}

pub(crate) fn common_format(a: &ScaledView, b: &ScaledView) -> Result<Format> {
    let (a_name, b_name, [a_type, b_type], wanted) =
        (a.name(), b.name(), [a, b].map(|side| side.data.dtype), b.token_type());
    if a_type != wanted && (a_type != DType::BF16 || b.scales.is_none()) {
        let hint =
            if wanted == DType::BF16 && b_type != wanted { "; linear and moe also take F16 and F32" } else { "" };
        return Err(unsupported!(
            "{a_name}.data has type {a_type}, but must be {wanted} to meet {b_name}.data of {b_type}{hint}"
        ));
    }
    if a.scales.is_some() && !b.meets_block(a.block_k) {
        return Err(unsupported!(
            "{a_name} has a scale for each {} along K and {b_name} for each {}, but they must be the same",
            a.block_k,
            b.block_k
        ));
    }
    let fits = |format: &Format| match format.row().tokens {
        Tokens::E4m3 { block_k } => a.scales.is_some() && a.block_k == block_k && a.formats().next().is_some(),
        Tokens::AsWeights | Tokens::Bf16 => true,
    };
    Ok(b.formats().find(fits).unwrap_or(Format::OtherScaled))
}

/// Such as "a, b and c". Neighbours that are the same count once.
pub(crate) fn listed(items: impl Iterator<Item = String>) -> String {
    let mut items: Vec<_> = items.collect();
    items.dedup();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}
