//! A whole mixture-of-experts layer, as its stages.

use super::checks::shaped;
use super::declare::operation;
use super::feed_forward::{FeedForward, Results, Settings};
use super::gate_up::{Experts, GateUp};
use super::moe_stages::{MoeRoute, choices};
use super::router::Routing;
use super::steps::{Operation, Steps};
use super::tokens::{Quantizer, can_fuse, check_tokens};
use super::weights::{EXPERTS, GateUpArguments, SHARED};
use crate::abi::Reserved;
use crate::arch::routing_can_quantize;
use crate::spec::params::groups::Listing;
use crate::steps::Work;
use crate::steps::cast::Cast;
use crate::steps::gemv::{Gemv, Routed};
use crate::steps::groups::{Groups, MOST_LISTED};
use crate::steps::moe::{Activation, Combine, Identities, Rescaling, Route, SharedGate, SharedTerm};
use crate::steps::operand::{ScaledView, common_format};
use crate::steps::product::Product;
use crate::steps::view::{FLOAT_TYPES, View};
use crate::types::{DType, Indices, Operand, Result, Router, Swiglu, Tensor, invalid};

operation! {
    /// Writes each token's weighted sum over its experts of down(swiglu(gate_up(token))), or zeros if it has none.
    /// It runs fg_quantize, fg_moe_route, fg_moe_gate_up, fg_grouped_gemm and fg_moe_combine. An expert's result may be
    /// rounded to FG_BF16 if the output has that type, and hidden rows are scaled to fit FG_F16 experts, so only the
    /// output can overflow. On a GPU it needs workspace, and a forced kernel is the experts' first product's.
    ///
    /// T is the tokens, E the experts here, H the model's width, I an expert's, and R the rows sorted by expert.
    Moe, first_size = 1176 {
        /// `[T, H]`: FG_BF16, FG_F16 or FG_F32, or FG_E4M3 with scales. It meets the weights as in fg_linear, and so
        /// does the activation.
        pub tokens: Operand,
        /// As for fg_moe_route. With a router, it is an output.
        pub ids: Indices => Either,
        /// `[T, top_k]`: what each choice counts for. With a router, it is an output.
        pub weights: Tensor => Either,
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
        /// So many ids, after those of the experts or of the map, choose the token itself as their result.
        pub identity_experts: u32 = 0,
        /// Optional, `[E, I, H]`, as for fg_moe_gate_up.
        pub up: Option<Operand> = None,
        /// Optional: it first writes `ids` and `weights`, as fg_choose_experts does.
        pub router: Option<Router> = None,
        /// Optional, `[2S, H]`: shared experts, as one MLP of any width S and any format, with the same activation. Its
        /// result is the last term of every token's sum.
        pub shared_gate_up: Option<Operand> = None,
        /// `[H, S]`. It comes with shared_gate_up.
        pub shared_down: Option<Operand> = None,
        /// Optional, `[S, H]`, as `up`.
        pub shared_up: Option<Operand> = None,
        /// Optional, `[H]`: the shared result counts for the sigmoid of the token's product with this.
        pub shared_gate: Option<Tensor> = None,
        /// As for fg_linear, for the tokens and the activation.
        pub weight_only: bool = false,
        pub(crate) reserved: Reserved = Reserved,
    }
}

/// The validated stages, which pass their results through the workspace.
struct Layer {
    routing: Option<Routing>,
    /// Of the tokens, unless they are what the weights meet.
    cast: Option<Cast>,
    route: Route,
    shares: View,
    /// Room for the list of a few choices' segments.
    segments: View,
    experts: Experts,
    routed: FeedForward,
    /// With a cast of its own, if its weights meet other tokens.
    shared: Option<(Option<Cast>, FeedForward)>,
    combine: Combine,
}

impl Operation for Moe<'_> {
    fn lower(&self, steps: &mut Steps) -> Result<()> {
        let layer = self.layer(steps)?;
        steps.overlap_launches();
        layer.routing.map_or(Ok(()), |routing| steps.beforehand(|steps| routing.lower(steps)))?;
        let gemv = self.as_gemv(&layer, steps)?;
        if steps.suits_gemv(&gemv) {
            return steps.push_gemv(gemv);
        }
        if layer.combine.output.is_empty() {
            return Ok(());
        }
        let (combine, unrouted) = (layer.combine, layer.unrouted(steps));
        let groups = match unrouted {
            Some((product, groups)) => steps.push(Work::Product(product)).map(|()| groups)?,
            None => layer.lower_routed(steps)?,
        };
        layer.routed.for_experts(Experts { groups, ..layer.experts }).lower_second(steps)?;
        let (places, places_are_ids_of) =
            if unrouted.is_some() { (layer.route.ids, groups.count) } else { (combine.places, 0) };
        // The second product lets the next kernel start only once the routing has ended.
        let is_written_early = !layer.routed.second.is_empty();
        steps.push(Work::Combine(Combine {
            places,
            places_are_ids_of,
            is_written_early,
            consumes_rows: true,
            ..combine
        }))
    }

    fn writes_either(&self) -> bool {
        self.router.is_some()
    }
}

impl Layer {
    /// A gated kernel needs no routing for one token: each choice is a row, and all rows read that token, which it also
    /// quantises. This returns the first product, and the layout that the second reads.
    fn unrouted(&self, steps: &Steps) -> Option<(Product, Groups)> {
        let (Route { ids, expert_map, weights, .. }, mut first) = (self.route, self.routed.first);
        let is_plain =
            expert_map.is_none() && self.shared.is_none() && self.cast.is_none_or(|cast| cast.scales.is_some());
        if ids.extents[1] != 1 || ids.extents[2] > MOST_LISTED || !is_plain || first.is_empty() {
            return None;
        }
        let groups = Groups { layout: ids, listing: Listing::Choices, ..self.experts.groups };
        let tokens =
            self.cast.map_or(first.tokens, |cast| ScaledView { data: cast.values, scales: None, ..first.tokens });
        (first.sources, first.experts) = (None, Some(Experts { groups, ..self.experts }));
        first.activation = Activation { row_weights: weights, ..first.activation };
        let product = first.gated(steps, tokens).ok()?.ok()?;
        let is_the_same = self.cast.is_none_or(|cast| can_fuse(&cast, product.format));
        steps.microseconds(&product).filter(|_| is_the_same).map(|_| (product, groups))
    }

    /// Up to the experts' first product. It returns the layout that the second reads.
    fn lower_routed(&self, steps: &mut Steps) -> Result<Groups> {
        let (gpu, groups) = (steps.planner.map(|planner| &planner.gpu), self.experts.groups);
        let segments = Some(self.segments).filter(|_| gpu.is_some() && self.route.sources.extents[2] <= MOST_LISTED);
        let tokens = self.cast.filter(|cast| gpu.is_some_and(|gpu| routing_can_quantize(cast, &steps.options, gpu)));
        steps.push(Work::Route(Route { in_layer: true, segments, tokens, ..self.route }))?;
        self.cast.filter(|_| tokens.is_none()).map_or(Ok(()), |cast| steps.push(Work::Cast(cast)))?;
        if let Some((cast, shared)) = self.shared {
            cast.map_or(Ok(()), |cast| steps.push(Work::Cast(cast)))?;
            steps.beforehand(|steps| shared.lower(steps))?;
        }
        let groups = segments.map_or(groups, |layout| Groups { layout, listing: Listing::Segments, ..groups });
        self.routed.for_experts(Experts { groups, ..self.experts }).first.lower(steps).map(|()| groups)
    }
}

impl Moe<'_> {
    fn as_gemv(&self, layer: &Layer, steps: &mut Steps) -> Result<Gemv> {
        let Layer { route: Route { ids, expert_map, .. }, routed, combine, shares, .. } = *layer;
        let (weights, dense) = (routed.weights, layer.shared.map(|(_, shared)| shared.weights));
        let hidden = ids.extents[2] * weights.down.k() + dense.map_or(0, |dense| dense.down.k());
        let (weighs_hidden, identities) = (self.weights_before_down, combine.identities);
        Ok(Gemv {
            routed: Some(Routed { weights, ids, shares, expert_map, weighs_hidden, identities }),
            dense,
            gate: combine.shared.and_then(|shared| shared.gate),
            ..routed.as_gemv(layer.cast, self.activation, hidden, combine.output, steps)?
        })
    }

    fn layer(&self, steps: &mut Steps) -> Result<Layer> {
        let Self { ids, gate_up, up, gate_up_bias: bias, expert_map, activation, block_k, power_of_two_scales, .. } =
            *self;
        let weights =
            EXPERTS.weights(&GateUpArguments { gate_up, up, bias, activation }, &self.down, self.down_bias)?;
        let ([count, model_width, _], [_, tokens, top_k]) = (weights.down.data.extents, choices(&ids)?.extents);
        let values = check_tokens(&self.tokens, [tokens, model_width])?;
        let output = shaped("output", &self.output, FLOAT_TYPES, &[tokens, model_width], "[T, H]")?;
        let shares = shaped("weights", &self.weights, FLOAT_TYPES, ids.shape(), "[T, top_k]")?;
        if self.weights_before_down && self.down_bias.is_some() {
            return Err(invalid!("weights_before_down is set, but the weights would then miss down_bias"));
        }
        let settings = Settings {
            activation,
            quantizer: Quantizer { block_k, power_of_two_scales, weight_only: self.weight_only },
            output,
        };
        let routing = self
            .router
            .map(|router| Routing::new(&router, values.map(|_| self.tokens.data), &ids, &self.weights, steps));

        let (rows, scratch) = (tokens * top_k, &mut steps.scratch);
        let [offsets, sources, places] =
            [&[count + 1], &[rows], ids.shape()].map(|shape| scratch.tensor(DType::I32, shape));
        let row_weights = self.weights_before_down.then(|| scratch.tensor(DType::F32, &[rows]));
        let before = self.weights_before_down.then_some(self.weights);
        let route =
            MoeRoute { expert_map, weights: before, row_weights, ..MoeRoute::new(ids, offsets, sources, places) }
                .step()?;
        let segments = scratch.matrix(DType::I32, 1, 4 * MOST_LISTED)?;
        let (operand, cast) = settings.quantizer.layer_tokens(&self.tokens, &weights.gate_up.first, scratch)?;

        // With an expert map or identities, only the experts' share of the choices is expected here.
        let real_ids = route.expert_map.map_or(count, |map| map.extents[2]);
        let all_ids = real_ids + i64::from(self.identity_experts);
        let experts = Experts::new(route.offsets, rows as f64 * count as f64 / all_ids.max(count).max(1) as f64);
        let mut routed = FeedForward::new(&operand, weights, &settings, Results::Rows(rows, row_weights), steps)?
            .for_experts(experts);
        routed.first.sources = Some(route.sources);
        let (routing, shared) = (routing.transpose()?, self.shared(&operand, &routed.first, &settings, steps)?);
        if let Some(known) = routing.map(|routing| routing.choose.logits.extents[2]).filter(|&known| known != all_ids) {
            return Err(invalid!(
                "router has {known} experts, but the layer has {all_ids} ids, counting any map and identities"
            ));
        }

        let unquantized =
            |name| values.ok_or_else(|| invalid!("{name} is given, but that needs tokens that are not quantised"));
        let identities = (self.identity_experts > 0).then(|| {
            let (first_id, count) = (real_ids as u32, self.identity_experts.min(1 << 30));
            unquantized("identity_experts").map(|tokens| Identities {
                tokens,
                ids: route.ids,
                weights: shares,
                first_id,
                count,
            })
        });
        let gate = self.shared_gate.map(|gate| -> Result<SharedGate> {
            Ok(SharedGate {
                tokens: unquantized("shared_gate")?,
                weights: shaped("shared_gate", &gate, FLOAT_TYPES, &[model_width], "[H]")?,
            })
        });
        let (gate, row_scales) = (gate.transpose()?, routed.fit.and_then(|fit| fit.scales));
        let combine = Combine {
            weights: before.is_none().then_some(shares),
            rescaling: row_scales.map(|row_scales| Rescaling {
                row_scales,
                bias: weights.down_bias,
                ids: route.ids,
                expert_map: route.expert_map,
            }),
            identities: identities.transpose()?,
            shared: shared.map(|(_, shared)| SharedTerm { gate, ..shared.term() }),
            ..Combine::new(routed.second.epilogue.d, route.places, output)
        };
        Ok(Layer { routing, cast, route, shares, segments, experts, routed, shared, combine })
    }

    /// They take the tokens that the experts meet, if those suit them.
    fn shared(
        &self,
        tokens: &Operand,
        routed: &GateUp,
        settings: &Settings,
        steps: &mut Steps,
    ) -> Result<Option<(Option<Cast>, FeedForward)>> {
        let (gate_up, down) = match (self.shared_gate_up, self.shared_down) {
            (Some(gate_up), Some(down)) => (gate_up, down),
            (None, None) if self.shared_up.is_none() && self.shared_gate.is_none() => return Ok(None),
            _ => return Err(invalid!("shared experts need both shared_gate_up and shared_down")),
        };
        let ([_, rows, model_width], activation) = (settings.output.extents, self.activation);
        let weights =
            SHARED.weights(&GateUpArguments { gate_up, up: self.shared_up, bias: None, activation }, &down, None)?;
        if weights.down.data.extents[1] != model_width {
            return Err(invalid!(
                "shared_down.data has shape {:?}, but must be [H, S], where H = {model_width}",
                down.shape()
            ));
        }
        // The layer's block_k is for the experts' format.
        let (first, has_their_type) = (&weights.gate_up.first, |dtype| dtype == routed.tokens.data.dtype);
        let suits_them =
            has_their_type(settings.quantizer.token_type(first)) && common_format(&routed.tokens, first).is_ok();
        let block_k = if suits_them { settings.quantizer.block_k } else { 0 };
        let settings = Settings { quantizer: Quantizer { block_k, ..settings.quantizer }, ..*settings };
        let (tokens, cast) = match suits_them {
            true => (*tokens, None),
            false => settings.quantizer.layer_tokens(&self.tokens, &weights.gate_up.first, &mut steps.scratch)?,
        };
        Ok(Some((cast, FeedForward::new(&tokens, weights, &settings, Results::Rows(rows, None), steps)?)))
    }
}
