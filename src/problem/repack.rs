//! The one-time repack of FP4 weights.

use super::operand::check_can_repack;
use super::{Problem, View, check_shape, overlap};
use crate::types::{DType, Options, Result, Tensor};

/// The arguments of rewriting E2M1 weights as [`Packing::Fp4V1`](crate::Packing::Fp4V1). Their scales stay as they are.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct RepackFp4<'a> {
    /// `[N, K]` or `[batches, N, K]`, plain. 32 divides K.
    pub input: Tensor,
    /// Shaped as `input`, and may be `input` itself.
    pub output: Tensor,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl RepackFp4<'_> {
    /// With default settings.
    pub fn new(input: Tensor, output: Tensor) -> Self {
        Self { input, output, options: Options::default() }
    }
}

pub(crate) struct RepackProblem {
    pub input: View,
    pub output: View,
}

impl RepackProblem {
    pub fn new(args: &RepackFp4) -> Result<Self> {
        check_can_repack("input", &args.input)?;
        check_shape("output", &args.output, args.input.shape(), "that of the input")?;
        let input = View::codes("input", &args.input, &[DType::E2M1])?;
        let output = View::codes("output", &args.output, &[DType::E2M1])?;
        overlap::check_distinct_elements(&output).map(|()| Self { input, output })
    }
}

impl Problem for RepackProblem {
    fn is_empty(&self) -> bool {
        self.output.is_empty()
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.output)
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.input).filter(|input| !input.is_same_as(&self.output))
    }
}
