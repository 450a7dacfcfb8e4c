//! Output in which each head has columns that the product skips.

use crate::types::{HeadSplit, Result, invalid, unsupported};

/// So that no fragment of the output straddles a gap.
pub(crate) const GRAIN: u32 = 8;

/// A split that fits its product, and has a gap.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gaps(pub HeadSplit);

impl Gaps {
    pub fn new(heads: HeadSplit, n: i64) -> Result<Option<Self>> {
        let (HeadSplit { left, gap, right }, period) = (heads, i64::from(heads.left) + i64::from(heads.right));
        if period == 0 || n % period != 0 {
            return Err(invalid!(
                "the heads have {left} + {right} columns, but N = {n} must be a whole number of heads"
            ));
        }
        if (left | gap | right) % GRAIN != 0 {
            return Err(unsupported!(
                "the heads are split ({left}, {gap}, {right}), but each must be a multiple of {GRAIN}"
            ));
        }
        Ok((gap > 0 && n > 0).then_some(Self(heads)))
    }

    pub fn period(self) -> u32 {
        self.0.left + self.0.right
    }

    pub fn width_of(self, n: i64) -> i64 {
        n + n / i64::from(self.period()) * i64::from(self.0.gap)
    }

    /// Where a column of the product goes.
    pub fn place(self, column: usize) -> usize {
        column + (column + self.0.right as usize) / self.period() as usize * self.0.gap as usize
    }

    /// The greatest common divisor of the columns at which gaps start.
    pub fn step(self) -> u32 {
        let (mut first, mut second) = (self.0.left, self.0.right);
        while second != 0 {
            (first, second) = (second, first % second);
        }
        first
    }
}
