//! A product that quantises its own activations.

use super::gemm::FLOAT_TYPES;
use super::operand::{self, ScaledView};
use super::scratch::{Quantiser, Scratch};
use super::{CastProblem, Fusion, Gemm, GemmProblem, Problem, Steps, View};
use crate::catalog::kernel::MOST_QUANTISED_ROWS;
use crate::catalog::portable::MOST_ROUNDED_ROWS;
use crate::types::{DType, Operand, Options, Result, Tensor};

/// The arguments of D = quantise(A)·Bᵀ + bias + C.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Linear<'a> {
    /// `[M, K]` or `[batches, M, K]`: BF16, F16 or F32. With 16-bit weights it has their type, and is not quantised.
    /// With GGUF weights it is rounded to BF16.
    pub a: Tensor,
    /// As in [`Gemm`].
    pub b: Operand,
    /// As in [`Gemm`].
    pub d: Tensor,
    /// As in [`Gemm`].
    pub c: Option<Tensor>,
    /// As in [`Gemm`].
    pub bias: Option<Tensor>,
    /// The values of a row of `a` that share a scale. 0 is as many as in `b`, or 128 if that is E2M1.
    pub block_k: u32,
    /// Round those scales up to powers of two.
    pub power_of_two_scales: bool,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl Linear<'_> {
    /// With default settings.
    pub fn new(a: Tensor, b: Operand, d: Tensor) -> Self {
        Self { a, b, d, c: None, bias: None, block_k: 0, power_of_two_scales: false, options: Options::default() }
    }
}

pub(crate) struct LinearProblem {
    pub cast: Option<CastProblem>,
    pub product: GemmProblem,
    a: View,
    scratch_bytes: i64,
}

impl LinearProblem {
    pub fn new(args: &Linear, scratch_start: usize) -> Result<Self> {
        let Linear { a, b, d, c, bias, block_k, power_of_two_scales, options } = *args;
        let (view, weights) = (View::matrices("a", &a, &FLOAT_TYPES)?, ScaledView::new(&operand::B, &b, false)?);
        let mut scratch = Scratch::new(scratch_start);
        let (a, cast) = scratch.quantised("a", a, &weights, Quantiser { block_k, power_of_two_scales })?;
        let product = GemmProblem::new(&Gemm { c, bias, options, ..Gemm::new(a, b, d) })?;
        Ok(Self { cast: cast.filter(|cast| !cast.is_empty()), product, a: view, scratch_bytes: scratch.bytes })
    }

    /// The product on the values themselves, if they are few and lie so that its kernel could quantise or round them.
    pub fn fused(&self, is_hopper: bool) -> Option<GemmProblem> {
        let (mut product, shape) = (self.product, &self.product.shape);
        let is_gguf = shape.format.is_gguf();
        let fits = if is_gguf {
            shape.m <= MOST_ROUNDED_ROWS && self.a.dtype == DType::F32
        } else {
            is_hopper && shape.m <= MOST_QUANTISED_ROWS && shape.mixed_obstacle.is_none()
        };
        self.cast.filter(|_| fits)?;
        (product.a.data, product.a.scales, product.shape.fusion) = (self.a, None, Fusion::Quantiser);
        product.note_layouts();
        product.shape.obstacle.or(product.shape.mixed_obstacle.filter(|_| !is_gguf)).is_none().then_some(product)
    }
}

impl Problem for LinearProblem {
    fn is_empty(&self) -> bool {
        self.product.is_empty()
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        self.product.outputs()
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.a).chain(self.product.inputs().skip(self.product.a.views().count()))
    }
}

impl Steps for LinearProblem {
    fn scratch_bytes(&self) -> i64 {
        self.scratch_bytes
    }
}
