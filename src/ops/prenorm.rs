//! The thin product that comes before a hyper-connection's norm.

use super::checks::check_shape;
use super::declare::operation;
use super::steps::{Operation, Steps};
use crate::steps::Work;
use crate::steps::prenorm::Prenorm;
use crate::steps::view::View;
use crate::types::{DType, Result, Tensor, invalid};

operation! {
    /// D = A * B^T with B rounded to TF32, and the sum of squares of each row of A: the step before a hyper-
    /// connection's norm. With an axis of S splits, each gets the sums over its own run of K, for the caller to add.
    /// Runs are whole blocks of 64, and the first ceil(K / 64) % S are one block longer.
    PrenormGemm, first_size = 392 {
        /// `[M, K]`, FG_BF16.
        pub a: Tensor,
        /// `[N, K]`, FG_F32. A is read once for each 32 rows of it.
        pub b: Tensor,
        /// An output: `[M, N]` or `[S, M, N]`, FG_F32.
        pub d: Tensor => Output,
        /// An output: `[M]` or `[S, M]`, FG_F32.
        pub square_sums: Tensor => Output,
    }
}

impl Operation for PrenormGemm<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let (a, b) = (View::matrices("a", &self.a, &[DType::BF16])?, View::matrices("b", &self.b, &[DType::F32])?);
        let d = View::matrices("d", &self.d, &[DType::F32])?;
        let squares = View::vectors("square_sums", &self.square_sums, &[DType::F32])?;
        let ([_, m, k], n, splits) = (a.extents, b.extents[1], &self.d.shape()[..self.d.rank - 2]);
        if splits == [0] {
            return Err(invalid!("d has shape {:?}, but needs at least one split", self.d.shape()));
        }
        check_shape("a", &self.a, &[m, k], "[M, K]")?;
        check_shape("b", &self.b, &[n, k], "[N, K]")?;
        check_shape("d", &self.d, &[splits, &[m, n]].concat(), "[splits, M, N]")?;
        check_shape("square_sums", &self.square_sums, &[splits, &[m]].concat(), "[splits, M]")?;
        steps.push(Work::Prenorm(Prenorm { a, b, d, squares }))
    }
}
