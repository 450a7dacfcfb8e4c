//! A linear layer in which each of a token's choices meets its own expert's weights.

use super::checks::{biases, check_group_count, check_rank, check_shape};
use super::dense::Linear;
use super::gate_up::Experts;
use super::moe_stages::{MoeRoute, choices};
use super::steps::Steps;
use crate::steps::Work;
use crate::steps::cast::Cast;
use crate::steps::epilogue::Epilogue;
use crate::steps::moe::{Combine, Gather, Route};
use crate::steps::operand::{self, ScaledView, common_format};
use crate::steps::product::Product;
use crate::steps::view::{FLOAT_TYPES, INDEX_TYPES, View};
use crate::types::{DType, Operand, Result, Tensor, invalid, unsupported};

impl Linear<'_> {
    /// The choices are sorted into rows by expert, multiplied as groups, and put back in their order.
    pub(super) fn lower_by_ids(&self, ids: Tensor, steps: &mut Steps) -> Result<()> {
        check_rank("b.data", &self.b.data, 3)?;
        let (weights, [_, tokens, top_k]) = (ScaledView::new(&operand::B, &self.b, false)?, choices(&ids)?.extents);
        let ([count, n, _], rows) = (weights.data.extents, tokens * top_k);
        check_group_count("b.data", count)?;
        check_shape("d", &self.d, &[tokens, top_k, n], "[T, top_k, N]")?;
        View::matrices("d", &self.d, FLOAT_TYPES)?;
        let d = merged(self.d).ok_or_else(|| {
            unsupported!("d has strides {:?}, but with ids the first must be top_k times the second", self.d.strides())
        })?;
        if self.c.is_some() {
            return Err(unsupported!("c is given, but a linear layer with ids takes none"));
        }
        let is_by_choice = self.a.rank == 3 && self.a.shape[1] != 1;
        let shapes: [&[i64]; 3] = [&[tokens, weights.k()], &[tokens, 1, weights.k()], &[tokens, top_k, weights.k()]];
        if !shapes.contains(&self.a.shape()) {
            let [by_token, _, by_choice] = shapes;
            return Err(invalid!(
                "a has shape {:?}, but with ids it must be [T, K] or [T, top_k, K], here {by_token:?} or {by_choice:?}",
                self.a.shape()
            ));
        }
        let (from, cast) = self.merged_tokens(&weights, steps)?;

        let scratch = &mut steps.scratch;
        let [offsets, sources, list] = [count + 1, rows, rows].map(|length| scratch.tensor(DType::I32, &[length]));
        let places = reshaped(list, ids.shape(), &[ids.shape[1], 1]);
        let route = Route { sources_are_choices: is_by_choice, ..MoeRoute::new(ids, offsets, sources, places).step()? };
        let (gather, results) = (Gather::new(route.sources, from, scratch)?, scratch.matrix(DType::F32, rows, n)?);
        let epilogue = Epilogue { bias: biases("bias", self.bias, &weights)?, ..Epilogue::to(results) };
        let (epilogue, experts) =
            (epilogue.with_settings(self.alpha, self.has_alpha, false)?, Experts::new(route.offsets, rows as f64));
        let product = Product::dense(gather.to, weights, common_format(&from, &weights)?, epilogue);
        let places = View::matrices("workspace", &reshaped(list, &[rows, 1], &[1, 1]), INDEX_TYPES)?;
        let combine = Combine::new(results, places, View::matrices("d", &d, FLOAT_TYPES)?);
        if combine.output.is_empty() {
            return Ok(());
        }
        cast.map_or(Ok(()), |cast| steps.push(Work::Cast(Cast { precedes_product: false, ..cast })))?;
        steps.push(Work::Route(route))?;
        steps.push(Work::Gather(gather))?;
        steps.push(Work::Product(Product { rows: Some((experts.groups, experts.spread)), ..product }))?;
        steps.push(Work::Combine(combine))
    }

    /// As one matrix that the weights meet, with any cast that makes it.
    fn merged_tokens(&self, weights: &ScaledView, steps: &mut Steps) -> Result<(ScaledView, Option<Cast>)> {
        let values = View::matrices("a", &self.a, FLOAT_TYPES)?;
        let quantizer = self.quantizer();
        let Some(matrix) = merged(self.a) else {
            // They are cast as they lie, into rows that do merge.
            let room =
                quantizer.claim(&[values.extents[0] * values.extents[1], weights.k()], weights, &mut steps.scratch)?;
            let split = |tensor| split(tensor, values.extents[0], values.extents[1]);
            let output = Operand { data: split(room.data), scales: room.scales.map(split), ..room };
            let cast = quantizer.cast("a", self.a, output, weights)?;
            return Ok((ScaledView::new(&operand::A, &room, false)?, Some(cast)));
        };
        let (operand, cast) = quantizer.tokens("a", matrix, weights, &mut steps.scratch)?;
        Ok((ScaledView::new(&operand::A, &operand, false)?, cast))
    }
}

fn reshaped(tensor: Tensor, shape: &[i64], strides: &[i64]) -> Tensor {
    let mut result = Tensor { rank: shape.len(), shape: [0; 4], strides: [0; 4], ..tensor };
    result.shape[..shape.len()].copy_from_slice(shape);
    result.strides[..shape.len()].copy_from_slice(strides);
    result
}

/// A stack of matrices as one, if its rows lie evenly.
fn merged(tensor: Tensor) -> Option<Tensor> {
    let (&[outer, inner, columns], &[outer_stride, inner_stride, column_stride]) = (tensor.shape(), tensor.strides())
    else {
        return Some(tensor);
    };
    let is_even = outer <= 1 || inner <= 1 || columns == 0 || inner_stride.checked_mul(inner) == Some(outer_stride);
    let row_stride = if inner == 1 { outer_stride } else { inner_stride };
    is_even.then(|| reshaped(tensor, &[outer * inner, columns], &[row_stride, column_stride]))
}

fn split(matrix: Tensor, outer: i64, inner: i64) -> Tensor {
    let [row_stride, column_stride, ..] = matrix.strides;
    reshaped(matrix, &[outer, inner, matrix.shape[1]], &[inner * row_stride, row_stride, column_stride])
}
