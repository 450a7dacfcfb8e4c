//! Quantising, its inverse, and copying scales into another type or layout.

use super::checks::{check_group_count, check_rank, shaped};
use super::declare::operation;
use super::k_groups;
use super::steps::{Operation, Steps};
use crate::abi::{Reserved, required_layout};
use crate::spec::formats::Format;
use crate::steps::Work;
use crate::steps::cast::{Cast, CastKind, ScaleRule};
use crate::steps::groups::Groups;
use crate::steps::operand::{ScaledView, Side, tensor_names};
use crate::steps::operand_checks::SCALE_TYPES;
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{DType, GroupLayout, Indices, Operand, Packing, Result, Tensor, invalid, unsupported};

pub(super) const WRITTEN_SCALE_TYPES: &[DType] = &[DType::F32, DType::UE8M0, DType::UE8M0X4];
const MAX_BLOCK_SIDE: u32 = 1 << 30;

operation! {
    /// Gives each block the scale s = largest magnitude / 448, or / 6 for FG_E2M1, but no less than 2^-126; and each
    /// value the code nearest to value * (1 / s). Ties go to the even code, and FG_E2M1 has no -0. A block of zeros
    /// gives zeros. A block with a NaN or an infinity gets a NaN scale, so that all of it reads as NaN.
    Quantize, first_size = 352 {
        /// `[rows, K]`, after an optional batch axis: FG_BF16, FG_F16 or FG_F32.
        pub values: Tensor,
        /// FG_E4M3 or FG_E2M1 data of the same shape, and FG_F32, FG_UE8M0 or FG_UE8M0X4 scales. The block may have
        /// any size: 1x128, the default, is per token; 128x128 per block; 128x1 per channel. For FG_E2M1 the default
        /// is 1x32.
        pub output: Operand => Output,
        /// If set, FG_F32 scales are rounded up to powers of two, as the other types always are.
        pub power_of_two_scales: bool = false,
        pub(crate) reserved: Reserved = Reserved,
        /// A block's largest magnitude counts as no less than this. DeepGEMM's casts have 1e-4.
        pub least_magnitude: f32 = 0.0,
        /// If set, that magnitude is multiplied by 1 / 448 or 1 / 6, as torch divides on a GPU. A scale's last bit
        /// may differ.
        pub scale_by_reciprocal: bool = false,
        /// Optional: groups along K, as for fg_k_grouped_gemm. Each of the G groups then starts a block, and a
        /// column of scales, of its own. The output is FG_E4M3 in 1x128 blocks with no batch axis, and has ceil(K /
        /// 128) + G columns of FG_F32 or FG_UE8M0 scales. Columns that no group takes are not written.
        pub layout: Option<Indices> = None,
        /// With a layout, as for fg_k_grouped_gemm.
        pub layout_kind: Option<GroupLayout> = None,
        /// Likewise.
        pub alignment: u32 = 0,
    }
}

operation! {
    /// Writes each code times its block's scale, multiplied in FP32.
    Dequantize, first_size = 344 {
        /// As the output of fg_quantize. The scales may also be FG_BF16 or FG_F16. It may also be any
        /// weights that are not 16-bit, but that a block_rows of 0 is 1.
        pub input: Operand,
        /// The output, of the data's shape: FG_BF16, FG_F16 or FG_F32.
        pub values: Tensor => Output,
    }
}

operation! {
    /// Copies scales into another type or layout: it packs, unpacks and transposes. No product here needs that. In
    /// UE8M0, zero becomes the smallest scale, and any other value that is no power of two becomes NaN.
    ConvertScales, first_size = 240 {
        /// `[rows, blocks]`, after an optional batch axis, of any type that scales can have.
        pub input: Tensor,
        /// FG_F32, FG_UE8M0 or FG_UE8M0X4, in any strides. The spare bytes of a row's last word are zeroed.
        pub output: Tensor => Output,
        /// Row i of the output is row i / repeat_rows of the input. 0 counts as 1.
        pub repeat_rows: u32 = 0,
        pub(crate) reserved: Reserved = Reserved,
    }
}

impl Operation for Quantize<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        steps.push(Work::Cast(self.step()?))
    }
}

impl Quantize<'_> {
    pub(super) fn step(&self) -> Result<Cast> {
        let is_fp32 = self.output.scales.is_some_and(|scales| scales.dtype == DType::F32);
        let rule = scale_rule(self.least_magnitude, self.power_of_two_scales || !is_fp32, self.scale_by_reciprocal)?;
        let (kind, names) = (CastKind::Quantize(rule), ["output.data", "output.scales"]);
        let groups = self.layout.map(|layout| self.groups(&layout)).transpose()?;
        let cast = between(kind, &self.values, &self.output, names, WRITTEN_SCALE_TYPES, groups)?;
        match cast.block.1 {
            width if self.output.data.dtype == DType::E2M1 && width > 1 && width % 2 == 1 => {
                Err(unsupported!("output.block_k is {width}, but two E2M1 codes share a byte, so it must be 1 or even"))
            }
            _ => Ok(cast),
        }
    }

    fn groups(&self, layout: &Tensor) -> Result<Groups> {
        let (Self { values, output, .. }, kind) = (self, required_layout(self.layout_kind)?);
        check_rank("values", values, 2)?;
        let is_usual = output.data.dtype == DType::E4M3 && output.block_rows <= 1 && matches!(output.block_k, 0 | 128);
        let is_packed = output.scales.is_some_and(|scales| scales.dtype == DType::UE8M0X4);
        if !is_usual || is_packed || output.packing != Packing::Plain {
            return Err(unsupported!(
                "groups are given, so output must be plain E4M3 in 1x128 blocks, with F32 or UE8M0 scales"
            ));
        }
        check_rank("layout", layout, 1)?;
        let count = layout.shape[0].saturating_sub((kind == GroupLayout::Offsets).into()).max(0);
        k_groups::groups(layout, kind, self.alignment, check_group_count("layout", count)?)
    }
}

impl Operation for Dequantize<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        const INPUT: Side = Side { tensors: tensor_names!("input"), rows: "rows", is_weights: true };
        let (input, kind, names) = (self.input, CastKind::Dequantize, [INPUT.tensors[0], INPUT.tensors[1]]);
        let is_plain = matches!(input.data.dtype, DType::E4M3 | DType::E2M1)
            && input.scales.is_none_or(|scales| scales.dtype != DType::E4M3)
            && input.packing != Packing::Fp4V1
            && input.zero_points.or(input.global_scales).is_none();
        if !is_plain && input.data.dtype.formats().any(|format| format != Format::SixteenBit) {
            let weights = ScaledView::new(&INPUT, &Operand { block_rows: input.block_rows.max(1), ..input }, false)?;
            let values = shaped("values", &self.values, FLOAT_TYPES, &input.shape(), "that of the input's values")?;
            return steps
                .push(Work::Cast(Cast { weights: Some(weights), ..Cast::new(kind, values, weights.data, (1, 128)) }));
        }
        steps.push(Work::Cast(between(kind, &self.values, &self.input, names, SCALE_TYPES, None)?))
    }
}

impl Operation for ConvertScales<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let values = View::matrices("input", &self.input, SCALE_TYPES)?;
        let scales = View::matrices("output", &self.output, WRITTEN_SCALE_TYPES)?;
        let ([batches, rows, written], repeat) = (scales.sizes(), self.repeat_rows.clamp(1, MAX_BLOCK_SIDE));
        let blocks = match (values.dtype, scales.dtype) {
            (DType::UE8M0X4, DType::UE8M0X4) => written.saturating_mul(4),
            (_, DType::UE8M0X4) => values.extents[2] as u32,
            _ => written,
        };
        let needed = [batches, rows.div_ceil(repeat), stored(values.dtype, blocks)];
        if values.extents != needed.map(i64::from) || written != stored(scales.dtype, blocks) {
            return Err(invalid!(
                "output has shape {:?} of {}, which does not fit an input of {:?} of {} with each row taken {repeat} times",
                self.output.shape(),
                scales.dtype,
                self.input.shape(),
                values.dtype
            ));
        }
        let (extents, block) = ([batches, rows, blocks], (repeat, 1));
        let cast = Cast::new(CastKind::ConvertScales, values, scales, block);
        steps.push(Work::Cast(Cast { data: None, scales: Some(scales), extents, ..cast }))
    }
}

pub(super) fn scale_rule(least_magnitude: f32, power_of_two: bool, by_reciprocal: bool) -> Result<ScaleRule> {
    if !(0.0..f32::INFINITY).contains(&least_magnitude) {
        return Err(invalid!("least_magnitude is {least_magnitude}, but must be finite, and 0 or more"));
    }
    Ok(ScaleRule { power_of_two, least_magnitude: least_magnitude.abs(), by_reciprocal })
}

pub(super) fn between(
    kind: CastKind,
    tensor: &Tensor,
    operand: &Operand,
    names: [&'static str; 2],
    scale_types: &[DType],
    groups: Option<Groups>,
) -> Result<Cast> {
    let (values, data) = (
        View::matrices("values", tensor, FLOAT_TYPES)?,
        View::codes(names[0], &operand.data, &[DType::E4M3, DType::E2M1])?,
    );
    if operand.zero_points.or(operand.global_scales).is_some() {
        return Err(unsupported!("{} comes with zero points or global scales, but the quantiser makes none", names[0]));
    }
    if !matches!(operand.packing, Packing::Plain | Packing::ScalesOnGrid) {
        return Err(unsupported!("{} is packed {:?}, but casts take plain operands", names[0], operand.packing));
    }
    if tensor.shape() != operand.data.shape() {
        return Err(invalid!("{} has shape {:?}, but values has {:?}", names[0], operand.data.shape(), tensor.shape()));
    }
    let scale_tensor = operand.scales.as_ref().ok_or_else(|| invalid!("{} is absent, but is required", names[1]))?;
    let scales = View::matrices(names[1], scale_tensor, scale_types)?;
    let side = |stated: u32, default: u32| if stated == 0 { default } else { stated.min(MAX_BLOCK_SIDE) };
    let (block, extents) = (
        (side(operand.block_rows, 1), side(operand.block_k, data.dtype.scale_block().map_or(1, |block| block.1))),
        values.sizes(),
    );
    let columns = extents[2].div_ceil(block.1) + groups.map_or(0, |groups| groups.count);
    let needed = [extents[0], extents[1].div_ceil(block.0), stored(scales.dtype, columns)];
    if scales.extents != needed.map(i64::from) {
        return Err(invalid!(
            "{} has shape {:?}, but {:?} in {}x{} blocks{} needs {:?} of {}",
            names[1],
            scale_tensor.shape(),
            tensor.shape(),
            block.0,
            block.1,
            if groups.is_some() { ", with one more for each group," } else { "" },
            &needed[3 - tensor.rank..],
            scales.dtype
        ));
    }
    Ok(Cast { scales: Some(scales), groups, ..Cast::new(kind, values, data, block) })
}

/// The elements that hold so many scales.
pub(super) fn stored(dtype: DType, scales: u32) -> u32 {
    if dtype == DType::UE8M0X4 { scales.div_ceil(4) } else { scales }
}
