//! Picks a product's kernel and plan: list the candidates, estimate each, take the quickest.

use std::fmt;

use super::forced::Settings;
use super::kernel::{ProductKernel, Refusal};
use super::plan::Plan;
use super::request::Request;
use super::{portable, sm90, sm120};
use crate::spec::formats::Format;
use crate::steps::moe::Unfused;
use crate::steps::product::Product;
use crate::types::{Cache, Error, Gpu, Options, Path, Result, invalid, unsupported};

type Kernel = &'static dyn ProductKernel;

/// Those of every architecture.
fn kernels() -> impl Iterator<Item = Kernel> {
    let tuned = sm90::kernels::KERNELS.iter().map(|kernel| kernel as Kernel);
    let tuned = tuned.chain(sm90::weight_only::kernels::KERNELS.iter().map(|kernel| kernel as Kernel));
    let tuned = tuned.chain(sm120::kernels::KERNELS.iter().map(|kernel| kernel as Kernel));
    tuned.chain(portable::kernels::KERNELS.iter().map(|kernel| kernel as Kernel))
}

/// The name of every GPU kernel for products, each of which [`Options::kernel`](crate::Options) can force.
pub fn kernel_names() -> Vec<String> {
    kernels().map(|kernel| kernel.to_string()).collect()
}

/// For the driver's queries about clusters: the name of a program that the card runs, and its threads.
pub(crate) fn whole_sm_kernel(gpu: &Gpu) -> (String, u32) {
    if gpu.path == Some(Path::Sm120) { sm120::kernels::whole_sm_kernel() } else { sm90::kernels::whole_sm_kernel() }
}

#[derive(Clone, Copy)]
pub(crate) struct Choice {
    pub kernel: Kernel,
    pub plan: Plan,
    pub microseconds: f64,
}

/// In the form that forces it.
impl fmt::Display for Choice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.kernel, self.plan)
    }
}

pub(crate) struct Planner {
    pub gpu: Gpu,
    recent: Cache<Request, Option<Choice>, 1024>,
    pub(super) cuts: Cache<Request, Option<u32>, 256>,
}

impl Planner {
    pub fn new(gpu: Gpu) -> Self {
        Self { gpu, recent: Cache::new(), cuts: Cache::new() }
    }

    /// The estimate, if some kernel that the options allow takes the product, which is not empty.
    pub fn microseconds(&self, product: &Product, options: &Options) -> Option<f64> {
        let request = Request::new(product.shape(), options, &self.gpu);
        Some(self.quickest(&request, options.kernel).ok()??.microseconds)
    }

    /// Why no gated kernel takes weights in this format, whatever their layout.
    pub fn rules_out_gating(&self, format: Format, options: &Options) -> Result<Option<Unfused>> {
        let forces_another = options.kernel.map(parse).transpose()?.is_some_and(|(kernel, _)| !kernel.is_gated());
        Ok(if self.gpu.path != Some(Path::Hopper) {
            Some(Unfused::Portable)
        } else if forces_another {
            Some(Unfused::Forced)
        } else {
            (!tuned_kernels(format, &self.gpu).any(|kernel| kernel.is_gated())).then_some(Unfused::Format)
        })
    }

    pub fn forces_gating(options: &Options) -> bool {
        options.kernel.is_some_and(|text| parse(text).is_ok_and(|(kernel, _)| kernel.is_gated()))
    }

    pub(super) fn choose(&self, request: &Request, forced: Option<&str>) -> Result<Choice> {
        self.quickest(request, forced)?.ok_or_else(|| match forced {
            Some(text) => why_not(text, request, &self.gpu),
            None => unsupported!("the product has more than 2^31 tiles"),
        })
    }

    fn quickest(&self, request: &Request, forced: Option<&str>) -> Result<Option<Choice>> {
        if let Some(known) = forced.is_none().then(|| self.recent.get(request)).flatten() {
            return Ok(known);
        }
        let mut best: Option<Choice> = None;
        for_each_candidate(request, &self.gpu, forced.map(parse).transpose()?, &mut |choice| {
            if best.is_none_or(|best| choice.microseconds < best.microseconds) {
                best = Some(choice);
            }
        });
        if forced.is_none() {
            self.recent.insert(*request, best);
        }
        Ok(best)
    }
}

pub(super) fn tuned_kernels(format: Format, gpu: &Gpu) -> impl Iterator<Item = Kernel> {
    kernels().filter(move |kernel| {
        kernel.tile().format == format && kernel.tuned_for().is_some_and(|path| Some(path) == gpu.path)
    })
}

/// Every way to launch a product that fits the card.
pub(super) fn for_each_candidate(
    request: &Request,
    gpu: &Gpu,
    forced: Option<(Kernel, Settings)>,
    visit: &mut dyn FnMut(Choice),
) {
    let (shape, settings) = (&request.shape, forced.map(|(_, settings)| settings).unwrap_or_default());
    let mut plans_of = |kernel: Kernel| {
        let runs_here = kernel.tuned_for().is_none_or(|path| Some(path) == gpu.path);
        if runs_here && kernel.tile().format == shape.format && kernel.refusal(request).is_none() {
            kernel.for_each_plan(request, gpu, &settings, &mut |plan| {
                let plan = settings.applied_to(plan, request);
                visit(Choice { kernel, plan, microseconds: kernel.estimate(&plan, request, gpu, None) });
            });
        }
    };
    if let Some((kernel, _)) = forced {
        return plans_of(kernel);
    }
    let is_tuned = tuned_kernels(shape.format, gpu).next().is_some_and(|kernel| kernel.obstacle(shape).is_none());
    kernels()
        .filter(|kernel| kernel.tuned_for().is_some() == is_tuned && kernel.is_worth_trying(shape))
        .for_each(plans_of);
}

fn parse(text: &str) -> Result<(Kernel, Settings)> {
    let mut parts = text.split(',').map(str::trim);
    let name = parts.next().unwrap_or_default();
    let unknown = || invalid!("the forced kernel {name:?} is not in the catalogue, which `ferrogemm info` lists");
    Ok((kernels().find(|kernel| kernel.to_string() == name).ok_or_else(unknown)?, Settings::parse(parts)?))
}

fn why_not(text: &str, request: &Request, gpu: &Gpu) -> Error {
    let (kernel, suffix) = (
        match parse(text) {
            Ok((kernel, _)) => kernel,
            Err(error) => return error,
        },
        request.shape.format.row().suffix,
    );
    let reason = match (kernel.tuned_for().filter(|&path| Some(path) != gpu.path), kernel.refusal(request)) {
        (Some(path), _) => format!("needs the {} path; this context takes the likes of portable_128x128{suffix}", path.name()),
        _ if kernel.tile().format != request.shape.format => {
            format!("is for other operands; these take the likes of portable_128x128{suffix}")
        }
        (_, Some(Refusal::Job)) => {
            "is for another operation; only a gate and up product is gated, gated_128x256 needs whole runs of gate rows and aligned hidden rows, and only a linear layer rounds".to_owned()
        }
        (_, Some(Refusal::Obstacle(obstacle))) => format!("cannot run this product: {obstacle}"),
        (_, Some(Refusal::Options) | None) => "cannot run this product: its stages must fit shared memory, its clusters \
            the SM budget; a split needs a kernel other than wide_128x256, enough K, a block for each share of each tile, \
            and no batch_invariant, unsplit_k or groups; a transposed operand needs loads of 64 rows; signals need a wide \
            kernel or a large portable one; and batch_invariant takes only some FP4 kernels"
            .to_owned(),
    };
    unsupported!("the forced kernel {text:?} {reason}")
}
