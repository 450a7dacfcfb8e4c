//! Joins the plans of a mixture-of-experts layer's stages with their pointers.

use super::Device;
use super::arguments::{optional_view, view_of};
use super::auxiliary::cast_of;
use super::launch::{Launch, Launches};
use crate::catalog::auxiliary::{Auxiliary, route_shared_bytes};
use crate::catalog::params::{Activate, Activation, Combine, Divisor, Gather, Route};
use crate::plan::{self, CastPlan, Plan, Request};
use crate::problem::{CastProblem, CombineProblem, Fusion, GateUpProblem, GateUpSteps, Rescaling, RouteProblem};
use crate::types::{Options, Result};

/// Our context must be current for all of these.
impl Device {
    /// `tokens` is a cast that the routing can do on the side.
    pub fn prepare_route(
        &self,
        problem: &RouteProblem,
        tokens: Option<(&CastProblem, &CastPlan)>,
        options: &Options,
    ) -> Result<Launch<Route>> {
        let plan = plan::moe::route(problem, options, &self.gpu)?;
        let [ids, offsets, sources, places] =
            [&problem.ids, &problem.offsets, &problem.sources, &problem.places].map(view_of);
        let [expert_map, weights, row_weights] =
            [&problem.expert_map, &problem.weights, &problem.row_weights].map(optional_view);
        let blocks = plan.blocks + tokens.map_or(0, |(_, plan)| plan.blocks);
        let tokens = tokens.map(|(cast, plan)| cast_of(cast, plan)).unwrap_or_default();
        let segments = problem.segments.map_or(0, |segments| segments.address);
        let params =
            Route { segments, ids, expert_map, weights, offsets, sources, places, row_weights, tokens, ..plan.params };
        let mut launch = self.prepare_auxiliary(Auxiliary::Route, blocks, options.dependent_launch, params)?;
        launch.grid.shared_bytes = route_shared_bytes(params.experts);
        Ok(launch)
    }

    /// The plan is for the steps' product.
    pub fn prepare_gate_up(
        &self,
        problem: &GateUpProblem,
        steps: &GateUpSteps,
        (plan, request): (&Plan, &Request),
        options: &Options,
    ) -> Result<impl Launches + use<>> {
        let mut product = self.prepare_product(&steps.product, plan, request)?;
        if let Fusion::Gating { apart, .. } = request.shape.fusion {
            let params = &mut product.params;
            params.activation = Activation { apart: apart.into(), ..activation_of(problem) };
            params.mixed.sources = optional_view(&problem.sources);
            params.mixed.power_of_two = params.activation.power_of_two;
            params.mixed.tokens = problem.tokens.data.extents[1] as u32;
            return Ok((None, (product, None)));
        }
        let gather = problem.sources.map(|sources| {
            let (plan, from, to) = (plan::moe::gather(problem, options, &self.gpu), &problem.tokens, &steps.product.a);
            let [sources, data, data_to] = [&sources, &from.data, &to.data].map(view_of);
            let [scales, scales_to] = [&from.scales, &to.scales].map(optional_view);
            let params = Gather { sources, data, scales, data_to, scales_to, ..plan.params };
            self.prepare_auxiliary(Auxiliary::Gather, plan.blocks, options.dependent_launch, params)
        });
        let plan = plan::moe::activate(problem, options, &self.gpu)?;
        let [sums, hidden, offsets] = [&steps.product.d, &problem.hidden.data, &problem.experts.layout].map(view_of);
        let params = Activate { activation: activation_of(problem), sums, hidden, offsets, ..plan.params };
        let activate = self.prepare_auxiliary(Auxiliary::Activate, plan.blocks, options.dependent_launch, params)?;
        Ok((gather.transpose()?, (product, Some(activate))))
    }

    pub fn prepare_combine(&self, problem: &CombineProblem, options: &Options) -> Result<Launch<Combine>> {
        let plan = plan::moe::combine(problem, options, &self.gpu)?;
        let [rows, places, output] = [&problem.rows, &problem.places, &problem.output].map(view_of);
        let [row_scales, bias, ids, expert_map] = problem.rescaling.map_or_else(Default::default, |rescaling| {
            let Rescaling { row_scales, bias, ids, expert_map } = rescaling;
            [Some(row_scales), bias, Some(ids), expert_map].each_ref().map(optional_view)
        });
        let (weights, rescales) = (optional_view(&problem.weights), problem.rescaling.is_some());
        let params = Combine { rows, places, weights, output, row_scales, bias, ids, expert_map, ..plan.params };
        self.prepare_auxiliary(Auxiliary::Combine { rescales }, plan.blocks, options.dependent_launch, params)
    }
}

fn activation_of(problem: &GateUpProblem) -> Activation {
    let (swiglu, hidden) = (&problem.activation, &problem.hidden);
    Activation {
        scales: optional_view(&hidden.scales),
        row_weights: optional_view(&problem.row_weights),
        limit: swiglu.limit,
        alpha: swiglu.alpha,
        beta: swiglu.beta,
        width: hidden.data.extents[2] as u32,
        scale_block: hidden.block_k,
        power_of_two: problem.power_of_two_scales.into(),
        vector: hidden.data.has_aligned_quads().into(),
        apart: 0,
        run: Divisor::new(swiglu.interleave),
    }
}
