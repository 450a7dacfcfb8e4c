//! A whole mixture-of-experts layer, as its stages.

use super::gemm::FLOAT_TYPES;
use super::grouped::{LISTED_SEGMENTS, biases};
use super::moe_stages::{GATE_UP, choices, expert_weights};
use super::operand::{ScaledView, Side};
use super::scratch::{Quantiser, Scratch};
use super::shape::Grouping;
use super::{
    CastProblem, CombineProblem, GateUpProblem, GemmProblem, GemmShape, GroupLayout, GroupedGemm, Groups, Listing, Moe,
    MoeCombine, MoeGateUp, MoeRoute, Problem, Rescaling, RouteProblem, Steps, View, check_shape, shaped,
};
use crate::types::{DType, Result, invalid};

const DOWN: Side = Side { name: "down", data: "down.data", scales: "down.scales", rows: "H", is_weights: true };

#[derive(Clone, Copy)]
pub(crate) struct MoeProblem {
    pub cast: Option<CastProblem>,
    pub route: RouteProblem,
    pub gate_up: GateUpProblem,
    /// With FP16 experts, the first product writes FP32, and this rounds it.
    pub fit: Option<CastProblem>,
    pub down: GemmProblem,
    pub combine: CombineProblem,
    scratch_bytes: i64,
}

impl MoeProblem {
    pub fn new(args: &Moe, scratch_start: usize) -> Result<Self> {
        let Moe { ids, weights, output, expert_map, block_k, power_of_two_scales, weights_before_down, .. } = *args;
        let [gate_up, down] = check_shapes(args)?;
        let ([experts, model_width, _], rows) = (down.data.extents, ids.shape[0] * ids.shape[1]);
        let (scratch, quantiser) = (&mut Scratch::new(scratch_start), Quantiser { block_k, power_of_two_scales });

        let [offsets, sources, places] =
            [&[experts + 1], &[rows], ids.shape()].map(|shape| scratch.tensor(DType::I32, shape));
        let row_weights = weights_before_down.then(|| scratch.tensor(DType::F32, &[rows]));
        let (tokens, cast) = match args.tokens.scales {
            None => scratch.quantised("tokens.data", args.tokens.data, &gate_up, quantiser)?,
            Some(_) => (args.tokens, None),
        };
        let hidden = scratch.activations(&[rows, down.k()], &down, quantiser)?;
        let segments = scratch.tensor(DType::I32, &[4 * i64::from(LISTED_SEGMENTS)]);
        let has_fp16_hidden = hidden.data.dtype == DType::F16;
        // A result may pass FP16's range before its weight is applied, but BF16 has the range of FP32.
        let result_type = if output.dtype == DType::BF16 && !has_fp16_hidden { DType::BF16 } else { DType::F32 };
        let results = scratch.tensor(result_type, &[rows, model_width]);
        let fit = (has_fp16_hidden && down.k() > 0).then(|| {
            let [values, scales] = [down.k(), 1].map(|width| scratch.tensor(DType::F32, &[rows, width]));
            CastProblem::fit_rows(&values, &hidden.data, &scales)
        });

        let mut second =
            GemmProblem::grouped(&GroupedGemm::new(hidden, args.down, results, offsets, GroupLayout::Offsets))?;
        // Under the names that the caller knows.
        (second.b, second.bias) = (down, biases("down_bias", args.down_bias, &down)?);
        second.note_layouts();
        let mut layer = Self {
            cast,
            route: RouteProblem::new(&MoeRoute {
                expert_map,
                weights: weights_before_down.then_some(weights),
                row_weights,
                ..MoeRoute::new(ids, offsets, sources, places)
            })?,
            gate_up: GateUpProblem::new(&MoeGateUp {
                sources: Some(sources),
                gate_up_bias: args.gate_up_bias,
                row_weights,
                activation: args.activation,
                power_of_two_scales,
                options: args.options,
                ..MoeGateUp::new(tokens, args.gate_up, offsets, hidden)
            })?,
            fit: fit.transpose()?,
            down: second,
            combine: CombineProblem::new(&MoeCombine {
                weights: (!weights_before_down).then_some(weights),
                ..MoeCombine::new(results, places, output)
            })?,
            scratch_bytes: scratch.bytes,
        };
        layer.guess_spread();
        layer.go_through_fit();
        if rows <= LISTED_SEGMENTS.into() {
            let layout = View::vectors("workspace", &segments, &[DType::I32])?;
            layer.route.segments = Some(layout);
            layer.gate_up.listed_experts = Some(Groups { layout, listing: Listing::Segments, ..layer.gate_up.experts });
        }
        Ok(layer)
    }

    /// For a GPU, which needs no routing for one token: each choice is a row, and all rows read that token. The first
    /// product then also quantises it.
    pub fn unrouted(&self) -> Option<Self> {
        let (ids, mut layer) = (self.route.ids, *self);
        let is_short = ids.extents[1] == 1 && ids.extents[2] <= LISTED_SEGMENTS.into();
        if !is_short || self.route.expert_map.is_some() || self.gate_up.is_empty() {
            return None;
        }
        let first = &mut layer.gate_up;
        first.listed_experts = Some(Groups { layout: ids, listing: Listing::Choices, ..first.experts });
        (first.sources, first.row_weights) = (None, self.route.weights);
        if let Some(cast) = layer.cast.take() {
            (first.tokens.data, first.tokens.scales) = (cast.values, None);
        }
        (layer.combine.places, layer.combine.places_are_ids_of) = (ids, first.experts.count);
        Some(layer)
    }

    /// The second product as a GPU runs it. The first has waited for the routing, and so for all that came before.
    pub fn down_on_gpu(&self) -> GemmProblem {
        let shape = GemmShape { is_written_early: !self.gate_up.is_empty(), ..self.down.shape };
        GemmProblem { groups: self.gate_up.listed_experts.or(self.down.groups), shape, ..self.down }
    }

    fn go_through_fit(&mut self) {
        let Some(CastProblem { values, scales: Some(row_scales), .. }) = self.fit else { return };
        let (RouteProblem { ids, expert_map, .. }, bias) = (self.route, self.down.bias.take());
        self.gate_up.hidden.data = values;
        self.down.note_layouts();
        self.combine.rescaling = Some(Rescaling { row_scales, bias, ids, expert_map });
    }

    /// With an expert map, only the experts' share of the choices is expected here.
    fn guess_spread(&mut self) {
        let (experts, rows) = (self.gate_up.experts.count, f64::from(self.down.shape.m));
        let all_experts = self.route.expert_map.map_or(0, |map| map.extents[2]).max(experts.into()).max(1);
        self.gate_up.spread = Grouping::of_random_picks(experts, rows * f64::from(experts) / all_experts as f64);
        if !self.down.is_empty() {
            self.down.shape.grouping = Some(self.gate_up.spread);
        }
    }
}

/// Those that size the scratch memory. It returns the two weights.
fn check_shapes(args: &Moe) -> Result<[ScaledView; 2]> {
    let (gate_up, down) = (expert_weights(&GATE_UP, &args.gate_up)?, expert_weights(&DOWN, &args.down)?);
    let ([experts, model_width, _], width) = (down.data.extents, down.k());
    check_shape(
        "gate_up.data",
        &args.gate_up.data,
        &[experts, 2 * width, model_width],
        "[E, 2I, H], as down.data is [E, H, I]",
    )?;
    let tokens = choices(&args.ids)?.extents[1];
    let token_types: &[_] = if args.tokens.scales.is_some() { &[DType::E4M3] } else { &FLOAT_TYPES };
    shaped("tokens.data", &args.tokens.data, token_types, &[tokens, model_width], "[T, H]")?;
    shaped("output", &args.output, &FLOAT_TYPES, &[tokens, model_width], "[T, H]")?;
    if args.weights_before_down && args.down_bias.is_some() {
        return Err(invalid!("weights_before_down is set, but the weights would then miss down_bias"));
    }
    Ok([gate_up, down])
}

impl Problem for MoeProblem {
    fn is_empty(&self) -> bool {
        self.combine.is_empty()
    }

    fn outputs(&self) -> impl Iterator<Item = &View> {
        self.combine.outputs()
    }

    fn inputs(&self) -> impl Iterator<Item = &View> {
        let values = self.cast.iter().map(|cast| &cast.values);
        let tokens = values.chain(self.gate_up.tokens.views().filter(|_| self.cast.is_none()));
        let optional = [&self.gate_up.bias, &self.down.bias, &self.combine.weights].into_iter().flatten();
        let optional = optional.chain(self.combine.rescaling.iter().flat_map(|rescaling| &rescaling.bias));
        tokens.chain(self.route.inputs()).chain(self.gate_up.weights.views()).chain(self.down.b.views()).chain(optional)
    }
}

impl Steps for MoeProblem {
    fn scratch_bytes(&self) -> i64 {
        self.scratch_bytes
    }
}
