//! The thin product that comes before a hyper-connection's norm.

use super::{Problem, View, overlap};
use crate::types::{DType, Options, Result, Tensor, invalid};

/// K is dealt to the splits in blocks of this many elements.
pub(crate) const SPLIT_BLOCK: usize = 64;

/// The arguments of D = A·Bᵀ in TF32, with the sums of squares of A's rows.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct PrenormGemm<'a> {
    /// `[M, K]`, BF16.
    pub a: Tensor,
    /// `[N, K]`, FP32.
    pub b: Tensor,
    /// `[M, N]`, or `[splits, M, N]` for partial sums over runs of K. FP32.
    pub d: Tensor,
    /// `[M]` or `[splits, M]`, FP32.
    pub square_sums: Tensor,
    /// Settings for this call.
    pub options: Options<'a>,
}

impl PrenormGemm<'_> {
    /// With default options.
    pub fn new(a: Tensor, b: Tensor, d: Tensor, square_sums: Tensor) -> Self {
        Self { a, b, d, square_sums, options: Options::default() }
    }
}

pub(crate) struct PrenormProblem {
    pub a: View,
    pub b: View,
    pub d: View,
    pub squares: View,
}

impl PrenormProblem {
    pub fn new(args: &PrenormGemm) -> Result<Self> {
        let (a, b) = (View::matrices("a", &args.a, &[DType::BF16])?, View::matrices("b", &args.b, &[DType::F32])?);
        let d = View::matrices("d", &args.d, &[DType::F32])?;
        let squares = View::vectors("square_sums", &args.square_sums, &[DType::F32])?;
        let ([_, m, k], n, splits) = (a.extents, b.extents[1], &args.d.shape()[..args.d.rank - 2]);
        if splits == [0] {
            return Err(invalid!("d has shape {:?}, but needs at least one split", args.d.shape()));
        }
        super::check_shape("a", &args.a, &[m, k], "[M, K]")?;
        super::check_shape("b", &args.b, &[n, k], "[N, K]")?;
        super::check_shape("d", &args.d, &[splits, &[m, n]].concat(), "[splits, M, N]")?;
        super::check_shape("square_sums", &args.square_sums, &[splits, &[m]].concat(), "[splits, M]")?;
        [&d, &squares].into_iter().try_for_each(overlap::check_distinct_elements)?;
        Ok(Self { a, b, d, squares })
    }
}

impl Problem for PrenormProblem {
    fn is_empty(&self) -> bool {
        self.squares.is_empty()
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        [&self.d, &self.squares].into_iter()
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        [&self.a, &self.b].into_iter()
    }
}
