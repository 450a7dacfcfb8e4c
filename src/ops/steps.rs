//! The list that an operation is lowered into. Running, the queries, the launch cache and the CPU context all read it.

use super::declare::Arguments;
use crate::arch::Planner;
use crate::steps::product::Product;
use crate::steps::scratch::Scratch;
use crate::steps::{Step, Work};
use crate::types::{Options, Result, unsupported};

pub(crate) trait Operation: Arguments {
    /// Validates the arguments, and pushes what computes the outputs. It reads no memory, and a null address counts as
    /// aligned. A fusion is a choice that is made here.
    fn lower(&self, steps: &mut Steps) -> Result<()>;
}

pub(crate) struct Steps<'a> {
    pub list: Vec<Step<'a>>,
    pub scratch: Scratch,
    /// `None` for the CPU.
    pub(super) planner: Option<&'a Planner>,
    /// For the next step.
    pub(super) options: Options<'a>,
    overlaps: bool,
}

pub(crate) fn lower<'a>(
    operation: &dyn Operation,
    options: Options<'a>,
    planner: Option<&'a Planner>,
) -> Result<Steps<'a>> {
    let mut steps =
        Steps { list: Vec::new(), scratch: Scratch::new(options.workspace.address), planner, options, overlaps: false };
    operation.lower(&mut steps)?;
    let has_no_product = !steps.list.is_empty() && !steps.list.iter().any(|step| matches!(step.work, Work::Product(_)));
    match options.kernel.filter(|_| planner.is_some() && has_no_product) {
        Some(kernel) => Err(unsupported!("the kernel {kernel:?} is forced, but only a product's kernel can be")),
        None => Ok(steps),
    }
}

impl Steps<'_> {
    /// It leaves out a step that has nothing to write.
    pub(super) fn push(&mut self, work: Work) -> Result<()> {
        if !work.is_empty() {
            self.list.push(Step { work, options: self.options });
            self.options.dependent_launch |= self.overlaps;
        }
        Ok(())
    }

    /// Our own kernels all wait for the one before them, so all but the first can start early. But while two overlap, they
    /// could hold twice an SM budget.
    pub(super) fn overlap_launches(&mut self) {
        self.overlaps = self.planner.is_some_and(|planner| planner.gpu.has_all_sms(self.options.sm_budget));
    }

    /// Whether a GPU has a kernel for this fusion.
    pub(super) fn can_fuse(&self, product: &Product) -> bool {
        self.planner.is_some_and(|planner| !product.is_empty() && planner.can_run(product, &self.options))
    }
}
