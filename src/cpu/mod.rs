//! Runs steps on host memory, in plain threaded code.

mod activation;
mod cast;
mod element;
mod indexer;
mod k_runs;
mod moe;
mod prenorm;
mod product;
mod repack;
mod router;
mod segments;
mod threads;
mod tile;

use crate::steps::Work;
use crate::types::Result;

/// Only a product with groups along K can fail, before it writes anything.
///
/// # Safety
/// The step's views must be live host memory that nothing else writes meanwhile.
pub(crate) unsafe fn run(work: &Work, threads: usize) -> Result<()> {
    // SAFETY: the caller's duty.
    unsafe {
        match work {
            Work::Product(step) => product::product(step, threads)?,
            Work::Cast(step) => cast::cast(step, threads),
            Work::Repack(step) => repack::repack_fp4(step, threads),
            Work::Choose(step) => router::choose(step, threads),
            Work::Route(step) => moe::route(step),
            Work::Gather(step) => moe::gather(step, threads),
            Work::Activate(step) => activation::activate(step, threads),
            Work::Combine(step) => moe::combine(step, threads),
            Work::Logits(step) => indexer::indexer_logits(step, threads),
            Work::CutRequests(step) => indexer::indexer_schedule(step),
            Work::Prenorm(step) => prenorm::prenorm(step, threads),
            Work::Restage(_) | Work::AddPartials(_) | Work::GemvGateUp(_) | Work::GemvDown(_) => {
                unreachable!("only a GPU has such steps")
            }
        }
    }
    Ok(())
}
