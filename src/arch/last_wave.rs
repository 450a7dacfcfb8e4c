//! Stream-K without workspace. Where a product's last wave of tiles would leave many SMs idle, its columns become a
//! product of their own, whose plan shares them out among all the SMs, by a split of K or in smaller tiles.

use super::planner::{Choice, Planner, for_each_candidate};
use super::request::Request;
use crate::steps::product::Product;
use crate::steps::shape::Shape;
use crate::types::{Options, Path};

/// A cut lies between blocks of scales.
const CUT_STEP: u32 = 128;
/// A shorter product cannot make up for a second launch.
const LEAST_MICROSECONDS: f64 = 30.0;
/// The estimates cannot tell less from nothing.
const LEAST_GAIN: f64 = 1.02;
/// Each costs two more plans.
const CUTS_TRIED: usize = 3;

impl Planner {
    /// The column at which to cut a dense product, if any.
    pub fn last_wave(&self, product: &Product, options: &Options) -> Option<u32> {
        let request = Request::new(product.shape(), options, &self.gpu);
        self.cuts.get(&request).unwrap_or_else(|| {
            let found = cut(&request, self);
            self.cuts.insert(request, found);
            found
        })
    }
}

fn cut(request: &Request, planner: &Planner) -> Option<u32> {
    let (gpu, n) = (&planner.gpu, request.shape.n);
    let is_worth_cutting =
        |whole: &Choice| whole.kernel.tuned_for() == Some(Path::Hopper) && whole.microseconds >= LEAST_MICROSECONDS;
    let whole = planner.choose(request, None).ok().filter(is_worth_cutting)?.microseconds;
    // Each with the time that a column takes before it.
    let mut cuts = Vec::new();
    for_each_candidate(request, gpu, None, &mut |Choice { kernel, plan, microseconds }| {
        let (size, (rows, columns)) = (plan.cluster.size(), plan.grid);
        let at_once = u64::from(gpu.clusters[size as usize] * plan.per_sm);
        let waves = (u64::from(rows) * u64::from(columns)).div_ceil(at_once);
        let width = kernel.tile().columns * plan.cluster.tiles().1;
        let cut = ((waves - 1) * at_once / u64::from(rows)) as u32 * width / CUT_STEP * CUT_STEP;
        if cut > 0 {
            cuts.push((microseconds * (1.0 - 1.0 / waves as f64) / f64::from(cut), cut));
        }
    });
    cuts.sort_by(|first, second| first.0.total_cmp(&second.0));
    cuts.dedup_by_key(|(_, cut)| *cut);
    let of_columns = |n| {
        let part = Request { shape: Shape { n, ..request.shape }, ..*request };
        Some(planner.choose(&part, None).ok()?.microseconds)
    };
    let times =
        cuts.iter().take(CUTS_TRIED).filter_map(|&(_, cut)| Some((of_columns(cut)? + of_columns(n - cut)?, cut)));
    times
        .min_by(|first, second| first.0.total_cmp(&second.0))
        .filter(|(both, _)| both * LEAST_GAIN < whole)
        .map(|it| it.1)
}
