//! The dense product, and the canonical form of every product.

use super::operand::{self, ScaledView};
use super::shape::{GemmShape, Runs};
use super::{Gaps, GroupScales, Groups, HeadSplit, Problem, View, overlap};
use crate::catalog::format::Format;
use crate::types::{DType, Operand, Options, Result, Tensor, invalid, unsupported};

pub(super) const FLOAT_TYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

/// The arguments of D = A·Bᵀ + bias + C.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Gemm<'a> {
    /// `[M, K]` or `[batches, M, K]`.
    pub a: Operand,
    /// `[N, K]` or `[batches, N, K]`.
    pub b: Operand,
    /// `[M, N]` or `[batches, M, N]`.
    pub d: Tensor,
    /// Shaped as `d`, and may be `d` itself.
    pub c: Option<Tensor>,
    /// `[N]` or `[batches, N]`.
    pub bias: Option<Tensor>,
    /// Leaves a gap in each head of `d`, which is wider by as much.
    pub heads: Option<HeadSplit>,
    /// `d` has no batch axis, and gets the sum over those of 16-bit `a` and `b`.
    pub sum_batches: bool,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl Gemm<'_> {
    /// D = A·Bᵀ with default options.
    pub fn new(a: Operand, b: Operand, d: Tensor) -> Self {
        Self { a, b, d, c: None, bias: None, heads: None, sum_batches: false, options: Options::default() }
    }
}

/// A product whose shapes, types and strides agree.
#[derive(Clone, Copy, Debug)]
pub(crate) struct GemmProblem {
    pub a: ScaledView,
    pub b: ScaledView,
    pub d: View,
    pub c: Option<View>,
    pub bias: Option<View>,
    pub gaps: Option<Gaps>,
    /// Along M, or with `Runs::Groups` along K.
    pub groups: Option<Groups>,
    /// Of E4M3 groups along K.
    pub group_scales: Option<GroupScales>,
    pub signal: Option<View>,
    /// A has one row, with a stride that TMA would refuse for two, and the bits must not depend on M.
    pub(super) follows_larger_m: bool,
    pub shape: GemmShape,
}

impl GemmProblem {
    /// Needs no pointers: a null one counts as aligned.
    pub fn new(args: &Gemm) -> Result<Self> {
        let mut problem = Self::with_any_batches(args, false)?;
        if args.sum_batches {
            problem.sum_batches(args)?;
        } else {
            [&problem.a.data, &problem.b.data]
                .into_iter()
                .try_for_each(|view| view.check_batches(problem.d.extents[0]))?;
        }
        problem.note_layouts();
        Ok(problem)
    }

    /// The caller checks the operands' batches, and ends with `note_layouts`.
    pub(super) fn with_any_batches(args: &Gemm, has_k_groups: bool) -> Result<Self> {
        let a = ScaledView::new(&operand::A, &args.a, has_k_groups)?;
        let b = ScaledView::new(&operand::B, &args.b, has_k_groups)?;
        let format = operand::common_format(&a, &b)?;
        let d = View::matrices("d", &args.d, &FLOAT_TYPES)?;
        let c = args.c.as_ref().map(|c| View::matrices("c", c, &FLOAT_TYPES)).transpose()?;
        let bias = args.bias.as_ref().map(|bias| View::vectors("bias", bias, &FLOAT_TYPES)).transpose()?;

        let ([_, m, k], [_, n, _], batches) = (a.data.extents, b.data.extents, d.extents[0]);
        if b.k() != k {
            let (a, b) = (args.a.data.shape(), args.b.data.shape());
            return Err(invalid!("a.data has shape {a:?} and b.data {b:?}, but their last axes must be the same K"));
        }
        let gaps = args.heads.map(|heads| Gaps::new(heads, n)).transpose()?.flatten();
        let width = gaps.map_or(n, |gaps| gaps.width_of(n));
        for (name, tensor) in [("d", Some(&args.d)), ("c", args.c.as_ref())] {
            if let Some(shape) = tensor.map(Tensor::shape).filter(|shape| !shape.ends_with(&[m, width])) {
                let with_gaps = if gaps.is_some() { " with the heads' gaps" } else { "" };
                return Err(invalid!(
                    "{name} has shape {shape:?}, but M = {m} and N = {n} need [{m}, {width}]{with_gaps}"
                ));
            }
        }
        if let Some(shape) = args.bias.as_ref().map(Tensor::shape).filter(|shape| !shape.ends_with(&[n])) {
            return Err(invalid!("bias has shape {shape:?}, but N = {n} needs [{n}]"));
        }
        c.iter().chain(&bias).try_for_each(|view| view.check_batches(batches))?;
        overlap::check_distinct_elements(&d)?;

        let shape = GemmShape::dense(format, [batches, m, n, k].map(|extent| extent as u32));
        let follows_larger_m = args.options.batch_invariant && super::layout::stated_stride_bars_tma(&args.a.data);
        Ok(Self { a, b, d, c, bias, gaps, groups: None, group_scales: None, signal: None, follows_larger_m, shape })
    }

    fn sum_batches(&mut self, args: &Gemm) -> Result<()> {
        let (a, b, d) = (args.a.data.shape(), args.b.data.shape(), args.d.shape());
        if (a.len(), b.len(), d.len()) != (3, 3, 2) || a[0] != b[0] {
            return Err(invalid!(
                "a.data has shape {a:?}, b.data {b:?} and d {d:?}, but sum_batches needs [S, M, K], [S, N, K] and [M, N]"
            ));
        }
        if self.shape.format != Format::SixteenBit {
            return Err(unsupported!("a.data has type {}, but sum_batches takes BF16 or F16", self.a.data.dtype));
        }
        let blocks = a[0] * i64::from(self.shape.k_blocks());
        if blocks > 1 << 24 {
            return Err(unsupported!(
                "a.data has shape {a:?}, but sum_batches takes up to 2^30 elements along S and K"
            ));
        }
        self.shape.runs = Some(Runs::Summed { k: self.shape.k, blocks: blocks as u32 });
        self.shape.k = blocks as u32 * self.shape.block_elements();
        Ok(())
    }

    pub fn adds_to_d(&self) -> bool {
        self.c.is_some_and(|c| c.is_same_as(&self.d))
    }

    pub fn k_groups(&self) -> Option<&Groups> {
        self.groups.as_ref().filter(|_| self.shape.grouping.is_none())
    }

    pub fn m_groups(&self) -> Option<&Groups> {
        self.groups.as_ref().filter(|_| self.shape.grouping.is_some())
    }
}

impl Problem for GemmProblem {
    fn is_empty(&self) -> bool {
        self.shape.is_empty()
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.d).chain(&self.signal)
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        let (c, layout) =
            (self.c.as_ref().filter(|_| !self.adds_to_d()), self.groups.as_ref().map(|groups| &groups.layout));
        let (a, b) = (&self.a, &self.b);
        [Some(&a.data), a.scales.as_ref(), Some(&b.data), b.scales.as_ref(), c, self.bias.as_ref(), layout]
            .into_iter()
            .flatten()
    }
}
