//! Picks the tile height and the cluster of the thin TF32 product.

use super::kernels::{PRENORM, PRENORM_STRIDED};
use crate::arch::launch::{Grid, Launch};
use crate::spec::params::prenorm as params;
use crate::spec::params::view::Divisor;
use crate::steps::prenorm::{Prenorm, SPLIT_BLOCK};
use crate::steps::view::param;
use crate::types::{Gpu, MAX_CLUSTER, Options, Result, unsupported};

const WARP_ROWS: u32 = 64;
const TILE_COLUMNS: u32 = 32;
/// Adding up a tile takes as long as an SM needs to load this much, and across a cluster twice that.
const TILE_OVERHEAD_BYTES: u64 = 80_000;

pub(in crate::arch) fn prenorm(step: &Prenorm, options: &Options, gpu: &Gpu) -> Result<Launch> {
    let ([splits, m, n], k) = (step.d.sizes(), step.a.sizes()[2]);
    let (sms, column_tiles) = (gpu.sms_within(options.sm_budget), n.div_ceil(TILE_COLUMNS).max(1));
    let work =
        |row_groups: u32| u64::from(m.div_ceil(row_groups * WARP_ROWS)) * u64::from(column_tiles) * u64::from(splits);
    if work(1) > 1 << 30 {
        return Err(unsupported!("d has extents {:?}, which is too large for one call", step.d.extents));
    }
    let capacity = |cluster: u32| gpu.clusters[cluster as usize].min(sms / cluster);
    let bytes_of_busiest_sm = |&(row_groups, cluster): &(u32, u32)| {
        // A warp with no live rows still leaves its share of K to the others.
        let per_element = 2 * m.min(WARP_ROWS) * row_groups + 4 * n.min(TILE_COLUMNS) * row_groups.isqrt();
        let tile = u64::from(k.div_ceil(splits).div_ceil(cluster)) * u64::from(per_element)
            + TILE_OVERHEAD_BYTES * if cluster > 1 { 2 } else { 1 };
        work(row_groups).div_ceil(capacity(cluster).into()).saturating_mul(tile)
    };
    let clusters = 1..=options.largest_cluster.unwrap_or(MAX_CLUSTER);
    let choices = clusters.flat_map(|cluster| [1, 2, 4, 8].map(|row_groups| (row_groups, cluster)));
    // Both change the order of the sum.
    let choices = choices.filter(|&(_, cluster)| capacity(cluster) > 0 && options.may_split_k());
    let (row_groups, cluster) = choices.min_by_key(bytes_of_busiest_sm).unwrap_or((1, 1));
    let k_blocks = k.div_ceil(SPLIT_BLOCK as u32);
    let [a, b, d, squares] = [step.a, step.b, step.d, step.squares].map(param);
    let params = params::Prenorm {
        a,
        b,
        d,
        squares,
        m,
        n,
        k,
        split_blocks: k_blocks / splits,
        longer_splits: k_blocks % splits,
        row_groups,
        cluster,
        work: work(row_groups) as u32,
        splits: Divisor::new(splits),
        column_tiles: Divisor::new(column_tiles),
    };
    let is_aligned = [&step.a, &step.b].iter().all(|view| view.rows_are_contiguous() && view.rows_are_aligned(16));
    let kernel = if is_aligned && k.is_multiple_of(8) { PRENORM } else { PRENORM_STRIDED };
    let launch = kernel.launch(params.work.min(capacity(cluster)) * cluster, options, params);
    Ok(Launch { grid: Grid { cluster, ..launch.grid }, ..launch })
}
