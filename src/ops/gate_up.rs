//! The experts' first product: one gated kernel, or else a grouped product between two other steps. The last of those,
//! the activation, is an operation too.

use super::checks::{biases, check_group_count, check_rank, check_shape, integers, shaped, vector};
use super::declare::operation;
use super::product::follows_larger_m;
use super::steps::{Operation, Steps};
use crate::abi::Reserved;
use crate::arch::Planner;
use crate::spec::formats::Kind;
use crate::spec::params::groups::GroupKind;
use crate::steps::Work;
use crate::steps::epilogue::Epilogue;
use crate::steps::groups::Groups;
use crate::steps::moe::{self, Activation, Gather, Unfused};
use crate::steps::operand::{ScaledView, Side, common_format};
use crate::steps::product::{Fused, Product};
use crate::steps::shape::Grouping;
use crate::steps::view::{FLOAT_TYPES, INDEX_TYPES, View};
use crate::types::{DType, Indices, Operand, Result, Swiglu, Tensor, invalid, unsupported};

const TOKENS: Side = Side { data: "tokens.data", scales: "tokens.scales", rows: "T", is_weights: false };
const HIDDEN: Side = Side { data: "hidden.data", scales: "hidden.scales", rows: "R", is_weights: false };
pub(super) const GATE_UP: Side = Side { data: "gate_up.data", scales: "gate_up.scales", rows: "2I", is_weights: true };
/// The hidden values of a gated tile.
const TILE_WIDTH: u32 = 128;
/// The rows of a gated tile that share a scale of E4M3 weights.
const SCALE_RUN: u32 = 16;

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
        pub(crate) reserved: Reserved = Reserved,
    }
}

operation! {
    /// Writes the activation of gate and up values, which is worked out in FP32, and quantises it in the same pass.
    Activate, first_size = 544 {
        /// `[R, 2I]`: FG_BF16, FG_F16 or FG_F32.
        pub gate_up: Tensor,
        /// The output, as for fg_moe_gate_up.
        pub hidden: Operand => Output,
        /// Optional, `[E + 1]`, as FG_LAYOUT_OFFSETS. Rows outside the experts' are then neither read nor written.
        pub offsets: Option<Indices> = None,
        /// Optional, `[R]`: multiplies the activation.
        pub row_weights: Option<Tensor> = None,
        /// It also says where the gate and up values lie in a row.
        pub activation: Swiglu = Swiglu::default(),
        /// As for fg_quantize.
        pub power_of_two_scales: bool = false,
        pub(crate) reserved: Reserved = Reserved,
    }
}

impl Operation for Activate<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let activation = activation(self.activation, &self.hidden, self.row_weights, self.power_of_two_scales)?;
        let [_, rows, width] = activation.hidden.data.extents;
        let gate_up = shaped("gate_up", &self.gate_up, FLOAT_TYPES, &[rows, 2 * width], "[R, 2I]")?;
        let offsets = self.offsets.map(|offsets| vector("offsets", &offsets, INDEX_TYPES)).transpose()?;
        if let Some(offsets) = offsets {
            if offsets.is_empty() {
                return Err(invalid!("offsets is empty, but must hold one offset more than there are experts"));
            }
            check_group_count("offsets", offsets.extents[2] - 1)?;
        }
        steps.push(Work::Activate(moe::Activate { gate_up, offsets, activation, unfused: Unfused::Alone }))
    }
}

/// The validated arguments of the first product.
#[derive(Clone, Copy)]
pub(super) struct GateUp {
    pub tokens: ScaledView,
    pub sources: Option<View>,
    /// All that does not depend on how it runs.
    pub product: Product,
    pub offsets: View,
    /// As the product is to read them, and a guess at how the rows fall to them.
    pub experts: Groups,
    pub spread: Grouping,
    pub activation: Activation,
}

impl Operation for MoeGateUp<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        self.stage()?.lower(steps)
    }
}

impl MoeGateUp<'_> {
    pub(super) fn stage(&self) -> Result<GateUp> {
        let (tokens, weights) = (by_rows(&TOKENS, &self.tokens)?, expert_weights(&GATE_UP, &self.gate_up)?);
        let activation = activation(self.activation, &self.hidden, self.row_weights, self.power_of_two_scales)?;
        let (format, hidden) = (common_format(&tokens, &weights)?, activation.hidden.data);
        let ([_, rows, width], count) = (hidden.extents, weights.data.sizes()[0]);
        check_shape("gate_up.data", &self.gate_up.data, &[count.into(), 2 * width, tokens.k()], "[E, 2I, H]")?;
        if self.sources.is_none() {
            check_shape("tokens.data", &self.tokens.data, &[rows, tokens.k()], "[R, H] without sources")?;
        }
        let offsets = integers("offsets", &self.offsets, count + 1, "one offset more than there are experts")?;
        let epilogue = Epilogue { bias: biases("gate_up_bias", self.gate_up_bias, &weights)?, ..Epilogue::to(hidden) };
        let follows_larger_m = follows_larger_m(&self.tokens.data, &self.options);
        Ok(GateUp {
            tokens,
            sources: self
                .sources
                .map(|sources| shaped("sources", &sources, INDEX_TYPES, &[rows], "[R]"))
                .transpose()?,
            product: Product { follows_larger_m, ..Product::dense(tokens, weights, format, epilogue) },
            offsets,
            experts: Groups::new(GroupKind::Offsets, offsets, count),
            spread: Grouping::of_random_picks(count, rows as f64),
            activation,
        })
    }
}

impl GateUp {
    pub fn is_empty(&self) -> bool {
        self.activation.hidden.data.is_empty() || self.experts.count == 0
    }

    pub fn lower(&self, steps: &mut Steps) -> Result<()> {
        if self.is_empty() {
            return Ok(());
        }
        match self.gated(steps)? {
            Ok(product) => steps.push(Work::Product(product)),
            Err(reason) if steps.planner.is_some() && Planner::forces_gating(&steps.options) => {
                Err(unsupported!("a gated kernel is forced, but {reason}"))
            }
            Err(reason) => self.lower_unfused(reason, steps),
        }
    }

    /// The one step that does it all, or why there is none.
    pub fn gated(&self, steps: &Steps) -> Result<std::result::Result<Product, Unfused>> {
        let Some(planner) = steps.planner else { return Ok(Err(Unfused::Portable)) };
        if let Some(reason) = planner.rules_out_gating(self.product.format, &steps.options)? {
            return Ok(Err(reason));
        }
        let (activation, hidden) = (self.activation, self.activation.hidden.data);
        let (run, width) = (activation.swiglu.interleave, hidden.sizes()[2]);
        let apart = !(TILE_WIDTH / 2).is_multiple_of(run);
        let fused = Fused::Gating { sources: self.sources, activation, apart };
        let product = Product { fused, ..self.product_of(self.tokens, hidden) };
        let shape = product.shape();
        // Up rows must start on a run of scales, or if transposed where TMA can.
        let needs_aligned_runs = shape.format.kind() == Kind::ScaledE4m3 || shape.transposed[1];
        let is_whole = run == width && (run.is_multiple_of(SCALE_RUN) || !needs_aligned_runs);
        if apart && !run.is_multiple_of(TILE_WIDTH) && !is_whole {
            return Ok(Err(Unfused::Interleave));
        }
        Ok(shape.obstacle.or(shape.mixed_obstacle).map_or(Ok(product), |obstacle| Err(Unfused::Layout(obstacle))))
    }

    fn lower_unfused(&self, unfused: Unfused, steps: &mut Steps) -> Result<()> {
        let (from, rows) = (self.tokens, self.activation.hidden.data.extents[1]);
        let mut by_rows = |dtype: DType, columns: i64| {
            View::matrices("workspace", &steps.scratch.tensor(dtype, &[rows, columns]), &[dtype])
        };
        let gather = self.sources.map(|sources| -> Result<Gather> {
            let scales = from
                .scales
                .map(|_| by_rows(DType::F32, (from.k() as u32).div_ceil(from.block_k).into()))
                .transpose()?;
            Ok(Gather { sources, from, to: ScaledView { data: by_rows(from.data.dtype, from.k())?, scales, ..from } })
        });
        let (gather, gate_up) = (gather.transpose()?, by_rows(DType::F32, self.product.b.data.extents[1])?);
        let product = self.product_of(gather.as_ref().map_or(from, |gather| gather.to), gate_up);
        let follows_larger_m = product.follows_larger_m && gather.is_none();
        gather.map_or(Ok(()), |gather| steps.push(Work::Gather(gather)))?;
        steps.push(Work::Product(Product { follows_larger_m, ..product }))?;
        let (offsets, activation) = (Some(self.offsets), self.activation);
        steps.push(Work::Activate(moe::Activate { gate_up, offsets, activation, unfused }))
    }

    fn product_of(&self, a: ScaledView, d: View) -> Product {
        Product {
            a,
            epilogue: Epilogue { d, ..self.product.epilogue },
            rows: Some((self.experts, self.spread)),
            ..self.product
        }
    }
}

pub(super) fn activation(
    swiglu: Swiglu,
    hidden: &Operand,
    row_weights: Option<Tensor>,
    power_of_two_scales: bool,
) -> Result<Activation> {
    let hidden = by_rows(&HIDDEN, hidden)?;
    let ([_, rows, width], scale_type) = (hidden.data.extents, hidden.scales.map(|scales| scales.dtype));
    if let Some(dtype @ (DType::BF16 | DType::F16)) = scale_type {
        return Err(invalid!("hidden.scales has type {dtype}, but must be F32, UE8M0 or UE8M0X4"));
    }
    Ok(Activation {
        swiglu: checked(swiglu, width as u32)?,
        row_weights: row_weights
            .map(|weights| shaped("row_weights", &weights, FLOAT_TYPES, &[rows], "[R]"))
            .transpose()?,
        hidden,
        power_of_two_scales: power_of_two_scales || scale_type != Some(DType::F32),
    })
}

fn checked(activation: Swiglu, width: u32) -> Result<Swiglu> {
    let Swiglu { interleave, limit, alpha, beta } = activation;
    if !(limit > 0.0 && alpha.is_finite() && beta.is_finite()) {
        return Err(invalid!(
            "activation has limit {limit}, alpha {alpha} and beta {beta}, but the limit must be above 0 and the others finite"
        ));
    }
    match interleave {
        0 => Ok(Swiglu { interleave: width.max(1), ..activation }),
        _ if width.is_multiple_of(interleave) => Ok(activation),
        _ => Err(invalid!("activation.interleave is {interleave}, but must divide I = {width}")),
    }
}

pub(super) fn expert_weights(side: &Side, operand: &Operand) -> Result<ScaledView> {
    check_rank(side.data, &operand.data, 3)?;
    let weights = ScaledView::new(side, operand, false)?;
    check_group_count(side.data, weights.data.extents[0]).map(|_| weights)
}

fn by_rows(side: &Side, operand: &Operand) -> Result<ScaledView> {
    check_rank(side.data, &operand.data, 2)?;
    match ScaledView::new(side, operand, false)? {
        view if view.block_rows == 1 => Ok(view),
        view => {
            Err(unsupported!("{}.block_rows is {}, but each row needs scales of its own", view.name(), view.block_rows))
        }
    }
}
