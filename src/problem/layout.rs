//! What the tensors' addresses and strides allow the kernels to do.

use super::grouped::GroupKind;
use super::shape::{Fusion, Obstacle, Output, Runs};
use super::{Gaps, GemmProblem, View};
use crate::catalog::format::{Format, ROWS_128};
use crate::types::Tensor;

const TMA_ALIGNMENT: i64 = 16;
const MOST_TILE_ROWS: i64 = 256;
const TMA_STRIDE_LIMIT: i64 = 1 << 40;

impl GemmProblem {
    /// Brings the shape up to date with the views.
    pub(super) fn note_layouts(&mut self) {
        let (is_16_bit, has_k_groups) = (self.shape.format == Format::SixteenBit, self.k_groups().is_some());
        let operands = [('a', &self.a.data), ('b', &self.b.data)];
        let transposed = operands.map(|(_, view)| is_16_bit && (has_k_groups || !view.rows_are_contiguous()));
        let of_operand = |((name, view), is_transposed): ((char, &View), bool)| {
            // A sum over batches walks through TMA's, of which a repeated matrix has only one.
            if matches!(self.shape.runs, Some(Runs::Summed { .. })) && view.extents[0] > 1 && view.strides[0] == 0 {
                return Some(Obstacle::Stride(name));
            }
            if !is_transposed {
                return tma_obstacle(name, view)
                    .or((name == 'a' && self.follows_larger_m).then_some(Obstacle::Stride(name)));
            }
            match tma_obstacle(name, &view.transposed()) {
                Some(Obstacle::NotContiguous(_)) if has_k_groups => Some(Obstacle::NotTransposed(name)),
                None if name == 'a' && !self.groups_start_aligned() => Some(Obstacle::UnalignedGroups),
                other => other,
            }
        };
        // GGUF's rows may start anywhere.
        let aligned = operands.into_iter().zip(transposed).filter(|((_, view), _)| view.gguf_blocks().is_none());
        self.shape.misalignment = aligned.filter(|_| self.shape.k > 0).find_map(of_operand);
        self.shape.obstacle = if self.shape.k == 0 {
            Some(Obstacle::NoK)
        } else if self.a.block_rows != 1 {
            Some(Obstacle::ScaleBlocks)
        } else {
            self.shape.misalignment
        };
        self.shape.transposed = transposed;
        self.shape.mixed_obstacle = self.mixed_obstacle();
        if self.b.is_fp4() {
            self.shape.obstacle = self.shape.obstacle.or(self.shape.mixed_obstacle);
        }
        self.shape.b_is_fresh |= self.shape.runs.is_some() || self.shape.format == ROWS_128;
        self.shape.output = self.output();
    }

    fn mixed_obstacle(&self) -> Option<Obstacle> {
        let tokens =
            if matches!(self.shape.fusion, Fusion::Gating { .. }) { self.a.data.extents[1] } else { MOST_TILE_ROWS };
        let is_near = |view: &View, rows: i64| {
            let span = View { extents: [1, rows.min(view.extents[1]), view.extents[2]], ..*view }.span();
            span.end - span.start < 1 << 31
        };
        let folded_scales = self.b.scales.filter(|_| self.b.is_fp4());
        if self.shape.transposed[0] {
            Some(Obstacle::NotContiguous('a'))
        } else if self.a.k() * self.a.data.dtype.bytes() % TMA_ALIGNMENT != 0 {
            Some(Obstacle::OddK)
        } else if !self.a.views().all(|view| is_near(view, tokens))
            || folded_scales.is_some_and(|scales| !is_near(&scales, i64::MAX))
        {
            Some(Obstacle::FarRows)
        } else {
            self.signal.map(|_| Obstacle::Signals)
        }
    }

    /// A transposed tile of A starts at its group's first row, which is then TMA's innermost coordinate.
    fn groups_start_aligned(&self) -> bool {
        self.m_groups().is_none_or(|groups| {
            groups.kind == GroupKind::Counts || (groups.kind == GroupKind::Ends && groups.alignment.is_multiple_of(8))
        })
    }

    fn output(&self) -> Output {
        let has_addends = self.c.is_some() || self.bias.is_some();
        let has_whole_rows = i64::from(self.shape.n) * self.d.dtype.bytes() % TMA_ALIGNMENT == 0;
        let can_add = !has_addends || (self.has_vector_epilogue() && (self.c.is_none() || self.gaps.is_none()));
        Output {
            dtype: self.d.dtype,
            suits_tma: has_whole_rows && can_add && tma_obstacle('d', &self.d).is_none(),
            has_addends,
            signals: self.signal.is_some(),
            gap_step: self.gaps.map_or(0, Gaps::step),
        }
    }

    /// Whether the epilogue may move four neighbouring columns at once.
    pub fn has_vector_epilogue(&self) -> bool {
        self.shape.n.is_multiple_of(4)
            && std::iter::once(&self.d).chain(&self.c).chain(&self.bias).all(View::has_aligned_quads)
    }
}

/// One row has no use for its stride, but the portable kernel rounds differently, so it must go where two would.
pub(super) fn stated_stride_bars_tma(a: &Tensor) -> bool {
    let ([row_stride, k_stride], k) = ([a.strides[a.rank - 2], a.strides[a.rank - 1]], a.shape[a.rank - 1]);
    let is_aligned = row_stride % (TMA_ALIGNMENT / a.dtype.bytes()) == 0;
    a.shape[a.rank - 2] == 1 && k_stride == 1 && (row_stride < 0 || (row_stride >= k && !is_aligned))
}

pub(super) fn tma_obstacle(name: char, view: &View) -> Option<Obstacle> {
    let [batch_stride, row_stride, _] = view.strides;
    let steps_forward = (0..TMA_STRIDE_LIMIT).contains(&batch_stride)
        && (view.extents[1] <= 1 || (1..TMA_STRIDE_LIMIT).contains(&row_stride));
    if !view.rows_are_contiguous() {
        Some(Obstacle::NotContiguous(name))
    } else if view.address as i64 % TMA_ALIGNMENT != 0 {
        Some(Obstacle::Base(name))
    } else if !steps_forward || !view.rows_are_aligned(TMA_ALIGNMENT) {
        Some(Obstacle::Stride(name))
    } else {
        None
    }
}
