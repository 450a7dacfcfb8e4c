//! What happens to a product's sums, and where they go. kernels/epilogue/epilogue.cuh and src/cpu/product.rs apply it.

use super::gaps::Gaps;
use super::view::{View, param};
use crate::spec::params::product as params;
use crate::spec::params::view::Divisor;
use crate::types::{DType, Result, invalid, unsupported};

/// Those that one counter of a signal stands for.
pub(crate) const SIGNAL_ROWS: u32 = 64;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Epilogue {
    pub d: View,
    pub alpha: f32,
    pub c: Option<View>,
    pub bias: Option<View>,
    pub gaps: Option<Gaps>,
    pub signal: Option<View>,
    pub rounds_stochastically: bool,
    /// Only for a GPU's kernels, which leave the scales of whole rows of weights until the end.
    pub column_scales: Option<View>,
}

/// What a plan needs to know of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Output {
    pub dtype: DType,
    /// TMA can address it, what is added can be read in pairs, and it is rounded to the nearest.
    pub suits_tma: bool,
    /// The sums are converted as they are.
    pub is_identity: bool,
    /// It has addends and nothing else, so one share of a split K can take them.
    pub only_adds: bool,
    /// It only adds a 16-bit C that TMA could address.
    pub adds_plain_c: bool,
    pub signals: bool,
    /// Gaps start at multiples of this many columns; 0 if there are none.
    pub gap_step: u32,
}

impl Epilogue {
    /// It only converts.
    pub fn to(d: View) -> Self {
        Self {
            d,
            alpha: 1.0,
            c: None,
            bias: None,
            gaps: None,
            signal: None,
            rounds_stochastically: false,
            column_scales: None,
        }
    }

    /// A C struct of zeros must keep its meaning, so there an alpha of 0 needs the flag.
    pub fn with_settings(self, alpha: f32, has_alpha: bool, rounds_stochastically: bool) -> Result<Self> {
        if !alpha.is_finite() {
            return Err(invalid!("alpha is {alpha}, but must be a finite FP32 number"));
        }
        if rounds_stochastically && self.d.dtype != DType::BF16 {
            return Err(unsupported!("stochastic_rounding is set, but d has type {}, and not BF16", self.d.dtype));
        }
        Ok(Self { alpha: if has_alpha || alpha != 0.0 { alpha } else { self.alpha }, rounds_stochastically, ..self })
    }

    fn has_addends(&self) -> bool {
        self.c.is_some() || self.bias.is_some()
    }

    /// Whether it does more to a sum than add to it. Every field is named, so that a new one cannot be forgotten.
    fn transforms(&self) -> bool {
        let Self { alpha, column_scales, rounds_stochastically, d: _, c: _, bias: _, gaps: _, signal: _ } = *self;
        alpha != 1.0 || column_scales.is_some() || rounds_stochastically
    }

    fn is_identity(&self) -> bool {
        !self.has_addends() && !self.transforms()
    }

    pub fn adds_to_d(&self) -> bool {
        self.c.is_some_and(|c| c.is_same_as(&self.d))
    }

    /// Whether it may move four neighbouring columns, of the product's `n`, at once.
    pub fn has_quads(&self, n: u32) -> bool {
        n.is_multiple_of(4)
            && [Some(self.d), self.c, self.bias, self.column_scales].iter().flatten().all(View::has_aligned_quads)
    }

    pub fn output(&self, n: u32) -> Output {
        let has_whole_rows = i64::from(n) * self.d.dtype.bytes() % 16 == 0;
        let reads_nothing = !self.has_addends() && self.column_scales.is_none();
        let can_add = reads_nothing || (self.has_quads(n) && (self.c.is_none() || self.gaps.is_none()));
        let only_adds = self.has_addends() && !self.transforms();
        let is_plain = |c: View| c.dtype.bytes() == 2 && c.tma_misfit().is_none();
        Output {
            dtype: self.d.dtype,
            suits_tma: has_whole_rows && can_add && !self.rounds_stochastically && self.d.tma_misfit().is_none(),
            is_identity: self.is_identity(),
            only_adds,
            adds_plain_c: only_adds && self.bias.is_none() && self.gaps.is_none() && self.c.is_some_and(is_plain),
            signals: self.signal.is_some(),
            gap_step: self.gaps.map_or(0, Gaps::step),
        }
    }

    /// For stores by quads, or plain ones.
    pub fn param(&self, n: u32) -> params::Epilogue {
        let gaps =
            |gaps: Gaps| params::Gaps { width: gaps.0.gap, right: gaps.0.right, period: Divisor::new(gaps.period()) };
        params::Epilogue {
            plain: self.output(n).is_plain().into(),
            is_identity: self.is_identity().into(),
            alpha: self.alpha,
            rounds_stochastically: self.rounds_stochastically.into(),
            d: param(self.d),
            c: param(self.c),
            bias: param(self.bias),
            column_scales: param(self.column_scales),
            vector: self.has_quads(n).into(),
            batch_mask: if self.d.strides[0] == 0 { 0 } else { u32::MAX },
            gaps: self.gaps.map(gaps).unwrap_or_default(),
            signal: self.signal.map_or(0, |signal| signal.address),
            ..Default::default()
        }
    }
}

impl Output {
    /// Fragments can go straight to memory.
    pub fn is_plain(&self) -> bool {
        self.suits_tma && self.dtype.bytes() == 2 && self.is_identity && self.gap_step == 0
    }
}
