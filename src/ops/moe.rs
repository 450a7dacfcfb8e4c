//! A whole mixture-of-experts layer, as its stages.

use super::checks::{biases, check_shape, shaped};
use super::declare::operation;
use super::gate_up::{GATE_UP, GateUp, MoeGateUp, expert_weights};
use super::grouped::GroupedGemm;
use super::moe_stages::{MoeCombine, MoeRoute, choices};
use super::steps::{Operation, Steps};
use super::tokens::Quantizer;
use crate::abi::Reserved;
use crate::arch::routing_can_quantize;
use crate::spec::params::groups::Listing;
use crate::steps::Work;
use crate::steps::cast::{Cast, CastKind};
use crate::steps::epilogue::Epilogue;
use crate::steps::groups::{Groups, MOST_LISTED};
use crate::steps::moe::{Activation, Combine, Rescaling, Route};
use crate::steps::operand::{ScaledView, Side};
use crate::steps::product::Product;
use crate::steps::scratch::Scratch;
use crate::steps::shape::Grouping;
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{DType, GroupLayout, Indices, Operand, Result, Swiglu, Tensor, invalid};

const DOWN: Side = Side { data: "down.data", scales: "down.scales", rows: "H", is_weights: true };

operation! {
    /// Writes each token's weighted sum over its experts of down(swiglu(gate_up(token))), or zeros if it has none.
    /// It runs fg_quantize, fg_moe_route, fg_moe_gate_up, fg_grouped_gemm and fg_moe_combine. An expert's result is
    /// FG_F32, unless the output is FG_BF16, and hidden rows are scaled to fit FG_F16 experts, so only the output
    /// can overflow. On a GPU it needs workspace, and a forced kernel is the first product's.
    ///
    /// T is the tokens, E the experts here, H the model's width, I an expert's, and R the rows sorted by expert.
    Moe, first_size = 1176 {
        /// `[T, H]`: FG_BF16, FG_F16 or FG_F32, or FG_E4M3 with scales. With 16-bit weights it has their type. With
        /// GGUF weights it is rounded to FG_BF16, and so is the activation.
        pub tokens: Operand,
        /// As for fg_moe_route.
        pub ids: Indices,
        /// `[T, top_k]`: what each choice counts for.
        pub weights: Tensor,
        /// `[E, 2I, H]`, in any format of B.
        pub gate_up: Operand,
        /// `[E, H, I]`, in any format of B.
        pub down: Operand,
        /// The output: `[T, H]`.
        pub output: Tensor => Output,
        /// Optional: `[E, 2I]`.
        pub gate_up_bias: Option<Tensor> = None,
        /// Optional: `[E, H]`.
        pub down_bias: Option<Tensor> = None,
        /// Optional, as for fg_moe_route.
        pub expert_map: Option<Indices> = None,
        /// Between the two products.
        pub activation: Swiglu = Swiglu::default(),
        /// As for fg_linear, for what the layer quantises: the activation, and tokens that have no scales.
        pub block_k: u32 = 0,
        /// As for fg_linear.
        pub power_of_two_scales: bool = false,
        /// If set, the weights multiply the activation before it is quantised, and not the expert's result. There is
        /// then no down_bias.
        pub weights_before_down: bool = false,
        pub(crate) reserved: Reserved = Reserved,
    }
}

/// The validated stages, which pass their results through the workspace.
struct Layer {
    /// Of the tokens, unless they are what the weights meet.
    cast: Option<Cast>,
    route: Route,
    /// Room for the list of a few choices' segments.
    segments: View,
    first: GateUp,
    /// With FP16 experts, the first product writes FP32, and this rounds it.
    fit: Option<Cast>,
    second: Product,
    combine: Combine,
}

impl Operation for Moe<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let layer = self.layer(&mut steps.scratch)?;
        let Layer { first, fit, second, combine, .. } = layer;
        if combine.output.is_empty() {
            return Ok(());
        }
        steps.overlap_launches();
        let experts = match layer.unrouted(steps) {
            Some((product, experts)) => steps.push(Work::Product(product)).map(|()| experts)?,
            None => layer.lower_routed(steps)?,
        };
        steps.options.kernel = None;
        fit.filter(|_| !first.is_empty()).map_or(Ok(()), |fit| steps.push(Work::Cast(fit)))?;
        if !second.is_empty() {
            // The first product has waited for the routing, and so for all that came before.
            let (rows, is_written_early) = (Some((experts, first.spread)), !first.is_empty());
            steps.push(Work::Product(Product { rows, is_written_early, ..second }))?;
        }
        let is_unrouted = experts.listing == Listing::Choices;
        let (places, places_are_ids_of) =
            if is_unrouted { (layer.route.ids, experts.count) } else { (combine.places, 0) };
        // The second product lets the next kernel start only once the routing has ended.
        steps.push(Work::Combine(Combine {
            places,
            places_are_ids_of,
            is_written_early: !second.is_empty(),
            ..combine
        }))
    }
}

impl Layer {
    /// A gated kernel needs no routing for one token: each choice is a row, and all rows read that token, which it also
    /// quantises. This returns the first product, and the layout that the second reads.
    fn unrouted(&self, steps: &Steps) -> Option<(Product, Groups)> {
        let (Route { ids, expert_map, weights, .. }, first) = (self.route, &self.first);
        if ids.extents[1] != 1 || ids.extents[2] > MOST_LISTED || expert_map.is_some() || first.is_empty() {
            return None;
        }
        let experts = Groups { layout: ids, listing: Listing::Choices, ..first.experts };
        let tokens =
            self.cast.map_or(first.tokens, |cast| ScaledView { data: cast.values, scales: None, ..first.tokens });
        let activation = Activation { row_weights: weights, ..first.activation };
        let product = GateUp { tokens, sources: None, experts, activation, ..*first }.gated(steps).ok()?.ok()?;
        steps.can_fuse(&product).then_some((product, experts))
    }

    /// Up to the first product. It returns the layout that the second reads.
    fn lower_routed(&self, steps: &mut Steps) -> Result<Groups> {
        let (gpu, first) = (steps.planner.map(|planner| &planner.gpu), &self.first);
        let segments = Some(self.segments).filter(|_| gpu.is_some() && self.route.sources.extents[2] <= MOST_LISTED);
        let tokens = self.cast.filter(|cast| gpu.is_some_and(|gpu| routing_can_quantize(cast, &steps.options, gpu)));
        steps.push(Work::Route(Route { in_layer: true, segments, tokens, ..self.route }))?;
        self.cast.filter(|_| tokens.is_none()).map_or(Ok(()), |cast| steps.push(Work::Cast(cast)))?;
        let experts =
            segments.map_or(first.experts, |layout| Groups { layout, listing: Listing::Segments, ..first.experts });
        GateUp { experts, ..*first }.lower(steps).map(|()| experts)
    }

    /// The second product's bias then comes after the rows' scales.
    fn through_fit(self, values: View, row_scales: View) -> Self {
        let Self { route: Route { ids, expert_map, .. }, mut first, second, .. } = self;
        let hidden = std::mem::replace(&mut first.activation.hidden.data, values);
        let fit =
            Cast { scales: Some(row_scales), ..Cast::new(CastKind::FitRows, values, hidden, (1, values.sizes()[2])) };
        let rescaling = Some(Rescaling { row_scales, bias: second.epilogue.bias, ids, expert_map });
        let second = Product { epilogue: Epilogue::to(second.epilogue.d), ..second };
        Self { first, fit: Some(fit), second, combine: Combine { rescaling, ..self.combine }, ..self }
    }
}

impl Moe<'_> {
    fn layer(&self, scratch: &mut Scratch) -> Result<Layer> {
        let Self {
            ids,
            weights,
            output,
            expert_map,
            gate_up_bias,
            activation,
            block_k,
            power_of_two_scales,
            options,
            ..
        } = *self;
        let ([gate_up, down], quantizer) = (self.check_shapes()?, Quantizer { block_k, power_of_two_scales });
        let ([experts, model_width, _], rows) = (down.data.extents, ids.shape[0] * ids.shape[1]);

        let [offsets, sources, places] =
            [&[experts + 1], &[rows], ids.shape()].map(|shape| scratch.tensor(DType::I32, shape));
        let row_weights = self.weights_before_down.then(|| scratch.tensor(DType::F32, &[rows]));
        let (tokens, cast) = match self.tokens.scales {
            None => quantizer.tokens("tokens.data", self.tokens.data, &gate_up, scratch)?,
            Some(_) => (self.tokens, None),
        };
        let hidden = quantizer.claim(&[rows, down.k()], &down, scratch)?;
        let segments = View::vectors("workspace", &scratch.tensor(DType::I32, &[4 * MOST_LISTED]), &[DType::I32])?;
        let has_fp16_hidden = hidden.data.dtype == DType::F16;
        // A result may pass FP16's range before its weight is applied, but BF16 has the range of FP32.
        let result_type = if output.dtype == DType::BF16 && !has_fp16_hidden { DType::BF16 } else { DType::F32 };
        let results = scratch.tensor(result_type, &[rows, model_width]);

        let second = GroupedGemm::new(hidden, self.down, results, offsets, GroupLayout::Offsets).product()?;
        let epilogue = Epilogue { bias: biases("down_bias", self.down_bias, &down)?, ..second.epilogue };
        let (before, after) = if self.weights_before_down { (Some(weights), None) } else { (None, Some(weights)) };
        let route =
            MoeRoute { expert_map, weights: before, row_weights, ..MoeRoute::new(ids, offsets, sources, places) }
                .step()?;
        let first = MoeGateUp::new(tokens, self.gate_up, offsets, hidden);
        let first = MoeGateUp {
            sources: Some(sources),
            gate_up_bias,
            row_weights,
            activation,
            power_of_two_scales,
            options,
            ..first
        };
        let combine = MoeCombine { weights: after, ..MoeCombine::new(results, places, output) };
        // With an expert map, only the experts' share of the choices is expected here.
        let all_experts = route.expert_map.map_or(0, |map| map.extents[2]).max(experts).max(1);
        let spread = Grouping::of_random_picks(experts as u32, rows as f64 * experts as f64 / all_experts as f64);
        let (first, second) = (GateUp { spread, ..first.stage()? }, Product { epilogue, ..second });
        let layer = Layer { cast, route, segments, first, fit: None, second, combine: combine.step()? };
        if !has_fp16_hidden || down.k() == 0 {
            return Ok(layer);
        }
        let [values, scales] = [down.k(), 1]
            .map(|width| View::matrices("workspace", &scratch.tensor(DType::F32, &[rows, width]), FLOAT_TYPES));
        Ok(layer.through_fit(values?, scales?))
    }

    /// Those that size the workspace. It returns the two weights.
    fn check_shapes(&self) -> Result<[ScaledView; 2]> {
        let (gate_up, down) = (expert_weights(&GATE_UP, &self.gate_up)?, expert_weights(&DOWN, &self.down)?);
        let ([experts, model_width, _], width) = (down.data.extents, down.k());
        check_shape(
            "gate_up.data",
            &self.gate_up.data,
            &[experts, 2 * width, model_width],
            "[E, 2I, H], as down.data is [E, H, I]",
        )?;
        let tokens = choices(&self.ids)?.extents[1];
        let token_types: &[_] = if self.tokens.scales.is_some() { &[DType::E4M3] } else { FLOAT_TYPES };
        shaped("tokens.data", &self.tokens.data, token_types, &[tokens, model_width], "[T, H]")?;
        shaped("output", &self.output, FLOAT_TYPES, &[tokens, model_width], "[T, H]")?;
        if self.weights_before_down && self.down_bias.is_some() {
            return Err(invalid!("weights_before_down is set, but the weights would then miss down_bias"));
        }
        Ok([gate_up, down])
    }
}
