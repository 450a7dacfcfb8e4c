//! Cuts up the work of a mixture-of-experts layer's small kernels. kernels/moe says what a piece of work is for each.

use super::cast::{cut_up, has_aligned_runs};
use super::kernels::{self, AUXILIARY_STATIC_BYTES};
use super::launch::{count_work, most_blocks};
use crate::arch::launch::{Grid, Launch};
use crate::spec::params::moe as params;
use crate::spec::params::view::{AUXILIARY_THREADS, Divisor};
use crate::steps::cast::{Cast, CastKind};
use crate::steps::moe::{Activate, ActivateBackward, Combine, Gather, Identities, Rescaling, Route, SharedGate};
use crate::steps::router::Choose;
use crate::steps::view::{View, param};
use crate::types::{Gpu, Options, Result, unsupported};

/// Then the routing kernel's spare blocks quantise the tokens, which saves a launch.
pub(crate) fn routing_can_quantize(cast: &Cast, options: &Options, gpu: &Gpu) -> bool {
    matches!(cast.kind, CastKind::Quantize(_)) && has_aligned_runs(cast) && gpu.has_all_sms(options.sm_budget)
}

pub(in crate::arch) fn choose(step: &Choose, options: &Options, gpu: &Gpu) -> Launch {
    let blocks = step.ids.sizes()[1].div_ceil(AUXILIARY_THREADS / 32);
    let params = step.param();
    let kernel =
        if params.lane_experts <= kernels::FEW_LANE_EXPERTS { kernels::CHOOSE } else { kernels::CHOOSE_OF_MANY };
    kernel.launch(blocks.min(most_blocks(options, gpu)), options, params)
}

pub(in crate::arch) fn route(step: &Route, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let ([_, tokens, top_k], experts) = (step.ids.sizes(), step.offsets.sizes()[2] - 1);
    // Two counters for each expert, and for the skipped choices.
    let shared_bytes = 8 * (experts + 1);
    if shared_bytes > gpu.shared_bytes.saturating_sub(AUXILIARY_STATIC_BYTES) {
        let (name, bytes) = (&gpu.name, gpu.shared_bytes);
        return Err(unsupported!(
            "routing {experts} experts takes 8 bytes each of shared memory, but {name} has {bytes}"
        ));
    }
    let choices = tokens * top_k;
    let chunk = choices.div_ceil(gpu.sms_within(options.sm_budget)).max(1).next_multiple_of(AUXILIARY_THREADS);
    let blocks = choices.div_ceil(chunk).max(1);
    let cast = step.tokens.map(|cast| cut_up(&cast, options, gpu)).transpose()?;
    let (spare_blocks, tokens) = cast.map(|(_, blocks, params)| (blocks, params)).unwrap_or_default();
    let [ids, offsets, sources, places] = [step.ids, step.offsets, step.sources, step.places].map(param);
    let [expert_map, weights, row_weights] = [step.expert_map, step.weights, step.row_weights].map(param);
    let params = params::Route {
        ids,
        expert_map,
        weights,
        offsets,
        sources,
        places,
        row_weights,
        segments: step.segments.map_or(0, |segments| segments.address),
        choices,
        experts,
        maps_ids: step.expert_map.is_some().into(),
        mapped_ids: step.expert_map.map_or(0, |map| map.sizes()[2]),
        blocks,
        chunk,
        in_layer: step.in_layer.into(),
        packed_ids: (step.ids.is_packed() && step.ids.address.is_multiple_of(16)).into(),
        sources_are_choices: step.sources_are_choices.into(),
        top_k: Divisor::new(top_k.max(1)),
        tokens,
    };
    let launch = kernels::ROUTE.launch(blocks + spare_blocks, options, params);
    Ok(Launch { grid: Grid { shared_bytes, ..launch.grid }, ..launch })
}

pub(in crate::arch) fn gather(Gather { sources, from, to }: &Gather, options: &Options, gpu: &Gpu) -> Launch {
    let (rows, [_, tokens, columns]) = (sources.sizes()[2], from.data.sizes());
    let has_whole_rows = from.k() * from.data.dtype.bytes() % 16 == 0;
    let vector = (has_whole_rows
        && from.data.rows_are_contiguous()
        && [from, to].iter().all(|side| side.data.rows_are_aligned(16)))
    .into();
    let scale_columns = from.scales.map_or(0, |_| columns.div_ceil(from.block_k));
    let [sources, data, scales, data_to, scales_to] =
        [Some(*sources), Some(from.data), from.scales, Some(to.data), to.scales].map(param);
    let params = params::Gather {
        sources,
        data,
        scales,
        data_to,
        scales_to,
        rows,
        tokens,
        columns,
        scale_columns,
        vector,
        _gap: 0,
    };
    kernels::GATHER.launch(rows.div_ceil(AUXILIARY_THREADS / 32).min(most_blocks(options, gpu)), options, params)
}

pub(in crate::arch) fn activate(step: &Activate, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let hidden = step.activation.hidden.data;
    let (per_row, rows) = (hidden.sizes()[2].div_ceil(128), hidden.sizes()[1]);
    let experts = step.offsets.map_or(0, |offsets| offsets.sizes()[2] - 1);
    let (work, per_row) =
        (count_work([1, rows.div_ceil(params::ACTIVATED_ROWS), per_row], hidden.sizes())?, Divisor::new(per_row));
    let (activation, sums, hidden, offsets) =
        (step.activation.param(), param(step.gate_up), param(hidden), param(step.offsets));
    // Each warp first reads all the offsets, so there are fewer blocks.
    let blocks = work.div_ceil(AUXILIARY_THREADS / 32).min(gpu.most_blocks(options.sm_budget, 8));
    Ok(kernels::ACTIVATE.launch(
        blocks,
        options,
        params::Activate { activation, sums, hidden, offsets, rows, experts, work, per_row },
    ))
}

pub(in crate::arch) fn activate_backward(step: &ActivateBackward, options: &Options, gpu: &Gpu) -> Launch {
    let (Activate { gate_up, offsets, activation, .. }, rows) = (step.forward, step.of_hidden.sizes()[1]);
    let matrices = [gate_up, activation.hidden.data, step.of_hidden, step.of_gate_up];
    let vector =
        (activation.swiglu.interleave.is_multiple_of(4) && matrices.iter().all(View::has_aligned_quads)).into();
    let forward = params::Activate {
        activation: activation.param(),
        sums: param(gate_up),
        hidden: param(step.writes_hidden.then_some(activation.hidden.data)),
        offsets: param(offsets),
        rows,
        experts: offsets.map_or(0, |offsets| offsets.sizes()[2] - 1),
        ..Default::default()
    };
    let [of_hidden, of_sums, of_weights] = [Some(step.of_hidden), Some(step.of_gate_up), step.of_weights].map(param);
    let blocks = rows.div_ceil(AUXILIARY_THREADS / 32).min(gpu.most_blocks(options.sm_budget, 16));
    kernels::ACTIVATE_BACKWARD.launch(
        blocks,
        options,
        params::ActivateBackward { forward, of_hidden, of_sums, of_weights, vector, _gap: 0 },
    )
}

pub(in crate::arch) fn combine(step: &Combine, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let [_, tokens, width] = step.output.sizes();
    let per_token = width.div_ceil(4 * AUXILIARY_THREADS);
    let work = count_work([1, tokens, per_token], step.output.sizes())?;
    let of_rescaling =
        |Rescaling { row_scales, bias, ids, expert_map }| [Some(row_scales), bias, Some(ids), expert_map].map(param);
    let [row_scales, bias, ids, expert_map] = step.rescaling.map(of_rescaling).unwrap_or_default();
    let params = params::Combine {
        rows: param(step.rows),
        places: param(step.places),
        weights: param(step.weights),
        output: param(step.output),
        row_count: step.rows.sizes()[1],
        top_k: step.places.sizes()[2],
        width,
        vector: (step.rows.has_aligned_quads() && step.output.has_aligned_quads()).into(),
        experts: step.places_are_ids_of,
        discards_rows: (step.consumes_rows && step.rows.rows_are_aligned(128) && width.is_multiple_of(64)).into(),
        written_early: step.is_written_early.into(),
        work,
        per_token: Divisor::new(per_token),
        row_scales,
        bias,
        ids,
        expert_map,
        others: params::OtherTerms {
            shared: param(step.shared.map(|shared| shared.results)),
            shared_scales: param(step.shared.and_then(|shared| shared.row_scales)),
            shared_bias: param(step.shared.and_then(|shared| shared.bias)),
            ..other_terms(step.identities, step.shared.and_then(|shared| shared.gate))
        },
        _gap: 0,
    };
    let kernel = match (step.rescaling, step.identities.is_some() || step.shared.is_some()) {
        (Some(_), _) => kernels::RESCALE_AND_COMBINE,
        (None, true) => kernels::COMBINE_WITH_OTHERS,
        (None, false) => kernels::COMBINE,
    };
    Ok(kernel.launch(work.min(most_blocks(options, gpu)), options, params))
}

/// But for the shared experts' results.
pub(super) fn other_terms(identities: Option<Identities>, gate: Option<SharedGate>) -> params::OtherTerms {
    let (tokens, shared_gate) =
        (identities.map(|them| them.tokens).or(gate.map(|gate| gate.tokens)), gate.map(|gate| gate.weights));
    params::OtherTerms {
        identities: identities.map_or(0, |them| them.count),
        first_identity: identities.map_or(0, |them| them.first_id),
        tokens: param(tokens),
        ids: param(identities.map(|them| them.ids)),
        weights: param(identities.map(|them| them.weights)),
        shared_gate: param(shared_gate),
        vector: tokens.iter().chain(&shared_gate).all(|view| view.has_aligned_quads()).into(),
        ..Default::default()
    }
}
