//! What the library tells about itself, a context and a plan.

use super::Context;
use crate::catalog::auxiliary::Auxiliary;
use crate::catalog::kernel::Family;
use crate::cuda::{Driver, facts};
use crate::plan::{self, CastPlan, IndexerPlan, Plan, PrenormPlan, Request};
use crate::problem::Staged;
use crate::types::{Gpu, Result};

pub(super) const CPU_PATH: &str = "cpu";
const TUNED_PATH: &str = "hopper";
const GENERAL_PATH: &str = "general";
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
    Ok(ContextInfo::of_gpu(&facts::describe(driver, handle)?))
}

/// The device behind a context.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ContextInfo {
    /// The card's name, or `CPU`.
    pub name: String,
    /// The best kernels it has: `hopper`, `cpu`, or `none` for a card that is not supported.
    pub path: &'static str,
    /// Major and minor; zeros for the CPU.
    pub compute_capability: (u32, u32),
    /// 0 for the CPU.
    pub sm_count: u32,
}

impl ContextInfo {
    fn of_gpu(gpu: &Gpu) -> Self {
        let path = if gpu.is_hopper() { TUNED_PATH } else { NO_PATH };
        Self { name: gpu.name.clone(), path, compute_capability: gpu.capability, sm_count: gpu.sms }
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
    /// `hopper`, `general`, `cpu`, or `none` when the output is empty.
    pub path: &'static str,
    /// The kernel and its settings, in the form that forces them.
    pub kernel: String,
    /// The call takes a slower kernel than the device's best. `text` says why.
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

    pub(super) fn of_cast(plan: &CastPlan) -> Self {
        let name = plan.kernel.name();
        if plan.kernel == Auxiliary::QuantizeRows {
            return Self::new(TUNED_PATH, name, "It reads each value once.".to_owned());
        }
        let text =
            "It reads each value twice. One pass takes aligned, contiguous rows in blocks of 1x16, 1x32, ... or 1x512.";
        Self { slow: true, ..Self::new(GENERAL_PATH, name, text.to_owned()) }
    }

    pub(super) fn of_prenorm(plan: &PrenormPlan) -> Self {
        let (rows, cluster) = (64 * plan.params.row_groups, plan.params.cluster);
        let text = format!("Tiles of {rows} rows on {} blocks, in clusters of {cluster} that split K.", plan.blocks);
        if plan.kernel == (Auxiliary::Prenorm { vector: true }) {
            return Self::new(TUNED_PATH, plan.kernel.name(), text);
        }
        let text = text + "\nIt reads single elements: wide loads take contiguous, aligned rows and K a multiple of 8.";
        Self { slow: true, ..Self::new(GENERAL_PATH, plan.kernel.name(), text) }
    }

    pub(super) fn of_indexer(plan: &IndexerPlan) -> Self {
        let text = format!("{} blocks, each with up to {} queries at a time.", plan.blocks, plan.params.unit_rows);
        Self::new(TUNED_PATH, plan.kernel.name(), text)
    }

    pub(super) fn with_staging(self, staged: &Staged) -> Self {
        let step = match staged.repacked {
            [false, false] => {
                format!("Another kernel adds up {} partial sums in workspace.", staged.product.shape.batches)
            }
            [true, true] => "Another kernel first copies a and b into workspace, with K contiguous.".to_owned(),
            [is_a, _] => format!(
                "Another kernel first copies {} into workspace, with K contiguous.",
                if is_a { 'a' } else { 'b' }
            ),
        };
        Self { workspace_bytes: staged.bytes as u64, text: format!("{}\n{step}", self.text), ..self }
    }

    pub(super) fn after_cast(self, plan: &CastPlan, workspace_bytes: i64) -> Self {
        let cast = Self::of_cast(plan);
        let text = format!("{}\nAnother kernel first quantises a into workspace. {}", self.text, cast.text);
        Self { workspace_bytes: workspace_bytes as u64, slow: self.slow || cast.slow, text, ..self }
    }

    /// It takes its kernel from the first of them that runs.
    pub(super) fn of_steps<const N: usize>(text: &str, steps: [(&str, Option<Self>); N], workspace_bytes: i64) -> Self {
        let mut whole = Self::new(TUNED_PATH, String::new(), text.to_owned());
        for (name, step) in steps.into_iter().filter_map(|(name, step)| Some((name, step?))) {
            whole.text += &format!("\n{name} is {}. {}", step.kernel, step.text.replace('\n', " "));
            whole.slow |= step.slow;
            whole.path = if step.path == GENERAL_PATH { GENERAL_PATH } else { whole.path };
            whole.kernel = if whole.kernel.is_empty() { step.kernel } else { whole.kernel };
        }
        Self { workspace_bytes: workspace_bytes as u64, ..whole }
    }

    pub(super) fn of_plan(plan: &Plan, request: &Request) -> Self {
        let tuned = Self::new(TUNED_PATH, plan.to_string(), plan::describe(plan, request));
        match plan.kernel().family {
            Family::General => Self { path: GENERAL_PATH, slow: true, ..tuned },
            _ => Self { estimated_microseconds: plan.microseconds, ..tuned },
        }
    }
}
