//! The stages of a mixture-of-experts layer, apart from the second product, which is a grouped one.

use super::gemm::FLOAT_TYPES;
use super::grouped::{biases, check_group_count, integers};
use super::operand::{ScaledView, Side, common_format};
use super::shape::Grouping;
use super::{
    GroupKind, Groups, INDEX_TYPES, Listing, MoeCombine, MoeGateUp, MoeRoute, Padding, Problem, Swiglu, View,
    check_rank, check_shape, overlap, shaped,
};
use crate::catalog::format::Format;
use crate::types::{DType, Operand, Result, Tensor, invalid, unsupported};

const TOKENS: Side =
    Side { name: "tokens", data: "tokens.data", scales: "tokens.scales", rows: "T", is_weights: false };
const HIDDEN: Side =
    Side { name: "hidden", data: "hidden.data", scales: "hidden.scales", rows: "R", is_weights: false };
pub(super) const GATE_UP: Side =
    Side { name: "gate_up", data: "gate_up.data", scales: "gate_up.scales", rows: "2I", is_weights: true };
const MAX_ROWS: i64 = 1 << 30;

#[derive(Clone, Copy)]
pub(crate) struct RouteProblem {
    pub ids: View,
    pub expert_map: Option<View>,
    pub weights: Option<View>,
    pub offsets: View,
    pub sources: View,
    pub places: View,
    pub row_weights: Option<View>,
    /// Within a layer, for the list of a few choices' segments.
    pub segments: Option<View>,
}

impl RouteProblem {
    pub fn new(args: &MoeRoute) -> Result<Self> {
        let ids = choices(&args.ids)?;
        let offsets = vector("offsets", &args.offsets, &INDEX_TYPES)?;
        if offsets.is_empty() {
            return Err(invalid!("offsets is empty, but must hold one offset more than there are experts"));
        }
        check_group_count("offsets", offsets.extents[2] - 1)?;
        if args.weights.is_some() != args.row_weights.is_some() {
            return Err(invalid!("only one of weights and row_weights is given, but they come together"));
        }
        let (choices, rows) = (args.ids.shape(), [ids.extents[1] * ids.extents[2]]);
        let by_row = |name, tensor: &Tensor, types: &[DType]| shaped(name, tensor, types, &rows, "[T * top_k]");
        let by_choice = |name, tensor: &Tensor, types: &[DType]| shaped(name, tensor, types, choices, "[T, top_k]");
        let problem = Self {
            ids,
            expert_map: args.expert_map.map(|map| vector("expert_map", &map, &INDEX_TYPES)).transpose()?,
            weights: args.weights.map(|weights| by_choice("weights", &weights, &FLOAT_TYPES)).transpose()?,
            offsets,
            sources: by_row("sources", &args.sources, &INDEX_TYPES)?,
            places: by_choice("places", &args.places, &INDEX_TYPES)?,
            row_weights: args.row_weights.map(|weights| by_row("row_weights", &weights, &FLOAT_TYPES)).transpose()?,
            segments: None,
        };
        problem.outputs().try_for_each(overlap::check_distinct_elements)?;
        Ok(problem)
    }
}

impl Problem for RouteProblem {
    fn is_empty(&self) -> bool {
        false
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        [&self.offsets, &self.sources, &self.places].into_iter().chain(&self.row_weights)
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.ids).chain(&self.expert_map).chain(&self.weights)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct GateUpProblem {
    pub tokens: ScaledView,
    pub weights: ScaledView,
    pub(super) format: Format,
    pub experts: Groups,
    /// Within a layer, the same in a form that a GPU reads faster.
    pub(super) listed_experts: Option<Groups>,
    /// A guess at how the rows fall to the experts.
    pub(super) spread: Grouping,
    pub hidden: ScaledView,
    pub sources: Option<View>,
    pub bias: Option<View>,
    pub row_weights: Option<View>,
    /// Its `interleave` is never 0.
    pub activation: Swiglu,
    pub power_of_two_scales: bool,
    /// As in a product, for the tokens.
    pub(super) follows_larger_m: bool,
}

impl GateUpProblem {
    pub fn new(args: &MoeGateUp) -> Result<Self> {
        let (tokens, weights) = (by_rows(&TOKENS, &args.tokens)?, expert_weights(&GATE_UP, &args.gate_up)?);
        let hidden = by_rows(&HIDDEN, &args.hidden)?;
        let format = common_format(&tokens, &weights)?;
        let ([_, rows, width], count) = (hidden.data.extents, weights.data.extents[0]);
        check_shape("gate_up.data", &args.gate_up.data, &[count, 2 * width, tokens.k()], "[E, 2I, H]")?;
        if args.sources.is_none() {
            check_shape("tokens.data", &args.tokens.data, &[rows, tokens.k()], "[R, H] without sources")?;
        }
        let scale_type = hidden.scales.map(|scales| scales.dtype);
        if let Some(dtype @ (DType::BF16 | DType::F16)) = scale_type {
            return Err(invalid!("hidden.scales has type {dtype}, but must be F32, UE8M0 or UE8M0X4"));
        }
        hidden.views().try_for_each(overlap::check_distinct_elements)?;
        let layout = integers("offsets", &args.offsets, count as u32 + 1, "one offset more than there are experts")?;
        let by_row = |name, tensor: Option<Tensor>, types: &[DType]| {
            tensor.map(|tensor| shaped(name, &tensor, types, &[rows], "[R]")).transpose()
        };
        Ok(Self {
            tokens,
            weights,
            format,
            listed_experts: None,
            spread: Grouping::of_random_picks(count as u32, rows as f64),
            experts: Groups {
                kind: GroupKind::Offsets,
                layout,
                count: count as u32,
                alignment: 1,
                padding: Padding::Kept,
                listing: Listing::Unlisted,
            },
            hidden,
            sources: by_row("sources", args.sources, &INDEX_TYPES)?,
            bias: biases("gate_up_bias", args.gate_up_bias, &weights)?,
            row_weights: by_row("row_weights", args.row_weights, &FLOAT_TYPES)?,
            activation: checked(args.activation, width as u32)?,
            power_of_two_scales: args.power_of_two_scales || scale_type != Some(DType::F32),
            follows_larger_m: args.options.batch_invariant && super::layout::stated_stride_bars_tma(&args.tokens.data),
        })
    }
}

impl Problem for GateUpProblem {
    fn is_empty(&self) -> bool {
        self.hidden.data.is_empty() || self.experts.count == 0
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        self.hidden.views()
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        let optional = [&self.sources, &self.bias, &self.row_weights].into_iter().flatten();
        self.tokens.views().chain(self.weights.views()).chain([&self.experts.layout]).chain(optional)
    }
}

#[derive(Clone, Copy)]
pub(crate) struct CombineProblem {
    pub rows: View,
    pub places: View,
    /// For a GPU only: unless 0, `places` are one token's ids among this many experts, and its rows are in that order.
    pub places_are_ids_of: u32,
    pub weights: Option<View>,
    pub output: View,
    pub rescaling: Option<Rescaling>,
}

/// Within a layer of FP16 experts, whose hidden rows are scaled to fit that type: what turns a row into its result.
#[derive(Clone, Copy)]
pub(crate) struct Rescaling {
    pub row_scales: View,
    /// Of the second product, which would add it before the scale.
    pub bias: Option<View>,
    pub ids: View,
    pub expert_map: Option<View>,
}

impl CombineProblem {
    pub fn new(args: &MoeCombine) -> Result<Self> {
        let (rows, places) = (matrix("rows", &args.rows, &FLOAT_TYPES)?, matrix("places", &args.places, &INDEX_TYPES)?);
        let output = shaped("output", &args.output, &FLOAT_TYPES, &[places.extents[1], rows.extents[2]], "[T, H]")?;
        overlap::check_distinct_elements(&output)?;
        let weights =
            args.weights.map(|weights| shaped("weights", &weights, &FLOAT_TYPES, args.places.shape(), "[T, top_k]"));
        Ok(Self { rows, places, places_are_ids_of: 0, weights: weights.transpose()?, output, rescaling: None })
    }
}

impl Problem for CombineProblem {
    fn is_empty(&self) -> bool {
        self.output.is_empty()
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        std::iter::once(&self.output)
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        [&self.rows, &self.places].into_iter().chain(&self.weights)
    }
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

pub(super) fn choices(ids: &Tensor) -> Result<View> {
    let view = matrix("ids", ids, &INDEX_TYPES)?;
    if view.extents[1] * view.extents[2] > MAX_ROWS {
        return Err(unsupported!("ids has shape {:?}, but the most choices supported are 2^30", ids.shape()));
    }
    Ok(view)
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
            Err(unsupported!("{}.block_rows is {}, but each row needs scales of its own", side.name, view.block_rows))
        }
    }
}

fn matrix(name: &'static str, tensor: &Tensor, types: &[DType]) -> Result<View> {
    check_rank(name, tensor, 2).and_then(|()| View::matrices(name, tensor, types))
}

fn vector(name: &'static str, tensor: &Tensor, types: &[DType]) -> Result<View> {
    check_rank(name, tensor, 1).and_then(|()| View::vectors(name, tensor, types))
}
