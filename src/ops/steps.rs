//! The list that an operation is lowered into. Running, the queries, the launch cache and the CPU context all read it.

use super::declare::Arguments;
use crate::arch::Planner;
use crate::steps::product::Product;
use crate::steps::scratch::Scratch;
use crate::steps::{Step, Work, cpu_only};
use crate::types::{Options, Result, Workspace, unsupported};

pub(crate) trait Operation: Arguments + Copied {
    /// Validates the arguments, and pushes what computes the outputs. It reads no memory, and a null address counts as
    /// aligned. A fusion is a choice that is made here.
    fn lower(&self, steps: &mut Steps) -> Result<()>;

    /// Whether its fields of the role `Either` are outputs.
    fn writes_either(&self) -> bool {
        false
    }
}

pub(crate) trait Copied {
    fn copied(&self) -> Box<dyn Operation + '_>;
}

impl<T: Operation + Copy> Copied for T {
    fn copied(&self) -> Box<dyn Operation + '_> {
        Box::new(*self)
    }
}

pub(crate) struct Steps<'a> {
    pub list: Vec<Step<'a>>,
    pub scratch: Scratch,
    /// `None` for the CPU.
    pub(super) planner: Option<&'a Planner>,
    /// For the next step.
    pub(super) options: Options<'a>,
    overlaps: bool,
    /// The steps before the call's own work.
    preliminaries: usize,
}

pub(crate) fn lower<'a>(
    operation: &dyn Operation,
    options: Options<'a>,
    planner: Option<&'a Planner>,
) -> Result<Steps<'a>> {
    let mut steps = Steps {
        list: Vec::new(),
        scratch: Scratch::new(options.workspace.address),
        planner,
        options,
        overlaps: false,
        preliminaries: 0,
    };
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
        if let Some(what) = self.planner.and_then(|_| cpu_only::work(&work)) {
            return Err(unsupported!("{what}, which only the CPU context offers"));
        }
        let work = if let Work::Product(product) = work { Work::Product(self.widened(product)?) } else { work };
        if !work.is_empty() {
            self.list.push(Step { work, options: self.options });
            self.options.dependent_launch |= self.overlaps;
        }
        Ok(())
    }

    /// Pushes steps that a forced kernel is not meant for, and that a query does not go by.
    pub(super) fn beforehand<T>(&mut self, push: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let kernel = self.options.kernel.take();
        let pushed = push(self);
        (self.options.kernel, self.preliminaries) = (kernel, self.list.len());
        pushed
    }

    /// The first product of the call's own work, or else that work's first step.
    pub fn main(&self) -> usize {
        let own = self.preliminaries.min(self.list.len().saturating_sub(1));
        own + self.list[own..].iter().position(|step| matches!(step.work, Work::Product(_))).unwrap_or(0)
    }

    /// Our own kernels all wait for the one before them, so all but the first can start early. But while two overlap, they
    /// could hold twice an SM budget.
    pub(super) fn overlap_launches(&mut self) {
        self.overlaps = self.planner.is_some_and(|planner| planner.gpu.has_all_sms(self.options.sm_budget));
    }

    /// The same from the very next step on, if there is one before it.
    pub(super) fn follow_at_once(&mut self) {
        self.overlap_launches();
        self.options.dependent_launch |= self.overlaps && !self.list.is_empty();
    }

    /// If there is a GPU with a kernel for the product, and for what is fused into it.
    pub(super) fn microseconds(&self, product: &Product) -> Option<f64> {
        self.planner
            .filter(|_| !product.is_empty() && !product.needs_wider_tokens())?
            .microseconds(product, &self.options)
    }

    /// Whether the caller gives that much workspace, or asks how much would be best.
    pub(super) fn has_room_for(&self, scratch: &Scratch) -> bool {
        let Workspace { address, bytes } = self.options.workspace;
        self.options.workspace == Workspace::ASKED || (address != 0 && bytes >= scratch.bytes as u64)
    }
}
