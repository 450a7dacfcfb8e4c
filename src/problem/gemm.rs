use std::fmt;

use super::operand::{self, BLOCK_K, ScaledView};
use super::{Grouping, Groups, View, overlap};
use crate::types::{DType, Operand, Options, Result, Tensor, invalid};

const OUTPUT_TYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];
const TMA_ALIGNMENT: i64 = 16;
const TMA_STRIDE_LIMIT: i64 = 1 << 40;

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
    /// Settings for this call.
    pub options: Options<'a>,
}

impl Gemm<'_> {
    /// D = A·Bᵀ with default options.
    pub fn new(a: Operand, b: Operand, d: Tensor) -> Self {
        Self { a, b, d, c: None, bias: None, options: Options::default() }
    }
}

/// Why the tuned kernels cannot take a problem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Obstacle {
    NoK,
    ScaleBlocks,
    Transposed(char),
    Base(char),
    Stride(char),
}

impl fmt::Display for Obstacle {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::NoK => write!(f, "K is 0, so there is nothing to multiply"),
            Self::ScaleBlocks => write!(f, "the tuned kernels take 1x128 scales on a and 128x128 scales on b"),
            Self::Transposed(name) => write!(f, "{name} is not contiguous along K, as TMA needs"),
            Self::Base(name) => write!(f, "the address of {name} is not a multiple of 16, as TMA needs"),
            Self::Stride(name) => {
                write!(f, "a row or batch stride of {name} is not a positive multiple of 16 bytes, as TMA needs")
            }
        }
    }
}

/// Everything about a product that a plan depends on. It holds no pointers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct GemmShape {
    pub batches: u32,
    pub m: u32,
    pub n: u32,
    pub k: u32,
    pub output: DType,
    /// The output is 16-bit, TMA can address it, and nothing is added to it.
    pub plain_output: bool,
    pub obstacle: Option<Obstacle>,
    /// With groups, `m` is only the capacity.
    pub grouping: Option<Grouping>,
}

impl GemmShape {
    pub fn k_blocks(&self) -> u32 {
        self.k.div_ceil(BLOCK_K)
    }

    pub fn is_empty(&self) -> bool {
        self.matrices() == 0 || self.m == 0 || self.n == 0
    }

    /// The separate products: batches, or groups.
    pub fn matrices(&self) -> u32 {
        self.grouping.map_or(self.batches, |grouping| grouping.groups)
    }

    /// The rows of one of them.
    pub fn typical_rows(&self) -> u32 {
        self.grouping.map_or(self.m, |grouping| grouping.expected_rows)
    }

    /// The tiles of this height that those rows take. Groups are taken to lie within 30% of what is expected.
    pub fn row_tiles(&self, height: u32) -> f64 {
        let tiles =
            |share: f64| ((share * f64::from(self.typical_rows())).min(self.m.into()) / f64::from(height)).ceil();
        if self.grouping.is_none() {
            tiles(1.0)
        } else {
            [0.75, 0.85, 0.95, 1.05, 1.15, 1.25].map(tiles).iter().sum::<f64>() / 6.0
        }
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
    pub groups: Option<Groups>,
    pub shape: GemmShape,
}

impl GemmProblem {
    /// Needs no pointers: a null one counts as aligned.
    pub fn new(args: &Gemm) -> Result<Self> {
        let problem = Self::with_any_batches_in_b(args)?;
        problem.b.data.check_batches(problem.d.extents[0]).map(|()| problem)
    }

    pub(super) fn with_any_batches_in_b(args: &Gemm) -> Result<Self> {
        let (a, b) = (ScaledView::new(&operand::A, &args.a)?, ScaledView::new(&operand::B, &args.b)?);
        let d = View::matrices("d", &args.d, &OUTPUT_TYPES)?;
        let c = args.c.as_ref().map(|c| View::matrices("c", c, &OUTPUT_TYPES)).transpose()?;
        let bias = args.bias.as_ref().map(|bias| View::vectors("bias", bias, &OUTPUT_TYPES)).transpose()?;

        let ([_, m, k], [_, n, b_k], batches) = (a.data.extents, b.data.extents, d.extents[0]);
        if b_k != k {
            let (a, b) = (args.a.data.shape(), args.b.data.shape());
            return Err(invalid!("a.data has shape {a:?} and b.data {b:?}, but their last axes must be the same K"));
        }
        for (name, tensor) in [("d", Some(&args.d)), ("c", args.c.as_ref())] {
            if let Some(shape) = tensor.map(Tensor::shape).filter(|shape| !shape.ends_with(&[m, n])) {
                return Err(invalid!("{name} has shape {shape:?}, but M = {m} and N = {n} need [{m}, {n}]"));
            }
        }
        if let Some(shape) = args.bias.as_ref().map(Tensor::shape).filter(|shape| !shape.ends_with(&[n])) {
            return Err(invalid!("bias has shape {shape:?}, but N = {n} needs [{n}]"));
        }
        [Some(&a.data), c.as_ref(), bias.as_ref()]
            .into_iter()
            .flatten()
            .try_for_each(|view| view.check_batches(batches))?;
        if !d.is_empty() {
            overlap::check_distinct_elements(&d)?;
        }

        let plain_output =
            d.dtype.bytes() == 2 && c.is_none() && bias.is_none() && n % 8 == 0 && tma_obstacle('d', &d).is_none();
        let [batches, m, n, k] = [batches, m, n, k].map(|extent| extent as u32);
        let shape = GemmShape {
            batches,
            m,
            n,
            k,
            output: d.dtype,
            plain_output,
            obstacle: obstacle(args, &a, &b),
            grouping: None,
        };
        Ok(Self { a, b, d, c, bias, groups: None, shape })
    }

    /// The views that the call reads or writes.
    pub fn touched(&self) -> impl Iterator<Item = &View> {
        let always = [&self.d, &self.a.data, &self.a.scales, &self.b.data, &self.b.scales];
        let optional = self.c.iter().chain(&self.bias).chain(self.groups.as_ref().map(|groups| &groups.layout));
        always.into_iter().chain(optional).filter(|view| !view.is_empty() && !self.shape.is_empty())
    }

    /// The checks that a query leaves out.
    pub fn check_addresses(&self) -> Result<()> {
        self.touched().try_for_each(View::check_not_null)?;
        let d = &self.d;
        let is_d = |view: &View| {
            (view.address, view.dtype, view.extents, view.strides) == (d.address, d.dtype, d.extents, d.strides)
        };
        let mut inputs = self.touched().skip(1).filter(|view| !(view.name == "c" && is_d(view)));
        inputs.try_for_each(|input| overlap::check_apart(d, input))
    }

    /// Whether the epilogue may move four neighbouring columns at once.
    pub fn has_vector_epilogue(&self) -> bool {
        let mut views = std::iter::once(&self.d).chain(&self.c).chain(&self.bias);
        self.shape.n.is_multiple_of(4)
            && views.all(|view| view.rows_are_contiguous() && view.rows_are_aligned(4 * view.dtype.bytes()))
    }
}

fn obstacle(args: &Gemm, a: &ScaledView, b: &ScaledView) -> Option<Obstacle> {
    if a.data.extents[2] == 0 {
        return Some(Obstacle::NoK);
    }
    if (a.block_rows, b.block_rows) != (1, 128) {
        return Some(Obstacle::ScaleBlocks);
    }
    // One row has no use for its stride, but the general kernel rounds differently, so it must go where two would.
    let stated_stride = args.a.data.strides[args.a.data.rank - 2];
    let suits_tma = stated_stride >= 0 && (stated_stride < a.data.extents[2] || stated_stride % TMA_ALIGNMENT == 0);
    let follows_larger_m = args.options.batch_invariant && !suits_tma;
    tma_obstacle('a', &a.data)
        .or(follows_larger_m.then_some(Obstacle::Stride('a')))
        .or_else(|| tma_obstacle('b', &b.data))
}

fn tma_obstacle(name: char, view: &View) -> Option<Obstacle> {
    let [batch_stride, row_stride, _] = view.strides;
    let steps_forward = (0..TMA_STRIDE_LIMIT).contains(&batch_stride)
        && (view.extents[1] <= 1 || (1..TMA_STRIDE_LIMIT).contains(&row_stride));
    if !view.rows_are_contiguous() {
        Some(Obstacle::Transposed(name))
    } else if view.address as i64 % TMA_ALIGNMENT != 0 {
        Some(Obstacle::Base(name))
    } else if !steps_forward || !view.rows_are_aligned(TMA_ALIGNMENT) {
        Some(Obstacle::Stride(name))
    } else {
        None
    }
}
