//! The operands of a product, and the format that a pair of them has.

use super::view::{FLOAT_TYPES, View, param};
use crate::spec::formats::{Decoder, Format, Tokens};
use crate::spec::params::view::{self as params, Divisor, ElementType};
use crate::spec::params::weight_only::StoredWeights;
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

    /// Whether they are aligned words of four UE8M0.
    pub fn has_packed_scales(&self) -> bool {
        self.scales.is_some_and(|scales| {
            scales.dtype == DType::UE8M0X4 || (scales.dtype == DType::UE8M0 && scales.has_aligned_quads())
        })
    }

    pub fn views(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.data).chain(&self.scales)
    }

    /// The rows of the table in which the tensor cores read it as the weights.
    pub fn formats(&self) -> impl Iterator<Item = Format> {
        let block = self.scales.map(|_| (self.block_rows, self.block_k));
        let is_plain = self.global_scales.is_none() && self.scales.is_none_or(|scales| scales.dtype != DType::E4M3);
        self.data
            .dtype
            .formats()
            .filter(move |format| is_plain && format.decoder().is_none() && format.row().scale_block == block)
    }

    /// The row in which it is decoded to BF16, unless it is 16-bit.
    pub fn decoded_format(&self) -> Option<Format> {
        let fits = |decoder: Decoder| decoder.run.is_none_or(|run| (run == 16) == (self.block_k == 16));
        self.data.dtype.formats().find(|format| format.decoder().is_some_and(fits))
    }

    /// E4M3 with a scale for each row or for all. The kernels for 128x128 blocks read it.
    pub fn is_by_channel(&self) -> bool {
        let has_float_scales = self.scales.is_some_and(|scales| FLOAT_TYPES.contains(&scales.dtype));
        let has_the_block = matches!((self.block_rows, self.block_k), (1 | Operand::WHOLE, Operand::WHOLE));
        self.data.dtype == DType::E4M3 && has_the_block && has_float_scales && self.global_scales.is_none()
    }

    /// As the weights, the formats in which E4M3 tokens meet it as they are, each with their block.
    fn fp8_formats(&self) -> impl Iterator<Item = (Format, u32)> {
        self.formats().chain(self.is_by_channel().then_some(Format::Blocks128)).filter_map(|format| {
            match format.row().tokens {
                Tokens::E4m3 { block_k } => Some((format, block_k)),
                Tokens::AsWeights | Tokens::Bf16 => None,
            }
        })
    }

    /// Along K, of the tokens that it meets as the weights, if they are quantised unless the caller says otherwise.
    pub fn token_block(&self) -> Option<u32> {
        self.fp8_formats().next().map(|(_, block_k)| block_k)
    }

    /// Of those tokens.
    pub fn token_type(&self) -> DType {
        match self.token_block() {
            Some(_) => DType::E4M3,
            None => self.decoded_format().map_or(self.data.dtype, |_| DType::BF16),
        }
    }

    /// With a side that is whole seen as blocks, whose scales repeat through a stride of 0.
    pub fn in_blocks(self, rows: u32, block_k: u32) -> Self {
        let side = |own: u32, other: u32| if own == Operand::WHOLE { other } else { own };
        let is_one_byte = |scales: &View| scales.dtype == DType::UE8M0X4 && self.block_k == Operand::WHOLE;
        let scales = self
            .scales
            .map(|scales| if is_one_byte(&scales) { View { dtype: DType::UE8M0, ..scales } } else { scales });
        Self { scales, block_rows: side(self.block_rows, rows), block_k: side(self.block_k, block_k), ..self }
    }

    /// The data's rows as bytes, if they are contiguous.
    pub fn bytes(&self) -> View {
        let View { dtype, extents: [batches, rows, stored], strides, .. } = self.data;
        let length = stored * dtype.bytes() / i64::from(dtype.codes_in_word().unwrap_or(1));
        View {
            dtype: DType::UE8M0,
            extents: [batches, rows, length],
            strides: [strides[0], strides[1], 1],
            ..self.data
        }
    }

    /// The data, as a kernel takes it.
    pub fn data_param(&self) -> params::View {
        let data = param(self.data);
        if self.is_repacked() { params::View { dtype: ElementType::RepackedE2m1, ..data } } else { data }
    }

    /// For a kernel that decodes it.
    pub fn stored(&self) -> StoredWeights {
        let [block_rows, block_k] = [self.block_rows, self.block_k].map(|side| Divisor::new(side.min(1 << 31)));
        StoredWeights {
            data: self.data_param(),
            scales: param(self.scales),
            zero_points: param(self.zero_points),
            global_scales: param(self.global_scales),
            block_rows,
            block_k,
            format: self.decoded_format().map_or(0, |format| format as u32),
            is_signed: (self.data.dtype == DType::I8).into(),
            words_have_rows: (self.packing == Packing::Awq).into(),
            has_awq_order: matches!(self.packing, Packing::Awq | Packing::AwqV1).into(),
            zero_point_offset: (self.packing == Packing::Gptq).into(),
            _gap: 0,
        }
    }

    /// Whether, as the weights, it meets E4M3 tokens with a scale for so many.
    pub fn meets_block(&self, block_k: u32) -> bool {
        let is_whole = [block_k, self.block_k].contains(&Operand::WHOLE);
        let is_listed = self.fp8_formats().any(|(_, listed)| listed == block_k);
        is_listed || block_k == self.block_k || (is_whole && is_a_side(block_k))
    }
}

pub(super) fn is_a_side(of_block: u32) -> bool {
    of_block == Operand::WHOLE || of_block.is_multiple_of(32)
}

/// E4M3 tokens may get a weight-only format, and a GPU then widens them first.
pub(crate) fn common_format(a: &ScaledView, b: &ScaledView) -> Result<Format> {
    let (a_name, b_name, [a_type, b_type], wanted) =
        (a.name(), b.name(), [a, b].map(|side| side.data.dtype), b.token_type());
    if a_type != wanted
        && (b.scales.is_none() || (a_type != DType::BF16 && (a_type, b_type) != (DType::E4M3, DType::E4M3)))
    {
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
    let fits = |&(_, block_k): &(Format, u32)| {
        let a = a.in_blocks(1, block_k);
        a.scales.is_some() && a.block_k == block_k && a.formats().next().is_some()
    };
    Ok(b.fp8_formats().find(fits).map(|(format, _)| format).or(b.decoded_format()).unwrap_or(Format::SixteenBit))
}

/// Such as "a, b and c". Neighbours that are the same count once.
pub(crate) fn listed(items: impl Iterator<Item = String>) -> String {
    let mut items: Vec<_> = items.collect();
    items.dedup();
    let last = items.pop().unwrap_or_default();
    if items.is_empty() { last } else { format!("{} and {last}", items.join(", ")) }
}
