//! Checks an operand's tensors against each other, and against the table of formats.

use super::operand::{ScaledView, Side, is_a_side, listed};
use super::view::{FLOAT_TYPES, MAX_EXTENT, View};
use crate::types::{DType, Operand, Packing, Result, Tensor, invalid, unsupported};

pub(crate) const SCALE_TYPES: &[DType] = &[DType::F32, DType::BF16, DType::F16, DType::UE8M0, DType::UE8M0X4];
const NVFP4_BLOCK: (u32, u32) = (1, 16);

impl ScaledView {
    /// Groups along K decide how many columns the scales need, so those are left open.
    pub fn new(side: &Side, operand: &Operand, has_k_groups: bool) -> Result<Self> {
        let (name, dtype) = (side.data().trim_end_matches(".data"), operand.data.dtype);
        let is_layer = side.is_weights && !has_k_groups;
        let is_data = |dtype: &DType| dtype.formats().next().is_some();
        let takes =
            |dtype: &DType| is_data(dtype) && (is_layer || matches!(dtype, DType::E4M3 | DType::BF16 | DType::F16));
        if !takes(&dtype) {
            let types = listed(DType::ALL.iter().copied().filter(takes).map(|dtype| dtype.to_string()));
            return Err(match dtype {
                DType::F32 => unsupported!("{name}.data has type F32, but only {types} are supported"),
                _ if is_data(&dtype) => {
                    unsupported!("{name}.data has type {dtype}, which is only for a layer's weights; it takes {types}")
                }
                _ => invalid!("{name}.data has type {dtype}, but must be one of {types}"),
            });
        }
        let data = data_of(side.data(), operand, has_k_groups)?;
        let unscaled = Self { packing: operand.packing, ..Self::unscaled(data) };
        let scaled = match (dtype.scale_block(), &operand.scales) {
            (Some(_), Some(scales)) => unscaled.with_scales(side, operand, scales, has_k_groups)?,
            (Some(_), None) => return Err(invalid!("{name}.scales is absent, but {dtype} data needs scales")),
            (None, Some(_)) => {
                let types =
                    listed(DType::ALL.iter().filter(|dtype| dtype.scale_block().is_some()).map(DType::to_string));
                return Err(unsupported!("{name}.data has type {dtype} and scales, but only {types} can be scaled"));
            }
            (None, None) => unscaled,
        };
        match operand.zero_points.or(operand.global_scales) {
            None => Ok(scaled),
            Some(_) if is_layer && scaled.scales.is_some() => scaled.extended(side, operand),
            Some(_) => Err(invalid!("{name} has zero points or global scales, which are only for scaled weights")),
        }
    }

    fn with_scales(self, side: &Side, operand: &Operand, tensor: &Tensor, has_k_groups: bool) -> Result<Self> {
        let (name, dtype) = (self.name(), self.data.dtype);
        let is_nvfp4 = dtype == DType::E2M1 && tensor.dtype == DType::E4M3;
        let scales = View::matrices(side.tensors[1], tensor, if is_nvfp4 { &[DType::E4M3] } else { SCALE_TYPES })?;
        let (usual_rows, usual_k) =
            if is_nvfp4 { NVFP4_BLOCK } else { dtype.scale_block().expect("the type has scales") };
        let block_k = if operand.block_k == 0 { usual_k } else { operand.block_k };
        let usual = if side.is_weights && usual_rows == usual_k { block_k } else { 1 };
        let block_rows = if operand.block_rows == 0 { usual } else { operand.block_rows };
        let view = Self { scales: Some(scales), block_rows, block_k, ..self };
        let broken_rule = match dtype {
            _ if view.formats().next().is_some() => None,
            _ if has_k_groups => Some("groups along K take only 1x128, or 1x32 on both sides"),
            DType::E2M1 => ((block_rows, block_k) != NVFP4_BLOCK)
                .then_some("E2M1 takes only 1x32 and 1x16, and with E4M3 scales only 1x16"),
            _ if operand.zero_points.is_some() && block_rows != 1 => Some("with zero points each row has its own"),
            _ if (block_rows == 1 || is_a_side(block_rows)) && is_a_side(block_k) => None,
            _ => Some("each side must be a multiple of 32 or FG_WHOLE, or for rows 1"),
        };
        let block = view.block();
        if let Some(rule) = broken_rule {
            return Err(unsupported!("{name} has scale blocks of {block}, but {rule}"));
        }

        let ([batches, rows, _], k) = (self.data.extents, self.k());
        let per_element = if scales.dtype == DType::UE8M0X4 { 4 } else { 1 };
        let blocks = |extent: i64, size: u32| i64::from((extent as u32).div_ceil(size));
        let columns = if has_k_groups { scales.extents[2] } else { blocks(blocks(k, block_k), per_element) };
        let needed = [batches, blocks(rows, block_rows), columns];
        if scales.extents != needed {
            let packing = if per_element > 1 { ", four to a word," } else { "" };
            return Err(invalid!(
                "{name}.scales has shape {:?}, but {} = {rows} and K = {k} in {block} blocks{packing} need {:?}",
                tensor.shape(),
                side.rows,
                &needed[3 - operand.data.rank..]
            ));
        }
        Ok(view)
    }

    fn extended(self, side: &Side, operand: &Operand) -> Result<Self> {
        let (View { dtype, extents: [batches, rows, _], .. }, [.., zero_points, global_scales]) =
            (self.data, side.tensors);
        let of_zero_points = |tensor: Tensor| {
            let codes =
                dtype.codes_in_word().ok_or_else(|| invalid!("{zero_points} is given, but {dtype} has none"))?;
            let view = View::matrices(zero_points, &tensor, &[dtype])?;
            let needed =
                [batches, (rows as u32).div_ceil(codes).into(), (self.k() as u32).div_ceil(self.block_k).into()];
            if view.extents == needed {
                return Ok(view);
            }
            let (shape, needed) = (tensor.shape(), &needed[3 - operand.data.rank..]);
            Err(invalid!("{zero_points} has shape {shape:?}, but with {codes} rows to a word it must be {needed:?}"))
        };
        let of_global_scales = |tensor: Tensor| match View::vectors(global_scales, &tensor, FLOAT_TYPES)? {
            view if [1, batches].contains(&view.extents[0])
                && [1, rows].contains(&view.extents[2])
                && (batches == 1 || tensor.rank == 2 || view.extents[2] == 1) =>
            {
                Ok(view)
            }
            _ => Err(invalid!(
                "{global_scales} has shape {:?}, but must be [1], or [1] or [{rows}] for each of {batches} matrices",
                tensor.shape()
            )),
        };
        Ok(Self {
            zero_points: operand.zero_points.map(of_zero_points).transpose()?,
            global_scales: operand.global_scales.map(of_global_scales).transpose()?,
            ..self
        })
    }
}

pub(crate) fn data_of(name: &'static str, operand: &Operand, has_k_groups: bool) -> Result<View> {
    let (dtype, shape) = (operand.data.dtype, operand.shape());
    let mut data = View::codes(name, &operand.data, &[dtype])?;
    let needs = match operand.packing {
        Packing::ByGroups if !(has_k_groups && dtype == DType::E4M3 && data.is_packed()) => {
            Some("by groups, which needs groups along K, and E4M3 without gaps in row-major strides")
        }
        Packing::Gptq if operand.zero_points.is_none() => Some("as GPTQ's, which needs zero points"),
        Packing::Awq | Packing::AwqV1 if dtype != DType::U4X8 => Some("as AWQ's, which needs U4X8"),
        Packing::Fp4V1 => check_can_repack(name, &operand.data).map(|()| None)?,
        _ => None,
    };
    if let Some(needs) = needs {
        return Err(invalid!("{} is packed {needs}", name.trim_end_matches(".data")));
    }
    if dtype.codes_in_word().is_some() {
        data.extents[1..].copy_from_slice(&shape[shape.len() - 2..]);
    }
    if data.extents.iter().any(|&extent| extent > MAX_EXTENT) {
        return Err(unsupported!("{name} holds {shape:?} values, but the largest extent supported is {MAX_EXTENT}"));
    }
    Ok(data)
}

pub(crate) fn check_can_repack(name: &str, data: &Tensor) -> Result<()> {
    match (data.dtype, data.shape()) {
        (DType::E2M1, [.., k]) if k % 32 == 0 => Ok(()),
        (dtype, shape) => {
            Err(invalid!("{name} is {shape:?} of {dtype}, but repacked weights are E2M1, and 32 divides their K"))
        }
    }
}
