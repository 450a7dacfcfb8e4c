//! What the validation of all products has in common.

use super::checks::check_rank;
use crate::steps::epilogue::Epilogue;
use crate::steps::gaps::Gaps;
use crate::steps::operand::{self, ScaledView};
use crate::steps::product::Product;
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{HeadSplit, Operand, Options, Result, Tensor, invalid};

pub(super) struct Tensors {
    pub a: Operand,
    pub b: Operand,
    pub d: Tensor,
    pub c: Option<Tensor>,
    pub bias: Option<Tensor>,
    pub heads: Option<HeadSplit>,
}

impl Tensors {
    pub fn new(a: Operand, b: Operand, d: Tensor) -> Self {
        Self { a, b, d, c: None, bias: None, heads: None }
    }

    /// Those of A, B and D.
    pub fn with_ranks(self, ranks: [usize; 3]) -> Result<Self> {
        let tensors = [("a.data", &self.a.data), ("b.data", &self.b.data), ("d", &self.d)];
        tensors.into_iter().zip(ranks).try_for_each(|((name, tensor), rank)| check_rank(name, tensor, rank))?;
        Ok(self)
    }

    /// The caller checks the operands' batches.
    pub fn product(&self, options: &Options, has_k_groups: bool) -> Result<Product> {
        let a = ScaledView::new(&operand::A, &self.a, has_k_groups)?;
        let b = ScaledView::new(&operand::B, &self.b, has_k_groups)?;
        let format = operand::common_format(&a, &b)?;
        let d = View::matrices("d", &self.d, FLOAT_TYPES)?;
        let c = self.c.as_ref().map(|c| View::matrices("c", c, FLOAT_TYPES)).transpose()?;
        let bias = self.bias.as_ref().map(|bias| View::vectors("bias", bias, FLOAT_TYPES)).transpose()?;

        let ([_, m, k], [_, n, _], batches) = (a.data.extents, b.data.extents, d.extents[0]);
        if b.k() != k {
            let (a, b) = (self.a.shape(), self.b.shape());
            return Err(invalid!("a.data has shape {a:?} and b.data {b:?}, but their last axes must be the same K"));
        }
        let gaps = self.heads.map(|heads| Gaps::new(heads, n)).transpose()?.flatten();
        let width = gaps.map_or(n, |gaps| gaps.width_of(n));
        for (name, tensor) in [("d", Some(&self.d)), ("c", self.c.as_ref())] {
            if let Some(shape) = tensor.map(Tensor::shape).filter(|shape| !shape.ends_with(&[m, width])) {
                let with_gaps = if gaps.is_some() { " with the heads' gaps" } else { "" };
                return Err(invalid!(
                    "{name} has shape {shape:?}, but M = {m} and N = {n} need [{m}, {width}]{with_gaps}"
                ));
            }
        }
        if let Some(shape) = self.bias.as_ref().map(Tensor::shape).filter(|shape| !shape.ends_with(&[n])) {
            return Err(invalid!("bias has shape {shape:?}, but N = {n} needs [{n}]"));
        }
        c.iter().chain(&bias).try_for_each(|view| view.check_batches(batches))?;
        let product = Product::dense(a, b, format, Epilogue { c, bias, gaps, ..Epilogue::to(d) });
        Ok(Product { follows_larger_m: !has_k_groups && follows_larger_m(&self.a.data, options), ..product })
    }
}

/// One row has no use for its stride, but the portable kernel rounds differently, so it must go where two would.
pub(super) fn follows_larger_m(a: &Tensor, options: &Options) -> bool {
    let ([row_stride, k_stride], k) = ([a.strides[a.rank - 2], a.strides[a.rank - 1]], a.shape[a.rank - 1]);
    let is_aligned = row_stride % (16 / a.dtype.bytes()) == 0;
    options.batch_invariant
        && a.shape[a.rank - 2] == 1
        && k_stride == 1
        && (row_stride < 0 || (row_stride >= k && !is_aligned))
}
