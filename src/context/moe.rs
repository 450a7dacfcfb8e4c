//! A whole mixture-of-experts layer.

use super::moe_stages::GateUpPlan;
use super::{Context, Explanation, check_workspace};
use crate::cpu;
use crate::cuda::{Device, Stream};
use crate::plan::{self, CastPlan, Plan, Request};
use crate::problem::{CastProblem, Moe, MoeProblem, Problem, Steps};
use crate::types::{Gpu, Options, Result};

/// A step that has nothing to write has no plan.
struct LayerPlan {
    problem: MoeProblem,
    routes: bool,
    cast: Option<CastPlan>,
    gate_up: Option<GateUpPlan>,
    fit: Option<CastPlan>,
    down: Option<(Plan, Request)>,
    workspace_bytes: i64,
}

impl Context {
    /// Writes each token's weighted sum over its experts of down(swiglu(gate_up(token))). It runs the stages, with a
    /// [`grouped_gemm`](Self::grouped_gemm) as the second product, into BF16 for a BF16 output and else into FP32. A forced
    /// kernel is the first product's.
    ///
    /// # Safety
    /// As for [`gemm`](Self::gemm).
    pub unsafe fn moe(&self, args: &Moe, stream: Stream) -> Result<()> {
        let options = &args.options;
        // SAFETY: the caller's duty.
        let run = |problem: &MoeProblem| unsafe {
            let on_cpu = |threads| cpu::moe(problem, threads);
            self.execute(
                problem,
                options,
                stream,
                |device, options| self.launch_layer(device, problem, options, stream),
                on_cpu,
            )
        };
        self.with_scratch(options, |scratch| MoeProblem::new(args, scratch), run)
    }

    /// As [`explain_gemm`](Self::explain_gemm), for [`moe`](Self::moe).
    pub fn explain_moe(&self, args: &Moe) -> Result<Explanation> {
        let (problem, options) = (&MoeProblem::new(args, 0)?, &args.options);
        self.explain(problem, options, |gpu| {
            let LayerPlan { routes, cast, gate_up, fit, down, workspace_bytes, .. } =
                self.plan_layer(problem, options, gpu)?;
            let steps = [
                ("The first product", gate_up.as_ref().map(|plan| plan.explain(gpu))),
                ("The second product", down.map(|(plan, request)| Explanation::of_plan(&plan, &request, gpu))),
                ("The tokens' quantiser", cast.as_ref().map(|cast| Explanation::of_cast(cast, gpu))),
                ("The rounding of the hidden values", fit.as_ref().map(|fit| Explanation::of_cast(fit, gpu))),
            ];
            let text = if routes {
                "One kernel routes, and one combines."
            } else {
                "One token needs no routing. One kernel combines."
            };
            Ok(Explanation::of_steps(text, steps, workspace_bytes, gpu))
        })
    }

    fn plan_layer(&self, routed: &MoeProblem, options: &Options, gpu: &Gpu) -> Result<LayerPlan> {
        let unforced = after_the_first(&Options { kernel: None, ..*options }, gpu);
        plan::moe::check_routing(&routed.route, gpu)?;
        let spare = options.workspace.address.wrapping_add(routed.scratch_bytes() as usize);
        // Only a gated kernel does without routing.
        let unrouted = routed.unrouted().filter(|_| gpu.is_hopper()).and_then(|problem| {
            let plan = self.plan_gate_up(&problem.gate_up, options, gpu, spare).ok()?;
            plan.steps.unfused.is_none().then_some((problem, Some(plan)))
        });
        let routes = unrouted.is_none();
        let (problem, gate_up) = match unrouted {
            Some(found) => found,
            None if routed.gate_up.is_empty() => (*routed, None),
            None => (*routed, Some(self.plan_gate_up(&routed.gate_up, &after_the_first(options, gpu), gpu, spare)?)),
        };
        let plan_cast = |cast: Option<CastProblem>| cast.map(|cast| CastPlan::new(&cast, &unforced, gpu)).transpose();
        Ok(LayerPlan {
            cast: plan_cast(problem.cast)?,
            fit: plan_cast(problem.fit.filter(|_| gate_up.is_some()))?,
            down: (!problem.down.is_empty())
                .then(|| self.plan(problem.down_on_gpu().shape, &unforced, gpu))
                .transpose()?,
            workspace_bytes: problem
                .scratch_bytes()
                .saturating_add(gate_up.as_ref().map_or(0, |plan| plan.steps.bytes)),
            problem,
            routes,
            gate_up,
        })
    }

    unsafe fn launch_layer(
        &self,
        device: &Device,
        given: &MoeProblem,
        options: &Options,
        stream: Stream,
    ) -> Result<()> {
        let LayerPlan { problem, routes, cast, gate_up, fit, down, workspace_bytes } =
            self.plan_layer(given, options, &device.gpu)?;
        check_workspace(device, given, options, workspace_bytes, stream)?;
        let (later, cast) = (&after_the_first(options, &device.gpu), problem.cast.as_ref().zip(cast.as_ref()));
        let on_the_side = cast.filter(|(_, plan)| plan::moe::routing_can_quantise(plan, options, &device.gpu));
        let route = routes.then(|| device.prepare_route(&problem.route, on_the_side, options));
        let mut route = route.transpose()?;
        route.iter_mut().for_each(|route| route.params.in_layer = 1);
        let cast = cast
            .filter(|_| on_the_side.is_none())
            .map(|(cast, plan)| device.prepare_cast(cast, plan, later.dependent_launch));
        let mut combine = device.prepare_combine(&problem.combine, later)?;
        // The second product lets the next kernel start only once the routing has ended.
        combine.params.written_early = down.is_some().into();
        let gate_up = gate_up.map(|GateUpPlan { steps, plan, request }| {
            device.prepare_gate_up(&problem.gate_up, &steps, (&plan, &request), later)
        });
        let down = down.map(|(plan, request)| device.prepare_product(&problem.down_on_gpu(), &plan, &request));
        let fit = problem.fit.zip(fit).map(|(fit, plan)| device.prepare_cast(&fit, &plan, later.dependent_launch));
        let inputs = (route, cast.transpose()?);
        let products = (gate_up.transpose()?, (fit.transpose()?, down.transpose()?));
        // SAFETY: the caller's duty.
        unsafe { device.start(&(inputs, (products, combine)), stream) }
    }
}

/// Our own kernels all wait for the one before them. But while two overlap, they could hold twice an SM budget.
fn after_the_first<'a>(options: &Options<'a>, gpu: &Gpu) -> Options<'a> {
    let has_all_sms = gpu.sms_within(options.sm_budget) == gpu.sms;
    Options { dependent_launch: options.dependent_launch || has_all_sms, ..*options }
}
