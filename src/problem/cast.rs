//! Quantising, its inverse, and copying scales into another type or layout.

use super::gemm::FLOAT_TYPES;
use super::operand::{SCALE_TYPES, default_block_k};
use super::{Groups, KGroups, Problem, View, check_rank, overlap};
use crate::types::{DType, Operand, Options, Packing, Result, Tensor, invalid, unsupported};

const WRITTEN_SCALE_TYPES: [DType; 3] = [DType::F32, DType::UE8M0, DType::UE8M0X4];
const MAX_BLOCK_SIDE: u32 = 1 << 30;

/// The arguments of quantising `values` into `output`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Quantize<'a> {
    /// `[rows, K]`, after an optional batch axis.
    pub values: Tensor,
    /// E4M3 or E2M1 data of the same shape, and its scales. The block may have any size; by default 1x128, or 1x32 for E2M1.
    pub output: Operand,
    /// Round FP32 scales up to powers of two, as UE8M0 ones always are.
    pub power_of_two_scales: bool,
    /// A block's largest magnitude counts as no less than this. With 0, small values keep their precision.
    pub least_magnitude: f32,
    /// Multiply that magnitude by 1 / 448 or 1 / 6, as torch divides on a GPU. A scale's last bit may differ.
    pub scale_by_reciprocal: bool,
    /// For a product grouped along K: each group starts a 1x128 block of E4M3, and a column of scales, of its own. The
    /// scales then have ceil(K / 128) + G columns, where G is the number of groups.
    pub groups: Option<KGroups>,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl Quantize<'_> {
    /// With default settings.
    pub fn new(values: Tensor, output: Operand) -> Self {
        Self {
            values,
            output,
            power_of_two_scales: false,
            least_magnitude: 0.0,
            scale_by_reciprocal: false,
            groups: None,
            options: Options::default(),
        }
    }
}

/// The arguments of writing the values of `input` into `values`.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Dequantize<'a> {
    /// As the output of [`Quantize`].
    pub input: Operand,
    /// The output, of the data's shape.
    pub values: Tensor,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl Dequantize<'_> {
    /// With default settings.
    pub fn new(input: Operand, values: Tensor) -> Self {
        Self { input, values, options: Options::default() }
    }
}

/// The arguments of copying scales into another type or layout.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct ConvertScales<'a> {
    /// `[rows, blocks]`, after an optional batch axis.
    pub input: Tensor,
    /// Row i is row i / `repeat_rows` of the input.
    pub output: Tensor,
    /// 0 counts as 1.
    pub repeat_rows: u32,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl ConvertScales<'_> {
    /// With default settings.
    pub fn new(input: Tensor, output: Tensor) -> Self {
        Self { input, output, repeat_rows: 0, options: Options::default() }
    }
}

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
    ConvertScales,
    /// Tokens to BF16, for GGUF weights.
    Round,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct CastProblem {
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
}

impl CastProblem {
    pub fn quantize(args: &Quantize) -> Result<Self> {
        let is_fp32 = args.output.scales.is_some_and(|scales| scales.dtype == DType::F32);
        let rule = ScaleRule {
            power_of_two: args.power_of_two_scales || !is_fp32,
            least_magnitude: args.least_magnitude.abs(),
            by_reciprocal: args.scale_by_reciprocal,
        };
        if !(0.0..f32::INFINITY).contains(&args.least_magnitude) {
            return Err(invalid!("least_magnitude is {}, but must be finite, and 0 or more", args.least_magnitude));
        }
        let (kind, names) = (CastKind::Quantize(rule), ["output.data", "output.scales"]);
        let groups = args.groups.map(|groups| check_groups(args, &groups)).transpose()?;
        let problem = Self::between(kind, &args.values, &args.output, names, &WRITTEN_SCALE_TYPES, groups)?;
        match problem.block.1 {
            width if args.output.data.dtype == DType::E2M1 && width > 1 && width % 2 == 1 => {
                Err(unsupported!("output.block_k is {width}, but two E2M1 codes share a byte, so it must be 1 or even"))
            }
            _ => Ok(problem),
        }
    }

    pub fn dequantize(args: &Dequantize) -> Result<Self> {
        Self::between(
            CastKind::Dequantize,
            &args.values,
            &args.input,
            ["input.data", "input.scales"],
            &SCALE_TYPES,
            None,
        )
    }

    fn between(
        kind: CastKind,
        tensor: &Tensor,
        operand: &Operand,
        names: [&'static str; 2],
        scale_types: &[DType],
        groups: Option<Groups>,
    ) -> Result<Self> {
        let (values, data) = (
            View::matrices("values", tensor, &FLOAT_TYPES)?,
            View::codes(names[0], &operand.data, &[DType::E4M3, DType::E2M1])?,
        );
        if !matches!(operand.packing, Packing::Plain | Packing::ScalesOnGrid) {
            return Err(unsupported!("{} is packed {:?}, but casts take plain operands", names[0], operand.packing));
        }
        if tensor.shape() != operand.data.shape() {
            return Err(invalid!(
                "{} has shape {:?}, but values has {:?}",
                names[0],
                operand.data.shape(),
                tensor.shape()
            ));
        }
        let scale_tensor =
            operand.scales.as_ref().ok_or_else(|| invalid!("{} is absent, but is required", names[1]))?;
        let scales = View::matrices(names[1], scale_tensor, scale_types)?;
        let side = |stated: u32, default: u32| if stated == 0 { default } else { stated.min(MAX_BLOCK_SIDE) };
        let (block, extents) = (
            (side(operand.block_rows, 1), side(operand.block_k, default_block_k(data.dtype))),
            values.extents.map(|x| x as u32),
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
        Self { kind, values, data: Some(data), scales: Some(scales), extents, block, groups }.with_distinct_outputs()
    }

    pub fn convert_scales(args: &ConvertScales) -> Result<Self> {
        let values = View::matrices("input", &args.input, &SCALE_TYPES)?;
        let scales = View::matrices("output", &args.output, &WRITTEN_SCALE_TYPES)?;
        let ([batches, rows, written], repeat) =
            (scales.extents.map(|x| x as u32), args.repeat_rows.clamp(1, MAX_BLOCK_SIDE));
        let blocks = match (values.dtype, scales.dtype) {
            (DType::UE8M0X4, DType::UE8M0X4) => written.saturating_mul(4),
            (_, DType::UE8M0X4) => values.extents[2] as u32,
            _ => written,
        };
        let needed = [batches, rows.div_ceil(repeat), stored(values.dtype, blocks)];
        if values.extents != needed.map(i64::from) || written != stored(scales.dtype, blocks) {
            return Err(invalid!(
                "output has shape {:?} of {}, which does not fit an input of {:?} of {} with each row taken {repeat} times",
                args.output.shape(),
                scales.dtype,
                args.input.shape(),
                values.dtype
            ));
        }
        let (extents, block) = ([batches, rows, blocks], (repeat, 1));
        Self { kind: CastKind::ConvertScales, values, data: None, scales: Some(scales), extents, block, groups: None }
            .with_distinct_outputs()
    }

    /// `rounded` is scratch memory of the same shape.
    pub(super) fn round(name: &'static str, values: &Tensor, rounded: &Tensor) -> Result<Self> {
        let (values, data) =
            (View::matrices(name, values, &FLOAT_TYPES)?, View::matrices("workspace", rounded, &FLOAT_TYPES)?);
        let extents = values.extents.map(|extent| extent as u32);
        Ok(Self {
            kind: CastKind::Round,
            values,
            data: Some(data),
            scales: None,
            extents,
            block: (1, 128),
            groups: None,
        })
    }

    /// All three are scratch memory, with rows that are not empty.
    pub(super) fn fit_rows(values: &Tensor, fitted: &Tensor, scales: &Tensor) -> Result<Self> {
        let rounding = Self::round("workspace", values, fitted)?;
        let scales = Some(View::matrices("workspace", scales, &[DType::F32])?);
        Ok(Self { kind: CastKind::FitRows, scales, block: (1, rounding.extents[2]), ..rounding })
    }

    fn with_distinct_outputs(self) -> Result<Self> {
        self.outputs().try_for_each(overlap::check_distinct_elements)?;
        Ok(self)
    }

    fn views(&self, written: bool) -> impl Iterator<Item = &View> {
        let values_fit = written == (self.kind == CastKind::Dequantize);
        let others = self.scales.iter().chain(&self.data).filter(move |_| !values_fit);
        values_fit.then_some(&self.values).into_iter().chain(others)
    }
}

impl Problem for CastProblem {
    fn is_empty(&self) -> bool {
        self.extents.contains(&0)
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        self.views(true)
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        self.views(false).chain(self.groups.as_ref().map(|groups| &groups.layout))
    }
}

fn check_groups(Quantize { values, output, .. }: &Quantize, groups: &KGroups) -> Result<Groups> {
    check_rank("values", values, 2)?;
    let is_usual = output.data.dtype == DType::E4M3 && output.block_rows <= 1 && matches!(output.block_k, 0 | 128);
    let is_packed = output.scales.is_some_and(|scales| scales.dtype == DType::UE8M0X4);
    if !is_usual || is_packed || output.packing != Packing::Plain {
        return Err(unsupported!(
            "groups are given, so output must be plain E4M3 in 1x128 blocks, with F32 or UE8M0 scales"
        ));
    }
    check_rank("layout", &groups.layout, 1)?;
    groups.checked("layout", groups.count())
}

/// The elements that hold so many scales.
fn stored(dtype: DType, scales: u32) -> u32 {
    if dtype == DType::UE8M0X4 { scales.div_ceil(4) } else { scales }
}
