//! A gate and up product with its activation: one gated kernel, or else plain products between two other steps.

use super::activation::{TILE_WIDTH, activation};
use super::checks::{by_rows, check_shape, integers, shaped};
use super::declare::operation;
use super::product::follows_larger_m;
use super::steps::{Operation, Steps};
use super::weights::{EXPERTS, GateUpArguments};
use crate::arch::Planner;
use crate::spec::formats::Kind;
use crate::spec::params::groups::GroupKind;
use crate::steps::Work;
use crate::steps::epilogue::Epilogue;
use crate::steps::groups::Groups;
use crate::steps::moe::{Activate, Activation, GateUpWeights, Gather, Unfused};
use crate::steps::operand::{ScaledView, Side, common_format, tensor_names};
use crate::steps::product::{Fused, Product};
use crate::steps::scratch::Scratch;
use crate::steps::shape::Grouping;
use crate::steps::view::{INDEX_TYPES, View};
use crate::types::{DType, Indices, Operand, Options, Result, Swiglu, Tensor, unsupported};

const TOKENS: Side = Side { tensors: tensor_names!("tokens"), rows: "T", is_weights: false };
/// The rows of a gated tile that share a scale of E4M3 weights.
const SCALE_RUN: u32 = 16;
/// What the activation takes as a kernel of its own, beyond its reading.
const ACTIVATION_MICROSECONDS: f64 = 4.5;

operation! {
    /// Multiplies each row's token by its expert's gate and up weights, and writes the activation, which is worked
    /// out in FP32.
    ///
    /// On the hopper path, only a call that its query reports as slow needs workspace.
    MoeGateUp, first_size = 1008 {
        /// `[T, H]`, as A of a product.
        pub tokens: Operand,
        /// `[E, 2I, H]`.
        pub gate_up: Operand,
        /// `[E + 1]`, as FG_LAYOUT_OFFSETS.
        pub offsets: Indices,
        /// The output, `[R, I]`: 16-bit, or FG_E4M3 with 1x128 or 1x32 scales. Rows outside the experts' are not
        /// written.
        pub hidden: Operand => Output,
        /// Optional, `[R]` of FG_I32 or FG_I64: each row's token; one that does not exist reads as zeros. Without
        /// it, row i is token i.
        pub sources: Option<Indices> = None,
        /// Optional: `[E, 2I]`.
        pub gate_up_bias: Option<Tensor> = None,
        /// Optional, `[R]`: multiplies the activation.
        pub row_weights: Option<Tensor> = None,
        /// Between the product and the quantising.
        pub activation: Swiglu = Swiglu::default(),
        /// As for fg_quantize.
        pub power_of_two_scales: bool = false,
        /// The rows of a typical expert, or 0. It only guides the choice of kernel.
        pub expected_rows: u32 = 0,
        /// Optional, `[E, I, H]`: the up weights. `gate_up` then has the gate's alone, and any bias still has both.
        pub up: Option<Operand> = None,
    }
}

/// The rows of each expert.
#[derive(Clone, Copy)]
pub(super) struct Experts {
    pub offsets: View,
    /// As a product is to read them, and a guess at their sizes.
    pub groups: Groups,
    pub spread: Grouping,
}

/// The validated arguments.
#[derive(Clone, Copy)]
pub(super) struct GateUp {
    pub tokens: ScaledView,
    pub sources: Option<View>,
    pub weights: GateUpWeights,
    /// An MLP has none.
    pub experts: Option<Experts>,
    pub activation: Activation,
    pub follows_larger_m: bool,
}

impl Operation for MoeGateUp<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let Self { gate_up, up, gate_up_bias: bias, .. } = *self;
        let (model_width, count) = (by_rows(&TOKENS, &self.tokens)?.k(), EXPERTS.experts_in(&gate_up)?);
        let activation = activation(self.activation, &self.hidden, self.row_weights, self.power_of_two_scales)?;
        let ([_, rows, width], given) =
            (activation.hidden.data.extents, GateUpArguments { gate_up, up, bias, activation: self.activation });
        let weights = EXPERTS.gate_up(&given, [count, width, model_width], false)?;
        if self.sources.is_none() {
            check_shape("tokens.data", &self.tokens.data, &[rows, model_width], "[R, H] without sources")?;
        }
        let offsets = integers("offsets", &self.offsets, count as u32 + 1, "one offset more than there are experts")?;
        let sources =
            self.sources.map(|sources| shaped("sources", &sources, INDEX_TYPES, &[rows], "[R]")).transpose()?;
        let live_rows = if self.expected_rows == 0 { rows } else { rows.min(count * i64::from(self.expected_rows)) };
        let experts = Some(Experts::new(offsets, live_rows as f64));
        GateUp { sources, experts, ..GateUp::new(&self.tokens, weights, activation, &self.options)? }.lower(steps)
    }
}

impl Experts {
    /// For about so many rows in all.
    pub fn new(offsets: View, rows: f64) -> Self {
        let count = offsets.sizes()[2] - 1;
        Self {
            offsets,
            groups: Groups::new(GroupKind::Offsets, offsets, count),
            spread: Grouping::of_random_picks(count, rows),
        }
    }
}

impl GateUp {
    pub fn new(given: &Operand, weights: GateUpWeights, activation: Activation, options: &Options) -> Result<Self> {
        let (tokens, follows_larger_m) = (by_rows(&TOKENS, given)?, follows_larger_m(&given.data, options));
        std::iter::once(weights.first)
            .chain(weights.up)
            .try_for_each(|each| common_format(&tokens, &each).map(drop))?;
        Ok(Self { tokens, sources: None, weights, experts: None, activation, follows_larger_m })
    }

    pub fn is_empty(&self) -> bool {
        self.activation.hidden.data.is_empty() || self.experts.is_some_and(|experts| experts.groups.count == 0)
    }

    pub fn lower(&self, steps: &mut Steps) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        let is_forced = steps.planner.is_some() && Planner::forces_gating(&steps.options);
        match self.gated(steps, self.tokens)? {
            Ok(product) if !is_forced && self.is_quicker_unfused(&product, steps)? => {
                self.lower_unfused(Unfused::Quicker, steps)
            }
            Ok(product) => steps.push(Work::Product(product)),
            Err(reason) if is_forced => Err(unsupported!("a gated kernel is forced, but {reason}")),
            Err(reason) => self.lower_unfused(reason, steps),
        }
    }

    /// The one step that does it all, or why there is none. `tokens` are its own, or their values to be quantised.
    pub fn gated(&self, steps: &Steps, tokens: ScaledView) -> Result<std::result::Result<Product, Unfused>> {
        let Some(planner) = steps.planner else { return Ok(Err(Unfused::Portable)) };
        let (activation, GateUpWeights { first, up, bias }) = (self.activation, self.weights);
        let plain = self.product(self.tokens, first, Epilogue { bias, ..Epilogue::to(activation.hidden.data) })?;
        if let Some(reason) = planner.rules_out_gating(plain.format, &steps.options)? {
            return Ok(Err(reason));
        }
        if plain.needs_wider_tokens() {
            return Ok(Err(Unfused::Format));
        }
        let (run, width, has_gate) =
            (activation.swiglu.interleave, activation.hidden.data.sizes()[2], activation.swiglu.has_gate());
        let apart = has_gate && (up.is_some() || !(TILE_WIDTH / 2).is_multiple_of(run));
        let ([batches, m, _, k], fused) =
            (plain.extents, Fused::Gating { sources: self.sources, up, activation, apart });
        let product = Product { a: tokens, extents: [batches, m, self.weights.rows() as u32, k], fused, ..plain };
        let shape = product.shape();
        // Up rows must start on a run of scales or a word of zero points, or if transposed where TMA can.
        let needs_aligned_runs = up.is_none()
            && (shape.format.kind() == Kind::ScaledE4m3 || first.zero_points.is_some() || shape.transposed[1]);
        // The epilogue has one row of scales.
        let needs_one_tensor = shape.format.kind() == Kind::Fp4
            || (shape.format.kind() == Kind::ScaledE4m3 && first.is_by_channel() && first.block_rows == 1);
        let up_format = up.map(|up| common_format(&self.tokens, &up)).transpose()?;
        let is_whole = run == width && (run.is_multiple_of(SCALE_RUN) || !needs_aligned_runs);
        Ok(match shape.obstacle.or(shape.mixed_obstacle) {
            _ if apart && !run.is_multiple_of(TILE_WIDTH) && !is_whole => Err(Unfused::Interleave),
            _ if up.is_some_and(|up| needs_one_tensor || up_format != Some(shape.format) || !up.lies_like(&first)) => {
                Err(Unfused::UpTensor)
            }
            Some(obstacle) => Err(Unfused::Layout(obstacle)),
            None => Ok(product),
        })
    }

    /// A narrow MLP has too few gated tiles to fill the card.
    fn is_quicker_unfused(&self, gated: &Product, steps: &Steps) -> Result<bool> {
        let (Some(planner), None) = (steps.planner, self.experts) else { return Ok(false) };
        let sums = self.claim(&mut steps.scratch.clone(), DType::F32, self.weights.rows())?;
        let products: Option<f64> =
            self.products(self.tokens, sums)?.iter().map(|product| steps.microseconds(product)).sum();
        let activating =
            ACTIVATION_MICROSECONDS + (4 * sums.extents[1] * sums.extents[2]) as f64 / planner.gpu.bandwidth;
        Ok(products.zip(steps.microseconds(gated)).is_some_and(|(products, gated)| products + activating < gated))
    }

    fn lower_unfused(&self, unfused: Unfused, steps: &mut Steps) -> Result<()> {
        let (from, scratch) = (self.tokens, &mut steps.scratch);
        let gather = self.sources.map(|sources| Gather::new(sources, from, scratch)).transpose()?;
        let gate_up = self.claim(scratch, DType::F32, self.weights.rows())?;
        let gathered = Self { follows_larger_m: self.follows_larger_m && gather.is_none(), ..*self };
        let products = gathered.products(gather.as_ref().map_or(from, |gather| gather.to), gate_up)?;
        gather.map_or(Ok(()), |gather| steps.push(Work::Gather(gather)))?;
        products.into_iter().try_for_each(|product| steps.push(Work::Product(product)))?;
        let (offsets, activation) = (self.experts.map(|experts| experts.offsets), self.activation);
        steps.push(Work::Activate(Activate { gate_up, offsets, activation, unfused }))
    }

    /// So many columns for each hidden row.
    fn claim(&self, scratch: &mut Scratch, dtype: DType, columns: i64) -> Result<View> {
        scratch.matrix(dtype, self.activation.hidden.data.extents[1], columns)
    }

    /// One for each tensor of weights.
    fn products(&self, tokens: ScaledView, sums: View) -> Result<Vec<Product>> {
        let (GateUpWeights { first, up, bias }, rows) = (self.weights, self.weights.first.data.extents[1]);
        let of_tensor = |(weights, start)| {
            let bias = bias.map(|bias| bias.columns(start, rows));
            self.product(tokens, weights, Epilogue { bias, ..Epilogue::to(sums.columns(start, rows)) })
        };
        std::iter::once(first).chain(up).zip([0, rows]).map(of_tensor).collect()
    }

    fn product(&self, tokens: ScaledView, weights: ScaledView, epilogue: Epilogue) -> Result<Product> {
        let rows = self.experts.map(|experts| (experts.groups, experts.spread));
        let dense = Product::dense(tokens, weights, common_format(&tokens, &weights)?, epilogue);
        Ok(Product { rows, follows_larger_m: self.follows_larger_m, ..dense })
    }
}
