//! Runs steps on host memory, in threads.

mod activation;
mod activation_backward;
mod cast;
mod decoder;
mod element;
mod gguf;
mod indexer;
mod integers;
mod k_runs;
mod lanes;
mod moe;
mod output;
mod prenorm;
mod product;
mod repack;
mod router;
mod rows;
mod segments;
mod streams;
mod threads;
mod tile;

pub(crate) use output::random_bits;

use crate::steps::{Step, Work};
use crate::types::Result;

/// Only a product with groups along K can fail, before it writes anything.
///
/// # Safety
/// The step's views must be live host memory that nothing else writes meanwhile.
pub(crate) unsafe fn run(Step { work, options }: &Step, threads: usize) -> Result<()> {
    // SAFETY: the caller's duty.
    unsafe {
        match work {
            Work::Product(step) => product::product(step, options.may_split_k(), threads)?,
            Work::Cast(step) => cast::cast(step, threads),
            Work::QuantizeOutput(step) => output::quantize_output(step, threads),
            Work::ZeroCount(count) => element::store_integer_at(count, 0, 0, 0),
            Work::Repack(step) if step.reorders_fp4 => repack::repack_fp4(step, threads),
            Work::Repack(step) => repack::copy_rows(step, threads),
            Work::Choose(step) => router::choose(step, threads),
            Work::Route(step) => moe::route(step),
            Work::Gather(step) => moe::gather(step, threads),
            Work::Activate(step) => activation::activate(step, threads),
            Work::ActivateBackward(step) => activation_backward::activate_backward(step, threads),
            Work::Combine(step) => moe::combine(step, threads),
            Work::Logits(step) => indexer::indexer_logits(step, threads),
            Work::CutRequests(step) => indexer::indexer_schedule(step),
            Work::Prenorm(step) => prenorm::prenorm(step, threads),
            Work::MixStreams(step) => streams::mix(step, threads),
            Work::CollapseStreams(step) => streams::collapse(step, threads),
            Work::FoldFp4(_) | Work::Restage(_) | Work::AddPartials(_) | Work::GemvGateUp(_) | Work::GemvDown(_) => {
                unreachable!("only a GPU has such steps")
            }
        }
    }
    Ok(())
}
