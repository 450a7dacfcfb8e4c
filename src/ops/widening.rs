//! Operands that are widened before a product: E2M1 tokens to E4M3, and those of groups along K to BF16.

use super::casts::between;
use super::checks;
use super::steps::Steps;
use crate::steps::Work;
use crate::steps::cast::{Cast, CastKind};
use crate::steps::operand_checks::SCALE_TYPES;
use crate::steps::view::View;
use crate::types::{DType, Operand, Packing, Result, unsupported};

impl Steps<'_> {
    /// A as the product is to see it. This pushes any step that makes it.
    pub(super) fn widened_fp4(&mut self, a: Operand, b: &Operand) -> Result<Operand> {
        if a.data.dtype != DType::E2M1 {
            return Ok(a);
        }
        if !matches!(b.data.dtype, DType::E4M3 | DType::E2M1) {
            return Err(unsupported!(
                "a.data has type E2M1, which meets only E4M3 and E2M1, but b.data has {}",
                b.data.dtype
            ));
        }
        if a.packing != Packing::Plain || a.scales.is_some_and(|scales| scales.dtype == DType::E4M3) {
            return Err(unsupported!(
                "a is repacked or NVFP4, but E2M1 tokens must be plain, with scales as E4M3 ones have"
            ));
        }
        let (codes, data) =
            (View::codes("a.data", &a.data, &[DType::E2M1])?, self.scratch.tensor(DType::E4M3, a.data.shape()));
        let cast = Cast::new(CastKind::WidenFp4, View::matrices("workspace", &data, &[DType::E4M3])?, codes, (1, 32));
        self.beforehand(|steps| steps.push(Work::Cast(cast)))?;
        Ok(Operand { data, block_k: if a.block_k == 0 { 32 } else { a.block_k }, ..a })
    }
}

/// Those with 1x32 scales become BF16, as the kernels read that fastest. This pushes the steps for that.
pub(super) fn for_k_groups(operands: [Operand; 2], steps: &mut Steps) -> Result<[Operand; 2]> {
    let is_by_32 = |operand: &Operand| match operand.data.dtype {
        DType::E2M1 => matches!(operand.block_k, 0 | 32),
        dtype => dtype == DType::E4M3 && operand.block_k == 32,
    };
    if !operands.iter().all(is_by_32) {
        return Ok(operands);
    }
    let mut widen = |operand: &Operand, names: [&'static str; 2]| {
        checks::check_rank(names[0], &operand.data, 2)?;
        let [rows, k, ..] = operand.data.shape;
        let mut values = steps.scratch.tensor(DType::BF16, &[k.max(0), rows.max(0)]);
        values.shape = operand.data.shape;
        values.strides.swap(0, 1);
        let cast = between(CastKind::Dequantize, &values, operand, names, SCALE_TYPES, None)?;
        steps.beforehand(|steps| steps.push(Work::Cast(cast))).map(|()| Operand::unscaled(values))
    };
    Ok([widen(&operands[0], ["a.data", "a.scales"])?, widen(&operands[1], ["b.data", "b.scales"])?])
}
