//! The launches of a hyper-connection's own kernels.

use super::kernels::{COLLAPSE_STREAMS, MIX_STREAMS};
use super::launch::{count_work, most_blocks};
use crate::arch::launch::Launch;
use crate::spec::params::streams as params;
use crate::spec::params::view::{AUXILIARY_THREADS, Divisor};
use crate::steps::streams::{CollapseStreams, MixStreams};
use crate::steps::view::{View, param};
use crate::types::{Gpu, Options, Result};

pub(in crate::arch) fn mix(step: &MixStreams, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let [tokens, _, width] = step.x.sizes();
    let work = count_work([1, tokens, width.div_ceil(4)], step.residual.sizes())?;
    let vector = [step.x, step.residual, step.new_residual].iter().all(View::has_aligned_quads).into();
    let [x, residual, post_mix, comb_mix, new_residual] =
        [step.x, step.residual, step.post_mix, step.comb_mix, step.new_residual].map(param);
    let per_token = Divisor::new(width.div_ceil(4));
    let params = params::MixStreams { x, residual, post_mix, comb_mix, new_residual, width, vector, work, per_token };
    Ok(MIX_STREAMS.launch(work.div_ceil(AUXILIARY_THREADS).min(most_blocks(options, gpu)), options, params))
}

pub(in crate::arch) fn collapse(step: &CollapseStreams, options: &Options, gpu: &Gpu) -> Launch {
    let [tokens, _, width] = step.y.sizes();
    let params = params::CollapseStreams {
        products: param(step.products),
        squares: param(step.squares),
        residual: param(step.residual),
        mix_scales: param(step.mix_scales),
        mix_biases: param(step.mix_biases),
        norm_weights: param(step.norm_weights),
        pre_mix: param(step.pre_mix),
        new_pre_mix: param(step.new_pre_mix),
        new_post_mix: param(step.new_post_mix),
        new_comb_mix: param(step.new_comb_mix),
        y: param(step.y),
        settings: step.settings,
        tokens,
        width,
        splits: step.products.sizes()[0],
        vector: [step.residual, step.norm_weights, step.y].iter().all(View::has_aligned_quads).into(),
        _gap: 0,
    };
    COLLAPSE_STREAMS.launch(tokens.min(most_blocks(options, gpu)), options, params)
}
