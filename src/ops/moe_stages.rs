//! The stages of a mixture-of-experts layer that only move rows.

use super::checks::{by_rows, check_shape, matrix, offsets, shaped, vector};
use super::declare::operation;
use super::steps::{Operation, Steps};
use crate::steps::Work;
use crate::steps::moe::{Combine, Gather, Route};
use crate::steps::operand::{Side, tensor_names};
use crate::steps::view::{FLOAT_TYPES, INDEX_TYPES, View};
use crate::types::{DType, Indices, Operand, Result, Tensor, invalid, unsupported};

const MAX_ROWS: i64 = 1 << 30;

operation! {
    /// Sorts the tokens' choices into rows by expert, with no padding. Within an expert they keep their order.
    MoeRoute, first_size = 632 {
        /// `[T, top_k]`, FG_I32 or FG_I64. A choice that is no expert here, such as -1, is skipped.
        pub ids: Indices,
        /// Optional, FG_I32 or FG_I64: for each id, the expert here or any other value. Ids past its end are
        /// skipped.
        pub expert_map: Option<Indices> = None,
        /// Optional: `[T, top_k]`, only to be sorted into row_weights.
        pub weights: Option<Tensor> = None,
        /// An output, `[E + 1]` of FG_I32 or FG_I64: where each expert's rows start, and the last one's end.
        pub offsets: Indices => Output,
        /// An output, `[T * top_k]` of FG_I32 or FG_I64: each row's token, or -1.
        pub sources: Indices => Output,
        /// An output, `[T, top_k]` of FG_I32 or FG_I64: each choice's row, or -1.
        pub places: Indices => Output,
        /// An output that comes with weights, `[T * top_k]`: each row's weight, or 0.
        pub row_weights: Option<Tensor> = None => Output,
    }
}

operation! {
    /// Writes each token's weighted sum of its rows, added in FP32 in the order of its choices.
    MoeCombine, first_size = 392 {
        /// `[R, H]`.
        pub rows: Tensor,
        /// `[T, top_k]`, FG_I32 or FG_I64: each choice's row. One that does not exist is skipped.
        pub places: Indices,
        /// Optional, `[T, top_k]`; all 1 if absent.
        pub weights: Option<Tensor> = None,
        /// The output: `[T, H]`.
        pub output: Tensor => Output,
    }
}

impl Operation for MoeRoute<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        steps.push(Work::Route(self.step()?))
    }
}

impl MoeRoute<'_> {
    pub(super) fn step(&self) -> Result<Route> {
        let ids = choices(&self.ids)?;
        let offsets = offsets(&self.offsets)?;
        if self.weights.is_some() != self.row_weights.is_some() {
            return Err(invalid!("only one of weights and row_weights is given, but they come together"));
        }
        let (choices, rows) = (self.ids.shape(), [ids.extents[1] * ids.extents[2]]);
        let by_row = |name, tensor: &Tensor, types: &[DType]| shaped(name, tensor, types, &rows, "[T * top_k]");
        let by_choice = |name, tensor: &Tensor, types: &[DType]| shaped(name, tensor, types, choices, "[T, top_k]");
        Ok(Route {
            ids,
            expert_map: self.expert_map.map(|map| vector("expert_map", &map, INDEX_TYPES)).transpose()?,
            weights: self.weights.map(|weights| by_choice("weights", &weights, FLOAT_TYPES)).transpose()?,
            offsets,
            sources: by_row("sources", &self.sources, INDEX_TYPES)?,
            places: by_choice("places", &self.places, INDEX_TYPES)?,
            row_weights: self.row_weights.map(|weights| by_row("row_weights", &weights, FLOAT_TYPES)).transpose()?,
            sources_are_choices: false,
            in_layer: false,
            segments: None,
            tokens: None,
        })
    }
}

impl Operation for MoeCombine<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        steps.push(Work::Combine(self.step()?))
    }
}

impl MoeCombine<'_> {
    pub(super) fn step(&self) -> Result<Combine> {
        let (rows, places) = (matrix("rows", &self.rows, FLOAT_TYPES)?, matrix("places", &self.places, INDEX_TYPES)?);
        let output = shaped("output", &self.output, FLOAT_TYPES, &[places.extents[1], rows.extents[2]], "[T, H]")?;
        let weights =
            self.weights.map(|weights| shaped("weights", &weights, FLOAT_TYPES, self.places.shape(), "[T, top_k]"));
        Ok(Combine { weights: weights.transpose()?, ..Combine::new(rows, places, output) })
    }
}

pub(super) fn choices(ids: &Tensor) -> Result<View> {
    let view = matrix("ids", ids, INDEX_TYPES)?;
    if view.extents[1] * view.extents[2] > MAX_ROWS {
        return Err(unsupported!("ids has shape {:?}, but the most choices supported are 2^30", ids.shape()));
    }
    Ok(view)
}

operation! {
    /// Copies each row's token, with its scales: the rows of a grouped product, forward or backward.
    MoeGather, first_size = 520 {
        /// `[T, H]`: FG_BF16, FG_F16, or FG_E4M3 with scales for each row.
        pub tokens: Operand,
        /// `[R]`, as fg_moe_route writes it. A token that does not exist gives zeros.
        pub sources: Indices,
        /// The output: `[R, H]` in contiguous rows, of the tokens' type and blocks. Any scales are FG_F32.
        pub rows: Operand => Output,
    }
}

impl Operation for MoeGather<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        const TOKENS: Side = Side { tensors: tensor_names!("tokens"), rows: "T", is_weights: false };
        const ROWS: Side = Side { tensors: tensor_names!("rows"), rows: "R", is_weights: false };
        let (from, to, sources) = (
            by_rows(&TOKENS, &self.tokens)?,
            by_rows(&ROWS, &self.rows)?,
            vector("sources", &self.sources, INDEX_TYPES)?,
        );
        check_shape("rows.data", &self.rows.data, &[sources.extents[2], from.k()], "[R, H]")?;
        let is_alike = (from.data.dtype, from.block_k) == (to.data.dtype, to.block_k);
        let has_gaps = !(to.data.rows_are_contiguous() || to.data.is_empty());
        if !is_alike || has_gaps || (to.scales.is_some() && !to.has_fp32_scales()) {
            return Err(unsupported!(
                "rows must have the type and the blocks of the tokens, contiguous rows, and any scales in F32"
            ));
        }
        steps.push(Work::Gather(Gather { sources, from, to }))
    }
}
