//! A list of steps in words.

use super::auxiliary::kernels::Auxiliary;
use super::plan::Cluster;
use super::planner::{Choice, Planner, tuned_kernels};
use super::steps::{launch_of, plan_of};
use crate::steps::moe::Unfused;
use crate::steps::product::Product;
use crate::steps::shape::{Fusion, Obstacle, Shape};
use crate::steps::{Step, Work};
use crate::types::{Gpu, Options, Path, Result};

const NO_PATH: &str = "none";

pub(crate) fn path_of(gpu: &Gpu) -> &'static str {
    gpu.path.map_or(NO_PATH, Path::name)
}

/// How a call would run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Explanation {
    /// The name of a [`Path`], `cpu`, or `none` when the output is empty.
    pub path: &'static str,
    /// The kernel and its settings. Those of a product are in the form that forces them.
    pub kernel: String,
    /// The call takes a slower kernel, or more of them, than it would with other types or layouts. `text` says why.
    pub slow: bool,
    /// The workspace that the caller must supply.
    pub workspace_bytes: u64,
    /// The cost model's estimate; 0 where it has none.
    pub estimated_microseconds: f64,
    /// The plan in words.
    pub text: String,
}

impl Explanation {
    pub(crate) fn new(path: &'static str, kernel: &str, text: String) -> Self {
        Self { path, kernel: kernel.to_owned(), slow: false, workspace_bytes: 0, estimated_microseconds: 0.0, text }
    }
}

/// The call goes by the kernel of its main step.
pub(crate) fn explain(steps: &[Step], main: usize, workspace_bytes: u64, planner: &Planner) -> Result<Explanation> {
    let part = |(index, step): (usize, &Step)| match &step.work {
        // C has room for the plan of one.
        Work::Product(product) => of_product(product, &step.options, planner, index == main),
        _ => of_auxiliary(step, planner),
    };
    let parts = steps.iter().enumerate().map(part).collect::<Result<Vec<_>>>()?;
    let Some(main) = parts.get(main) else {
        return Ok(Explanation::new(NO_PATH, NO_PATH, "The output is empty, so nothing is launched.".to_owned()));
    };
    let line = |(number, Explanation { kernel, text, .. }): (usize, &Explanation)| {
        format!("{number}. {}: {}", kernel.split(',').next().unwrap_or(kernel), text.replace('\n', " "))
    };
    let text =
        if parts.len() == 1 { main.text.clone() } else { (1..).zip(&parts).map(line).collect::<Vec<_>>().join("\n") };
    // It goes first, since C has room for only so much.
    let text = planner.gpu.demotion.iter().cloned().chain([text]).collect::<Vec<_>>().join("\n");
    // The cost model knows only a product, and these take much of the time beside one.
    let is_large = |step: &Step| {
        matches!(step.work, Work::Restage(_) | Work::AddPartials(_) | Work::Combine(_) | Work::QuantizeOutput(_))
    };
    let products = steps.iter().zip(&parts).filter(|(step, _)| matches!(step.work, Work::Product(_)));
    let of_products = products.fold(0.0, |sum, (_, part)| sum + part.estimated_microseconds);
    Ok(Explanation {
        path: parts.iter().map(|part| part.path).find(|&path| path != path_of(&planner.gpu)).unwrap_or(main.path),
        kernel: main.kernel.clone(),
        slow: parts.iter().any(|part| part.slow),
        workspace_bytes,
        estimated_microseconds: if steps.iter().any(is_large) { 0.0 } else { of_products },
        text,
    })
}

fn of_auxiliary(step: &Step, planner: &Planner) -> Result<Explanation> {
    let launch = launch_of(step, planner)?;
    let kernel = Auxiliary::named(&launch.program);
    let (remark, slow) = match &step.work {
        Work::Activate(step) => (
            format!(" That is a kernel of its own, because {}.", step.unfused),
            !matches!(step.unfused, Unfused::Portable | Unfused::Quicker),
        ),
        // Groups along K have no quicker way, but another operand could have been stored with K contiguous.
        Work::Restage(step) => {
            let copied = match step.copies {
                [true, true] => "a and b",
                [true, _] => "a",
                _ => "b",
            };
            (format!(" It copies {copied}."), step.groups.is_none())
        }
        Work::AddPartials(step) => (format!(" There are {} partial sums.", step.partials.extents[0]), false),
        Work::Route(step) if step.tokens.is_some() => (" Spare blocks quantise the tokens.".to_owned(), false),
        _ if launch.grid.cluster > 1 => (format!(" Clusters of {} blocks split K.", launch.grid.cluster), false),
        _ => (String::new(), false),
    };
    let whole = Explanation::new(path_of(&planner.gpu), kernel.name, format!("{}{remark}", kernel.does));
    Ok(Explanation { slow: slow || kernel.is_slow, ..whole })
}

fn of_product(product: &Product, options: &Options, planner: &Planner, in_full: bool) -> Result<Explanation> {
    let ((choice, request), gpu) = (plan_of(product, options, planner)?, &planner.gpu);
    let shape = &request.shape;
    let tuned = tuned_kernels(shape.format, gpu).next();
    let (obstacle, is_untuned) = (tuned.and_then(|kernel| kernel.obstacle(shape)), tuned.is_none());
    // Where no layout would bring a tuned kernel, the portable one is the path's own.
    let falls_back = choice.kernel.tuned_for().is_none() && !is_untuned && obstacle != Some(Obstacle::KGroups);
    let why_portable = falls_back.then(|| obstacle.map_or("it was forced".to_owned(), |obstacle| obstacle.to_string()));
    let reasons = [
        why_portable.map(|why| format!("This is the slower portable kernel, because {why}.")),
        shape.misalignment.filter(|_| is_untuned).map(|obstacle| format!("Its loads are slower, because {obstacle}.")),
    ];
    let slow = reasons.iter().any(Option::is_some);
    let text = describe(&choice, shape)
        .into_iter()
        .take(if in_full { usize::MAX } else { 1 })
        .chain(reasons)
        .flatten()
        .collect::<Vec<_>>()
        .join("\n");
    let path = if falls_back { Path::Portable.name() } else { path_of(gpu) };
    // On other cards, the cost model only ranks the kernels.
    let estimated_microseconds =
        if gpu.capability == (9, 0) && gpu.path != Some(Path::Sm120) { choice.microseconds } else { 0.0 };
    Ok(Explanation { slow, estimated_microseconds, ..Explanation::new(path, &choice.to_string(), text) })
}

fn describe(Choice { kernel, plan, .. }: &Choice, shape: &Shape) -> [Option<String>; 7] {
    let (rows, columns) = (kernel.tile().rows, kernel.tile().columns);
    let tiles = (f64::from(shape.matrices()) * shape.row_tiles(rows) * f64::from(shape.n.div_ceil(columns))).round();
    let shared = |what| Some(format!("Pairs of blocks share {what}."));
    [
        Some(format!("Tiles of {rows}x{columns}: {tiles}, on {} blocks.", plan.blocks)),
        shape.grouping.map(|it| {
            format!(
                "That is for {} groups of about {} rows; the device counts the real ones.",
                it.groups, it.expected_rows
            )
        }),
        Some(format!("Each block has {} stages in {} bytes of shared memory.", plan.stages, plan.shared.bytes)),
        matches!(shape.fusion, Fusion::Quantizer { .. }).then(|| {
            format!("The kernel {} a as it loads it.", if shape.format.parts() == 0 { "rounds" } else { "quantises" })
        }),
        matches!(shape.fusion, Fusion::QuantizedOutput { .. })
            .then(|| "The kernel quantises d as it stores it.".to_owned()),
        match plan.cluster {
            Cluster::Alone => None,
            Cluster::ShareWeights => shared("their loads of the weights"),
            Cluster::ShareTokens => shared("their loads of the tokens"),
            Cluster::ShareEither => shared("the loads they have in common"),
            Cluster::Split(splits) => {
                Some(format!("Clusters of {splits} blocks split K, and add up in shared memory."))
            }
        },
        kernel.remark(plan, shape),
    ]
}
