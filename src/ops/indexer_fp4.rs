//! The quick way to many MXFP4 logits on Hopper, whose FP8 tensor cores have twice the rate of the 16-bit ones.

use super::steps::Steps;
use crate::spec::params::indexer::FOLD_FLAGS;
use crate::steps::Work;
use crate::steps::indexer::{FoldFp4, Logits};
use crate::steps::view::View;
use crate::types::{DType, Path, Result};

/// Of all the queries. With fewer, folding the keys takes as long as it saves.
const LEAST_HEADS: i64 = 512;

impl Steps<'_> {
    /// Queries and keys are folded to E4M3 for the tuned kernel. The exact one then runs only if a fold has lost bits.
    pub(super) fn unpaged_logits(&mut self, exact: Logits) -> Result<()> {
        let ([_, rows, heads], keys, size) = (exact.queries.extents, exact.keys.extents[1], exact.head_size());
        let is_worth_it = self.planner.is_some_and(|planner| planner.gpu.path == Some(Path::Hopper))
            && exact.keys.dtype == DType::E2M1
            && exact.lists.is_none()
            && !(self.options.batch_invariant || exact.logits.is_empty() || keys == 0)
            && rows * heads >= LEAST_HEADS;
        let Some(query_scales) = exact.query_scales.filter(|_| is_worth_it) else {
            return self.push(Work::Logits(exact));
        };

        let mut scratch = self.scratch;
        let folded = Logits {
            queries: View::heads(
                "workspace",
                &scratch.tensor(DType::E4M3, &[rows, heads, size.into()]),
                &[DType::E4M3],
            )?,
            query_scales: None,
            keys: scratch.matrix(DType::E4M3, keys, size.into())?,
            key_scales: scratch.matrix(DType::F32, 1, keys)?,
            weights: scratch.matrix(DType::F32, rows, heads)?,
            ..exact
        };
        let flags = scratch.matrix(DType::I32, 2, FOLD_FLAGS.into())?;
        if !self.has_room_for(&scratch) {
            return self.push(Work::Logits(exact));
        }
        self.scratch = scratch;
        self.overlap_launches();
        let fold = |[codes, scales, folded, products]: [View; 4], factors, number| {
            Work::FoldFp4(FoldFp4 {
                codes,
                scales,
                factors,
                folded,
                products,
                flags: flags.address_of(0, number, 0),
                head_size: size,
            })
        };
        self.beforehand(|steps| {
            steps.push(fold(
                [exact.keys, exact.key_scales.transposed(), folded.keys, folded.key_scales.transposed()],
                None,
                0,
            ))?;
            steps.push(fold([exact.queries, query_scales, folded.queries, folded.weights], Some(exact.weights), 1))
        })?;
        self.push(Work::Logits(folded))?;
        self.push(Work::Logits(Logits { only_if: Some(flags), ..exact }))
    }
}
