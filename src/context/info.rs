//! What the library tells about itself, a context and a plan.

use super::Context;
use crate::catalog::auxiliary::Auxiliary;
use crate::catalog::kernel::Family;
use crate::cuda::{Driver, facts};
use crate::plan::{self, CastPlan, IndexerPlan, Plan, PrenormPlan, Request};
use crate::problem::Staged;
use crate::types::{Gpu, Path, Result};

pub(super) const CPU_PATH: &str = "cpu";
const NO_PATH: &str = "none";

/// The number of GPUs. This starts the driver, so do not call it before a fork.
pub fn device_count() -> Result<u32> {
    Driver::start()?.device_count()
}

/// The newest CUDA version that the driver runs, as major and minor. This starts the driver.
pub fn driver_version() -> Result<(u32, u32)> {
    Driver::start()?.version()
}

/// Describes a GPU without making a context on it, which would take some of its memory. This starts the driver.
pub fn device_info(device: u32) -> Result<ContextInfo> {
    let (driver, handle) = facts::find(device)?;
    Ok(ContextInfo::of_gpu(&facts::describe(driver, handle)?.on_path(Path::from_environment()?)?))
}

fn path_of(gpu: &Gpu) -> &'static str {
    gpu.path.map_or(NO_PATH, Path::name)
}

/// The device behind a context.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContextInfo {
    /// The card's name, or `CPU`.
    pub name: String,
    /// Its kernels: the name of a [`Path`], `cpu`, or `none` for a card that is not supported.
    pub path: &'static str,
    /// Major and minor; zeros for the CPU.
    pub compute_capability: (u32, u32),
    /// 0 for the CPU.
    pub sm_count: u32,
}

impl ContextInfo {
    fn of_gpu(gpu: &Gpu) -> Self {
        Self { name: gpu.name.clone(), path: path_of(gpu), compute_capability: gpu.capability, sm_count: gpu.sms }
    }
}

impl Context {
    /// Describes the device.
    pub fn info(&self) -> ContextInfo {
        let cpu = || ContextInfo { name: "CPU".to_owned(), path: CPU_PATH, compute_capability: (0, 0), sm_count: 0 };
        self.gpu().map_or_else(cpu, ContextInfo::of_gpu)
    }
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
    fn new(path: &'static str, kernel: String, text: String) -> Self {
        Self { path, kernel, slow: false, workspace_bytes: 0, estimated_microseconds: 0.0, text }
    }

    pub(super) fn of_cpu() -> Self {
        Self::new(CPU_PATH, CPU_PATH.to_owned(), "Plain threaded code on host memory.".to_owned())
    }

    pub(super) fn of_nothing() -> Self {
        Self::new(NO_PATH, NO_PATH.to_owned(), "The output is empty, so nothing is launched.".to_owned())
    }

    pub(super) fn of_cast(plan: &CastPlan, gpu: &Gpu) -> Self {
        let name = plan.kernel.name();
        if plan.kernel == Auxiliary::FitRows {
            return Self::new(path_of(gpu), name, "It scales each row that would not fit FP16.".to_owned());
        }
        if plan.kernel != Auxiliary::QuantizeBlocks {
            return Self::new(path_of(gpu), name, "It reads each value once.".to_owned());
        }
        let text = "It reads each value twice. One pass takes aligned, contiguous rows in blocks of 1x16, 1x32, ... or 1x512, \
                    and for E4M3 also 128x128 or 128x1.";
        Self { slow: true, ..Self::new(path_of(gpu), name, text.to_owned()) }
    }

    pub(super) fn of_prenorm(plan: &PrenormPlan, gpu: &Gpu) -> Self {
        let (rows, cluster) = (64 * plan.params.row_groups, plan.params.cluster);
        let text = format!("Tiles of {rows} rows on {} blocks, in clusters of {cluster} that split K.", plan.blocks);
        if plan.kernel == (Auxiliary::Prenorm { vector: true }) {
            return Self::new(path_of(gpu), plan.kernel.name(), text);
        }
        let text = text + "\nIt reads single elements: wide loads take contiguous, aligned rows and K a multiple of 8.";
        Self { slow: true, ..Self::new(path_of(gpu), plan.kernel.name(), text) }
    }

    pub(super) fn of_indexer(plan: &IndexerPlan, gpu: &Gpu) -> Self {
        let text = format!("{} blocks, each with up to {} queries at a time.", plan.blocks, plan.params.unit_rows);
        Self::new(path_of(gpu), plan.kernel.name(), text)
    }

    pub(super) fn with_staging(self, staged: &Staged) -> Self {
        let step = match staged.restaged {
            [false, false] => {
                format!("Another kernel adds up {} partial sums in workspace.", staged.product.shape.batches)
            }
            [true, true] => "Another kernel first copies a and b into workspace, with K contiguous.".to_owned(),
            [is_a, _] => format!(
                "Another kernel first copies {} into workspace, with K contiguous.",
                if is_a { 'a' } else { 'b' }
            ),
        };
        // Groups along K have no quicker way, but another operand could have been stored with K contiguous.
        let slow = self.slow || (!staged.has_partials && staged.product.group_scales.is_none());
        // The cost model knows only the product.
        let text = format!("{}\n{step}", self.text);
        Self { workspace_bytes: staged.bytes as u64, slow, estimated_microseconds: 0.0, text, ..self }
    }

    pub(super) fn after_cast(self, plan: &CastPlan, workspace_bytes: i64, gpu: &Gpu) -> Self {
        let cast = Self::of_cast(plan, gpu);
        let verb = if plan.kernel == Auxiliary::RoundTokens { "rounds" } else { "quantises" };
        let text = format!("{}\nAnother kernel first {verb} a into workspace. {}", self.text, cast.text);
        Self { workspace_bytes: workspace_bytes as u64, slow: self.slow || cast.slow, text, ..self }
    }

    /// It takes its kernel from the first of them that runs.
    pub(super) fn of_steps<const N: usize>(
        text: &str,
        steps: [(&str, Option<Self>); N],
        workspace_bytes: i64,
        gpu: &Gpu,
    ) -> Self {
        let mut whole = Self::new(path_of(gpu), String::new(), text.to_owned());
        for (name, step) in steps.into_iter().filter_map(|(name, step)| Some((name, step?))) {
            whole.text += &format!("\n{name} is {}. {}", step.kernel, step.text.replace('\n', " "));
            whole.slow |= step.slow;
            whole.path = if step.path == path_of(gpu) { whole.path } else { step.path };
            whole.kernel = if whole.kernel.is_empty() { step.kernel } else { whole.kernel };
        }
        Self { workspace_bytes: workspace_bytes as u64, ..whole }
    }

    pub(super) fn of_plan(plan: &Plan, request: &Request, gpu: &Gpu) -> Self {
        // On other cards, the cost model only ranks the kernels.
        let estimated_microseconds = if gpu.capability == (9, 0) { plan.microseconds } else { 0.0 };
        let whole = Self::new(path_of(gpu), plan.to_string(), plan::describe(plan, request));
        let whole = Self { estimated_microseconds, ..whole };
        if plan.kernel().family != Family::Portable {
            return whole;
        }
        let (shape, path) = (&request.shape, if gpu.is_hopper() { Path::Portable.name() } else { whole.path });
        let why_portable = match shape.obstacle {
            _ if !gpu.is_hopper() => None,
            _ if shape.format.is_gguf() => Some("the tuned kernels do not read GGUF weights".to_owned()),
            obstacle => Some(obstacle.map_or_else(|| "it was forced".to_owned(), |obstacle| obstacle.to_string())),
        };
        let untold = shape.misalignment.filter(|_| why_portable.is_none() || shape.format.is_gguf());
        let reasons = [
            why_portable.map(|why| format!("\nThis is the slower portable kernel, because {why}.")),
            untold.map(|obstacle| format!("\nIts loads are slower, because {obstacle}.")),
        ];
        let reasons: String = reasons.into_iter().flatten().collect();
        Self { path, slow: !reasons.is_empty(), text: whole.text + &reasons, ..whole }
    }
}
