//! The launch of each kind of step.

use super::auxiliary::{cast, gemv, indexer, moe, prenorm, staging, streams};
use super::launch::Launch;
use super::planner::{Choice, Planner};
use super::request::Request;
use crate::steps::product::Product;
use crate::steps::{Step, Work};
use crate::types::{Options, Result};

pub(super) fn plan_of(product: &Product, options: &Options, planner: &Planner) -> Result<(Choice, Request)> {
    let request = Request::new(product.shape(), options, &planner.gpu);
    Ok((planner.choose(&request, options.kernel)?, request))
}

pub(crate) fn launch_of(Step { work, options }: &Step, planner: &Planner) -> Result<Launch> {
    let gpu = &planner.gpu;
    let of_product = |product: &Product| {
        plan_of(product, options, planner)
            .map(|(Choice { kernel, plan, .. }, request)| kernel.launch(&plan, &request, &product.in_blocks()))
    };
    match work {
        Work::Product(product) => of_product(product),
        Work::Restage(step) => staging::restage(step, of_product(&step.product)?.maps, options, gpu),
        Work::AddPartials(step) => Ok(staging::add_partials(step, options, gpu)),
        Work::Cast(step) => cast::cast(step, options, gpu),
        Work::QuantizeOutput(step) => cast::quantize_output(step, options, gpu),
        Work::ZeroCount(count) => Ok(cast::zero_count(count, options)),
        Work::Repack(step) => cast::repack(step, options, gpu),
        Work::Choose(step) => Ok(moe::choose(step, options, gpu)),
        Work::Route(step) => moe::route(step, options, gpu),
        Work::Gather(step) => Ok(moe::gather(step, options, gpu)),
        Work::Activate(step) => moe::activate(step, options, gpu),
        Work::ActivateBackward(step) => Ok(moe::activate_backward(step, options, gpu)),
        Work::Combine(step) => moe::combine(step, options, gpu),
        Work::GemvGateUp(step) => Ok(gemv::gate_up(step, options, gpu)),
        Work::GemvDown(step) => Ok(gemv::down(step, options, gpu)),
        Work::Logits(step) => indexer::logits(step, options, gpu),
        Work::FoldFp4(step) => indexer::fold_fp4(step, options, gpu),
        Work::CutRequests(step) => Ok(indexer::cut_requests(step, options)),
        Work::Prenorm(step) => prenorm::prenorm(step, options, gpu),
        Work::MixStreams(step) => streams::mix(step, options, gpu),
        Work::CollapseStreams(step) => Ok(streams::collapse(step, options, gpu)),
    }
}
