//! The one-time rewrite of weights into the layout that the kernels read fastest.

use super::checks::check_shape;
use super::declare::operation;
use super::steps::{Operation, Steps};
use crate::steps::Work;
use crate::steps::cast;
use crate::steps::operand::ScaledView;
use crate::steps::operand_checks::{check_can_repack, data_of};
use crate::steps::view::View;
use crate::types::{DType, Operand, Packing, Result, Tensor, invalid};

operation! {
    /// Rewrites the data of quantised weights in the layout that the kernels read fastest. It changes no weight and no
    /// size. Pass the output on with the input's scales, blocks and extension, which this does not read. Nothing in the
    /// bytes tells layouts apart, so store the packing with them.
    ///
    /// | Input | The output's packing | |
    /// |---|---|---|
    /// | FG_PACKING_AWQ | FG_PACKING_AWQ_V1 | `[N / 8, K]` becomes `[N, K / 8]` |
    /// | plain FG_E2M1 | FG_PACKING_FP4_V1 | for FG_E4M3 tokens; 32 divides K |
    /// | any other | the same | rows that were strided, as GPTQ's are, then lie along K |
    Repack, first_size = 456 {
        /// `[N, K]` or `[batches, N, K]` of any type but a 16-bit one.
        pub input: Operand => MayBeOutput,
        /// Data of that type with contiguous rows, and a packing. It may be exactly the input's data, except for AWQ.
        pub output: Operand => Output,
    }
}

operation! {
    /// Rewrites FP4 weights in a layout that the kernels expand faster. Pass them on with the same scales, and with
    /// FG_PACKING_FP4_V1. Nothing in the bytes tells the two layouts apart, so store the packing with them.
    RepackFp4, first_size = 232 {
        /// `[N, K]` or `[batches, N, K]` of plain FG_E2M1. 32 divides K.
        pub input: Tensor => MayBeOutput,
        /// Shaped as the input, and may be exactly the input.
        pub output: Tensor => Output,
    }
}

impl Operation for Repack<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let Self { input, output, .. } = *self;
        let dtype = input.data.dtype;
        if !dtype.formats().any(|format| format.decoder().is_some()) {
            return Err(invalid!("input.data has type {dtype}, but only quantised weights are repacked"));
        }
        if [output.scales, output.zero_points, output.global_scales].iter().any(Option::is_some) {
            return Err(invalid!("output has scales or an extension, but only its data is written"));
        }
        let reorders_fp4 = (input.packing, output.packing) == (Packing::Plain, Packing::Fp4V1);
        let wanted = if input.packing == Packing::Awq { Packing::AwqV1 } else { input.packing };
        if output.packing != wanted && !reorders_fp4 {
            return Err(invalid!(
                "output is packed {:?}, but from {:?} it must be {wanted:?}",
                output.packing,
                input.packing
            ));
        }
        if reorders_fp4 {
            check_can_repack("input.data", &input.data)?;
        }
        // Its zero points are not asked for.
        let packing = if input.packing == Packing::Gptq { Packing::Plain } else { input.packing };
        let from = data_of("input.data", &Operand { packing, ..input }, false)?;
        let to = View::codes("output.data", &output.data, &[dtype])?;
        if output.shape() != input.shape() || !to.rows_are_contiguous() {
            return Err(invalid!(
                "output.data holds {:?} values in the strides {:?}, but must hold the input's {:?} in contiguous rows",
                output.shape(),
                output.data.strides(),
                input.shape()
            ));
        }
        let input = ScaledView { packing, ..ScaledView::unscaled(from) };
        steps.push(Work::Repack(cast::Repack { input, output: to, reorders_fp4 }))
    }
}

impl Operation for RepackFp4<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        check_can_repack("input", &self.input)?;
        check_shape("output", &self.output, self.input.shape(), "that of the input")?;
        let input = ScaledView::unscaled(View::codes("input", &self.input, &[DType::E2M1])?);
        let output = View::codes("output", &self.output, &[DType::E2M1])?;
        steps.push(Work::Repack(cast::Repack { input, output, reorders_fp4: true }))
    }
}
